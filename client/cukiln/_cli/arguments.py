"""What the service's commands share: checked numbers, job limits, extras and logging."""

import argparse
import contextlib
import logging
from collections.abc import Callable, Iterator

from cukiln_core.errors import ConfigurationError


def whole_number(least: int, most: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (text.strip().isdecimal() and least <= int(text) <= most):
            raise argparse.ArgumentTypeError(f"{text!r} is not a number from {least} to {most}")
        return int(text)

    return parse


def add_job_limits(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--job-seconds",
        type=whole_number(1, 600),
        default=300,
        metavar="N",
        help="end a stage of a job after this long (default: %(default)s)",
    )
    parser.add_argument(
        "--job-memory-mb",
        type=whole_number(64, 1 << 24),
        default=8192,
        metavar="N",
        help="address space for each process of a job, in MiB (default: %(default)s)",
    )


@contextlib.contextmanager
def needing_extra(extra: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise ConfigurationError(
            f"this command needs cuKiln's `{extra}` extra ({error.name} is missing): "
            f'in a checkout, run pip install ".[{extra}]"'
        ) from error


def log_to_stderr() -> None:
    logging.basicConfig(level=logging.WARNING, format="%(asctime)s %(name)s: %(message)s")

"""What the service's commands share: extras and logging."""

import contextlib
import logging
from collections.abc import Iterator

from cukiln_core.errors import ConfigurationError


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

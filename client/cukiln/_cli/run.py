"""Run a program, and its Python children, with cuda-tile compiling through cuKiln."""

import argparse
import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import cukiln
import cukiln_core
import cukiln_worker
from cukiln._cli.summary import Summary
from cukiln._jit_variables import check_switches, options_from_environment
from cukiln._settings import read_settings
from cukiln._tally import RUN_LOG_VARIABLE
from cukiln_core.errors import ConfigurationError

_TOO_COLD_STATUS = 3
_FORWARDED = (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
_FROM_THE_KEYBOARD = (signal.SIGINT, signal.SIGQUIT)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [OPTIONS] -- COMMAND ..."
    parser.add_argument(
        "--strict", action="store_true", help="fail on a fault of the cache; never compile locally"
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the summary as JSON")
    parser.add_argument("--markdown", type=Path, metavar="FILE", help="append it as Markdown")
    parser.add_argument(
        "--min-hit-rate",
        type=_percentage,
        default=0,
        metavar="PERCENT",
        help=f"exit with status {_TOO_COLD_STATUS} below this",
    )
    parser.add_argument("command", nargs=argparse.REMAINDER, help="the program and its arguments")


def execute(arguments: argparse.Namespace) -> int:
    command = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    if not command:
        raise ConfigurationError("name a program, as in: cukiln run -- python train.py")
    # A bad variable fails here, where a tuner that drops failing configs cannot hide it.
    settings = read_settings()
    options_from_environment()
    check_switches()
    for path in (arguments.json, arguments.markdown):
        _write(path, "a", "")  # a bad path must not wait for the program's end
    with tempfile.NamedTemporaryFile(prefix="cukiln-run-") as log:
        try:
            status = _wait_for(command, _environment(log.name, arguments.strict))
        except OSError as error:
            print(f"cukiln: cannot run {command[0]}: {error.strerror}", file=sys.stderr)
            return 127 if isinstance(error, FileNotFoundError) else 126
        summary = Summary([json.loads(line) for line in log if line.endswith(b"\n")])
    summary.ask_why(settings)
    print(summary.as_text(), file=sys.stderr)
    _write(arguments.json, "w", summary.as_json())
    _write(arguments.markdown, "a", summary.as_markdown())
    if status == 0 and _is_too_cold(summary.hit_rate, arguments.min_hit_rate):
        return _TOO_COLD_STATUS
    return status if status >= 0 else 128 - status


def _environment(run_log: str, strict: bool) -> dict[str, str]:
    folders = [Path(package.__path__[0]) for package in (cukiln, cukiln_core, cukiln_worker)]
    python_path = [str(folders[0] / "_bootstrap"), os.environ.get("PYTHONPATH")]
    return {
        **os.environ,
        **({"CUKILN_STRICT": "1"} if strict else {}),
        "PYTHONPATH": os.pathsep.join(filter(None, python_path)),
        "_CUKILN_ROOTS": os.pathsep.join(str(folder.parent) for folder in folders),
        RUN_LOG_VARIABLE: run_log,
    }


def _wait_for(command: list[str], environment: dict[str, str]) -> int:
    numbers = (*_FORWARDED, *_FROM_THE_KEYBOARD)
    early: list[int] = []
    for number in numbers:
        if signal.getsignal(number) != signal.SIG_IGN:  # which the program must inherit
            signal.signal(number, lambda number, _: early.append(number))
    with subprocess.Popen(command, env=environment, close_fds=False) as program:

        def pass_on(number: int, _: object) -> None:
            if number in _FORWARDED or not _is_in_the_foreground():
                program.send_signal(number)

        for number in numbers:
            signal.signal(number, pass_on)
        for caught in early:
            program.send_signal(caught)
        return program.wait()


def _is_in_the_foreground() -> bool:
    """If so, the terminal has sent Ctrl-C to the program too, and once is enough."""
    try:
        with open(os.ctermid()) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False


def _percentage(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= (percent := float(text.removesuffix("%"))) <= 100:
            return percent
    raise argparse.ArgumentTypeError(f"{text!r} is not a percentage from 0 to 100")


def _write(path: Path | None, mode: str, text: str) -> None:
    try:
        if path:
            with path.open(mode, encoding="utf-8") as file:
                file.write(text)
    except OSError as error:
        raise ConfigurationError(f"cannot write {path}: {error.strerror}") from error


def _is_too_cold(hit_rate: float | None, least_percent: float) -> bool:
    if is_too_cold := (hit_rate or 0) < least_percent / 100:
        message = f"the hit rate, {hit_rate or 0:.1%}, is below {least_percent:g}%"
        print(f"cukiln: {message}", file=sys.stderr)
    return is_too_cold

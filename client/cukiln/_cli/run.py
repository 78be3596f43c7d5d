"""Run a program, and its Python children, with cuda-tile compiling through cuKiln."""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import cukiln
import cukiln_core
import cukiln_worker
from cukiln._cli.tables import OUTCOME_LABELS
from cukiln._jit_variables import check_switches, options_from_environment
from cukiln._settings import read_settings
from cukiln._tally import RUN_LOG_VARIABLE
from cukiln_core.errors import ConfigurationError

_FORWARDED = (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
_FROM_THE_KEYBOARD = (signal.SIGINT, signal.SIGQUIT)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [-h] [--strict] -- COMMAND ..."
    parser.add_argument(
        "--strict", action="store_true", help="fail on a fault of the cache; never compile locally"
    )
    parser.add_argument("command", nargs=argparse.REMAINDER, help="the program and its arguments")


def execute(arguments: argparse.Namespace) -> int:
    command = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    if not command:
        raise ConfigurationError("name a program, as in: cukiln run -- python train.py")
    # A bad variable fails here, where a tuner that drops failing configs cannot hide it.
    read_settings()
    options_from_environment()
    check_switches()
    with tempfile.NamedTemporaryFile(prefix="cukiln-run-") as log:
        try:
            status = _wait_for(command, _environment(log.name, arguments.strict))
        except OSError as error:
            print(f"cukiln: cannot run {command[0]}: {error.strerror}", file=sys.stderr)
            return 127 if isinstance(error, FileNotFoundError) else 126
        print(_summary([json.loads(line) for line in log if line.endswith(b"\n")]), file=sys.stderr)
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
    with subprocess.Popen(command, env=environment, close_fds=False) as program:

        def pass_on(number: int, _: object) -> None:
            if number in _FORWARDED or not _is_in_the_foreground():
                program.send_signal(number)

        for number in (*_FORWARDED, *_FROM_THE_KEYBOARD):
            signal.signal(number, pass_on)
        return program.wait()


def _is_in_the_foreground() -> bool:
    """If so, the terminal has sent Ctrl-C to the program too, and once is enough."""
    try:
        with open(os.ctermid()) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False


def _summary(compiles: list[list[str]]) -> str:
    if not compiles:
        return "cuKiln: no kernel was served"
    outcomes = Counter(outcome for outcome, _ in compiles)
    counts = [
        f"{outcomes[name]} {label}" for name, label in OUTCOME_LABELS.items() if outcomes[name]
    ]
    lines = [f"cuKiln: {len(compiles)} kernel{'s' * (len(compiles) > 1)}: {', '.join(counts)}"]
    reasons = Counter(reason for _, reason in compiles if reason)
    lines += [f"  {count} left the fast path: {why}" for why, count in reasons.most_common()]
    return "\n".join(lines)

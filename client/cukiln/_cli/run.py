"""Run an unchanged program with the cache, and then say how much time that saved."""

import argparse
import contextlib
import os
import re
import secrets
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path

import cukiln
from cukiln._cli.bundling import export_recording
from cukiln._cli.summary.events import Events
from cukiln._cli.summary.formats import as_json, as_markdown, as_text
from cukiln._cli.summary.progress import Progress
from cukiln._cli.summary.summary import Summary
from cukiln._settings import (
    RECORDING_VARIABLE,
    RUN_LOG_VARIABLE,
    STARTED_AT_VARIABLE,
    read_settings,
)
from cukiln_compilers.all_compilers import BY_FOLDER
from cukiln_compilers.options import validate_variables
from cukiln_core.errors import ConfigurationError

_TOO_COLD_STATUS = 3
_POLL_SECONDS = 1
_RUNS_MODULES = r"(python|pypy)[0-9.t]*|torchrun|accelerate|coverage|uv"
_FORWARDED = (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
_FROM_THE_KEYBOARD = (signal.SIGINT, signal.SIGQUIT)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [OPTIONS] -- COMMAND ..."
    parser.epilog = (
        "It serves cuTile, Triton, torch.compile, Helion, nvcc, gcc and clang, in the program and "
        "its children. CUKILN_URL names the server, and CUKILN_TOKEN holds its token."
    )
    parser.add_argument(
        "--strict",
        action="store_true",
        help="fail if the cache has a fault, instead of compiling locally",
    )
    parser.add_argument(
        "--share-tuning", action="store_true", help="also share the results of autotuning"
    )
    parser.add_argument(
        "--share-graphs",
        action="store_true",
        help="also share torch.compile's graphs and their tuning",
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the summary as JSON")
    parser.add_argument(
        "--markdown", type=Path, metavar="FILE", help="append the summary as Markdown"
    )
    parser.add_argument(
        "--export", metavar="FILE", help="write the kernels that the program used to a bundle"
    )
    parser.add_argument(
        "--min-hit-rate",
        type=_percentage,
        default=0,
        metavar="PERCENT",
        help=f"exit with status {_TOO_COLD_STATUS} if the hit rate is below this",
    )
    parser.add_argument("command", nargs=argparse.REMAINDER, help="the program and its arguments")


def execute(arguments: argparse.Namespace) -> int:
    command = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    if not command:
        raise ConfigurationError("name a program, as in: cukiln run -- python train.py")
    # A bad variable fails here, where a tuner that drops failing configs cannot hide it.
    settings = read_settings()
    validate_variables()
    shares_graphs = arguments.share_graphs or settings.shares_graphs
    if shares_graphs and not settings.hooks("inductor"):
        raise ConfigurationError("to share graphs, add inductor to CUKILN_FRONTENDS")
    for path in (arguments.json, arguments.markdown):
        # A bad path must not wait for the program's end. But closing a pipe would end its reader.
        if path and not path.is_fifo():
            _write(path, "a", "")
    if arguments.export and not os.access(os.path.dirname(arguments.export) or ".", os.W_OK):
        raise ConfigurationError(
            f"cannot write {arguments.export}: its folder is missing or read-only"
        )
    with _new_run_log() as log:
        environment, recording = _environment(log, arguments.strict), log.with_suffix(".kernels")
        if arguments.share_tuning and settings.tuning == "off":
            environment["CUKILN_TUNING"], settings = "share", settings._replace(tuning="share")
        if shares_graphs:
            environment["CUKILN_GRAPHS"] = "share"
        if arguments.export:
            recording.mkdir()
            recording.chmod(0o733)
            environment[RECORDING_VARIABLE] = str(recording)
            (scratch := log.with_suffix(".scratch")).mkdir()
            scratch.chmod(0o733)
            for compiler in BY_FOLDER.values():
                environment |= compiler.export_variables(str(scratch), shares_graphs)
        events = Events(log)
        try:
            with contextlib.ExitStack() as shims:
                for framework in settings.with_shims():
                    owner = framework.load("owner").shim_environment(_name_of(command), None)
                    environment |= shims.enter_context(owner)
                status = _wait_for(command, environment, Progress(events))
        except OSError as error:
            print(f"cukiln: cannot run {command[0]}: {error.strerror}", file=sys.stderr)
            return 127 if isinstance(error, FileNotFoundError) else 126
        events.read()
        summary = Summary(events, settings, float(environment[STARTED_AT_VARIABLE]), status)
        summary.publish(_name_of(command))
        print(as_text(summary), file=sys.stderr)
        _write(arguments.json, "w", as_json(summary))
        _write(arguments.markdown, "a", as_markdown(summary))
        if arguments.export and status:
            print(
                f"cukiln: the program failed, so {arguments.export} was not written",
                file=sys.stderr,
            )
        elif arguments.export:
            used = [each.key for each in events.compiles if each.outcome != "failed"]
            print(export_recording(recording, used, arguments.export), file=sys.stderr)
    if status == 0 and _is_too_cold(summary.hit_rate, arguments.min_hit_rate):
        return _TOO_COLD_STATUS
    return status if status >= 0 else 128 - status


@contextlib.contextmanager
def _new_run_log() -> Iterator[Path]:
    """Makes the run's log in a temporary folder.

    A program that gives up root can still append to it. Others cannot learn its name.
    """
    with tempfile.TemporaryDirectory(prefix="cukiln-run-") as folder:
        log = Path(folder, secrets.token_hex(16))
        log.touch()
        log.chmod(0o622)
        log.parent.chmod(0o711)
        yield log


def _name_of(command: list[str]) -> str:
    """Names a command by its program and its script or module.

    Any other argument may be a secret.
    """
    name, runs_modules = os.path.basename(command[0]), False
    for previous, word in pairwise(command):
        # Any other program, and a script itself, may have a `-m` of its own.
        runs_modules |= bool(re.fullmatch(_RUNS_MODULES, os.path.basename(previous)))
        if previous.endswith(".py") or (runs_modules and re.fullmatch("-[A-Za-z]*c", previous)):
            break
        if runs_modules and re.fullmatch("-[A-Za-z]*m", previous):
            return f"{name} -m {word}"
        if word.endswith(".py"):
            return f"{name} {os.path.basename(word)}"
        is_an_option = re.fullmatch(r"-.*|[\d.:]+|run|launch", word) or previous in ("-W", "-X")
        runs_modules &= bool(is_an_option)  # any other word may be a script
    return name


def _environment(run_log: Path, strict: bool) -> dict[str, str]:
    specs = filter(None, map(find_spec, ("cukiln", "cukiln_compilers", "cukiln_core", "h11")))
    roots = dict.fromkeys(str(Path(str(spec.origin)).parents[1]) for spec in specs)
    python_path = [os.path.join(cukiln.__path__[0], "_bootstrap"), os.environ.get("PYTHONPATH")]
    return {
        **os.environ,
        **({"CUKILN_STRICT": "1"} if strict else {}),
        "PYTHONPATH": os.pathsep.join(filter(None, python_path)),
        "_CUKILN_ROOTS": os.pathsep.join(roots),
        STARTED_AT_VARIABLE: str(time.time()),
        RUN_LOG_VARIABLE: str(run_log),
    }


def _wait_for(command: list[str], environment: dict[str, str], progress: Progress) -> int:
    # Blocked, and then waited for. A handler would miss one that comes just before a wait begins.
    awaited = {*_FORWARDED, *_FROM_THE_KEYBOARD, signal.SIGCHLD}
    inherited = signal.pthread_sigmask(signal.SIG_BLOCK, awaited)

    def unblock() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, inherited)

    with subprocess.Popen(command, env=environment, close_fds=False, preexec_fn=unblock) as program:
        early = signal.sigpending()  # the terminal cannot have sent these to the program too
        while (status := program.poll()) is None:
            # With a limit, since no SIGCHLD comes if our own parent has had it ignored.
            received = signal.sigtimedwait(awaited, _POLL_SECONDS)
            if received and (number := received.si_signo) != signal.SIGCHLD:
                if number in _FORWARDED or number in early or not _is_in_the_foreground():
                    program.send_signal(number)
                early.discard(number)
            if os.isatty(2) and _is_in_the_foreground() and (line := progress.next_line()):
                with contextlib.suppress(OSError):  # the terminal may have hung up
                    print(line, file=sys.stderr)
        return status


def _is_in_the_foreground() -> bool:
    """Says whether we own the terminal, which then sends Ctrl-C to the program too."""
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
    if (hit_rate or 0) >= least_percent / 100:
        return False
    if hit_rate is None:
        message = f"no kernel was served, so the hit rate is below {least_percent:g}%"
    else:
        message = f"the hit rate, {hit_rate:.1%}, is below {least_percent:g}%"
    print(f"cukiln: {message}", file=sys.stderr)
    return True

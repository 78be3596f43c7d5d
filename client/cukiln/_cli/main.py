"""Parses the command line, and turns cuKiln's errors into one line and an exit code."""

import argparse
import os
import signal
import sys

from cukiln._cli import (
    doctor,
    export,
    import_,
    prewarm,
    purge,
    run,
    serve,
    stats,
    tileiras_dir,
    token,
    toolchain,
    verify,
    why,
    worker,
)
from cukiln_core.errors import CacheError, ConfigurationError, Error, Reason

_DESCRIPTION = (
    "cuKiln is a compile server with a shared cache for GPU kernels. It serves cuTile, Triton, "
    "torch.compile, Helion, NVRTC, nvcc, gcc and clang, but not JAX, CuPy or CuTe DSL."
)
_FIRST_STEPS = (
    "To begin, start `cukiln serve`, and in another terminal run `cukiln run -- python "
    "your_program.py`. To use another server, set CUKILN_URL and CUKILN_TOKEN."
)


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from importlib.metadata import version  # slow to import, so not for every command

        print(f"cukiln {version('cukiln')}")
        parser.exit()


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="cukiln", description=_DESCRIPTION, epilog=_FIRST_STEPS)
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in (
        serve,
        worker,
        run,
        stats,
        why,
        prewarm,
        export,
        import_,
        verify,
        purge,
        doctor,
        token,
        toolchain,
        tileiras_dir,
    ):
        name = module.__name__.rpartition(".")[2].rstrip("_").replace("_", "-")
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(execute=module.execute)
    return parser


def main() -> None:
    arguments = build_parser().parse_args()
    try:
        status = arguments.execute(arguments)
        if sys.stdout:  # None if we were started with it closed
            sys.stdout.flush()
        sys.exit(status)
    except BrokenPipeError:  # as in `cukiln why | head`
        os._exit(128 + signal.SIGPIPE)
    except Error as error:
        unreached = (Reason.SERVER_AWAY, Reason.OTHER_USERS_SERVER)
        is_away = isinstance(error, CacheError) and error.reason in unreached
        advice = "; try `cukiln doctor`" if is_away else ""
        print(f"cukiln: {error}{advice}", file=sys.stderr)
        sys.exit(2 if isinstance(error, ConfigurationError) else 1)
    except KeyboardInterrupt:
        sys.exit(130)

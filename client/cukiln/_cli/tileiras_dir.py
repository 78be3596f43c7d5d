"""Make a folder with a stand-in for `tileiras` that uses the cache, and print its path."""

import argparse
import os
import shlex
import sys
from pathlib import Path

from cukiln_compilers.tileiras.install import find_callers_toolkit, is_drop_in
from cukiln_core.errors import ConfigurationError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folder",
        nargs="?",
        type=Path,
        default=Path(sys.prefix, "libexec", "cukiln"),
        help="where to put it (default: %(default)s)",
    )


def execute(arguments: argparse.Namespace) -> int:
    folder: Path = arguments.folder.expanduser().absolute()
    program, disassembler = folder / "tileiras", folder / "tileirdisasm"
    if os.path.lexists(program) and not is_drop_in(str(program)):
        raise ConfigurationError(f"{program} exists and is not cuKiln's; name another folder")
    python = shlex.quote(sys.executable)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        staged = folder / f".tileiras.{os.getpid()}"
        staged.write_text(f'#!/bin/sh\nexec {python} -P -m cukiln._drop_in "$@"\n')
        staged.chmod(0o755)
        staged.replace(program)
        # Some frontends look for the disassembler beside the assembler.
        real = (toolkit := find_callers_toolkit()) and Path(toolkit.program).with_name(
            disassembler.name
        )
        if real and real.exists() and not os.path.lexists(disassembler):
            disassembler.symlink_to(real)
    except OSError as error:
        raise ConfigurationError(f"cannot write to {folder}: {error.strerror}") from error
    print(folder)
    return 0

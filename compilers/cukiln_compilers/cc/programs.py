"""Tells a real compiler from a wrapper, by its name and by what its file holds."""

import os
import re
import shlex

from cukiln_core import log

COMPILER_NAME = re.compile(r"nvcc|([\w.]+-)*(cc|c\+\+|gcc|g\+\+|clang|clang\+\+)(-[\d.]+)?")
SHIM_MARK = "# cuKiln's shim for "  # begins the second line of one

_ELF_MAGIC = b"\x7fELF"
_MAX_SCRIPT_BYTES = 1 << 14
_MAX_SCRIPTS = 8
_SHELL = re.compile(r"#! ?/(usr/)?bin/(env )?(ba|da)?sh")
_ONLY_EXECS = re.compile(r"""(?:exec )?("/[^"$`\\]+"|'/[^']+'|/[\w@%+=:,./-]+) "\$@\"""")


def program_behind(path: str) -> str | None:
    """Follows scripts that only run another program, as shims do. None for any other script."""
    for _ in range(_MAX_SCRIPTS):
        with open(path, "rb") as file:
            if (start := file.read(_MAX_SCRIPT_BYTES)).startswith(_ELF_MAGIC):
                return path
        first, *lines = (line.strip() for line in os.fsdecode(start).split("\n"))
        if lines and lines[0].startswith(SHIM_MARK):
            [compiler] = shlex.split(lines[0].removeprefix(SHIM_MARK))
            namesake = os.path.join(os.path.dirname(compiler), os.path.basename(path))
            is_the_same = os.path.exists(namesake) and os.path.samefile(namesake, compiler)
            path = namesake if is_the_same else compiler
            continue
        commands = [line for line in lines if line and not line.startswith("#")]
        found = len(commands) == 1 and _ONLY_EXECS.fullmatch(commands[0])
        if not (found and _SHELL.fullmatch(first)):
            return None
        [path] = shlex.split(found[1])
    return None


def compiler_behind(path: str) -> str | None:
    """Gives the real compiler at this path, or None for a wrapper such as ccache."""
    try:
        program = program_behind(path)
        real = os.path.realpath(program or path, strict=True)
    except OSError as error:
        log.pass_on_interrupt(error)
        return None
    is_compiler = program and COMPILER_NAME.fullmatch(os.path.basename(real))
    return program if is_compiler else None

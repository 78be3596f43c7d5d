"""Reads tileiras's command line. It refuses one that it understands only in part."""

import contextlib
import json
import os
import re
from typing import NamedTuple

from cukiln_compilers.tileiras.request import TILE_IR_MAGIC
from cukiln_core.mode import CodegenMode, Debug, Optimized
from cukiln_core.requests import TARGET_PATTERN

_ALIASES = {"arch": "gpu-name", "o": "output-file", "g": "device-debug"}
_SWITCHES = ("device-debug", "lineinfo")
# The values that we know the meaning of.
_SETTINGS = {
    "gpu-name": TARGET_PATTERN,
    "opt-level": "[0-3]",
    "output-file": "[^-].*",
    "remark-format": "yaml",
    "remarks": "all",
    "remarks-output-file": ".+",
    "sanitize": "memcheck",
}
_REMARK_SETTINGS = {"remark-format", "remarks", "remarks-output-file"}


class Command(NamedTuple):
    input: str
    output: str
    target: str
    mode: CodegenMode
    memcheck: bool
    remarks_file: str | None

    def read_input(self) -> bytes:
        """Gives the input's bytecode. Raises NotUnderstood."""
        bytecode = b""
        # Only a regular file can be read a second time, by the real assembler.
        if os.path.isfile(self.input):
            with contextlib.suppress(OSError), open(self.input, "rb") as file:
                bytecode = file.read()
        if not bytecode.startswith(TILE_IR_MAGIC):
            raise NotUnderstood(f"{self.input} is not a readable file of Tile IR bytecode")
        return bytecode

    def write_output(self, cubin: bytes, extras: bytes) -> None:
        """Raises OSError, or ValueError if remarks are wanted and this assembler makes none."""
        if self.remarks_file:
            remarks = json.loads(extras)["remarks"].encode()
            with open(self.remarks_file, "wb") as file:
                file.write(remarks)
        with open(self.output, "wb") as file:
            file.write(cubin)


class NotUnderstood(Exception):
    """The call is left to the real assembler. The text says why, for a machine that has none."""


def is_probe(bytecode: bytes) -> bool:
    """Frontends learn which versions an assembler reads by giving it modules with no function."""
    # After the magic number and the version: a section of functions whose one byte counts none.
    return bytecode[12:14] == b"\x82\x01"


def parse(arguments: list[str]) -> Command:
    inputs, given = [], {}
    words = iter(arguments)
    for word in words:
        if not word.startswith(("-", "@")):
            inputs.append(word)
            continue
        spelled = re.sub(r"^-O(?=\d$)", "-opt-level=", word)
        name, has_value, value = re.sub("^--?", "", spelled).partition("=")
        name = _ALIASES.get(name, name)
        if name in _SETTINGS:
            value = value if has_value else next(words, "")
        is_known = re.fullmatch(_SETTINGS[name], value) if name in _SETTINGS else None
        if name in given or not (is_known or (name in _SWITCHES and not has_value)):
            raise NotUnderstood(f"cannot cache a compile with {word}")
        given[name] = value
    if len(inputs) != 1 or not {"gpu-name", "output-file"} <= given.keys():
        raise NotUnderstood("expected one input file, --gpu-name and -o")
    if 0 < len(_REMARK_SETTINGS & given.keys()) < len(_REMARK_SETTINGS):
        raise NotUnderstood("only all remarks, as YAML in a named file, are cached")
    level = int(given.get("opt-level", 3))
    if "device-debug" in given and level:
        raise NotUnderstood("optimized debugging is not supported: pass -O0 with -g")
    # With -g, --lineinfo changes nothing.
    mode = Debug() if "device-debug" in given else Optimized(level, "lineinfo" in given)
    output, remarks_file = given["output-file"], given.get("remarks-output-file")
    return Command(inputs[0], output, given["gpu-name"], mode, "sanitize" in given, remarks_file)

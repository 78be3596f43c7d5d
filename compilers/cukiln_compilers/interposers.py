"""Looks inside preloaded libraries for functions that would change what a compiler makes."""

import os
import re
import struct
from collections.abc import Iterator

# A compiler folds constants with these. Allocators, profilers and drivers define none of them.
_MATH = rb"(?:a?(?:sin|cos|tan)h?|atan2|cbrt|erfc?|exp(?:2|10|m1)?|log(?:2|10|1p)?|pow|sqrt)[fl]?"
_ELF_START, _DYNAMIC_SYMBOLS = b"\x7fELF\2\1", 11
_SECTION, _SYMBOL = struct.Struct("<4xI16xQQI20x"), struct.Struct("<I2xH16x")


def replaced_function(symbols: bytes, preloads: str, library_path: str) -> str | None:
    """Describes the first function of these libraries that a compiler could call.

    `symbols` is a pattern for those of the compiler's own libraries.
    """
    for name in filter(None, re.split(r"[\s:]", preloads)):
        matters = re.compile(rb"%b|%b|(?:secure_)?getenv" % (_MATH, symbols or _MATH))
        for path in _files_named(name, library_path):
            if symbol := next(filter(matters.fullmatch, _defined_symbols(path)), None):
                return f"the preloaded {name} replaces {symbol.decode()}"
    return None


def _files_named(name: str, library_path: str) -> set[str]:
    """Gives the files that a preloaded name may stand for.

    The loader passes over a library that it cannot find, and so does this.
    """
    if "/" in name and "$" not in name:
        paths = [name]
    else:
        with open("/proc/self/maps", errors="surrogateescape") as maps:
            loaded = {os.path.dirname(line.split(maxsplit=5)[-1]) for line in maps if "/" in line}
        folders = [*library_path.split(":"), *loaded]
        paths = [os.path.join(folder, os.path.basename(name)) for folder in folders]
    return {os.path.realpath(p) for p in paths if os.path.isfile(p) and os.access(p, os.R_OK)}


def _defined_symbols(path: str) -> Iterator[bytes]:
    with open(path, "rb") as file:

        def read(start: int, size: int) -> bytes:
            return os.pread(file.fileno(), size, start)

        if not (header := read(0, 64)).startswith(_ELF_START) or len(header) < 64:
            return
        table_start, count = struct.unpack("<40xQ12xH2x", header)
        sections = [*_SECTION.iter_unpack(read(table_start, count * _SECTION.size))]
        for kind, start, size, link in sections:
            if kind == _DYNAMIC_SYMBOLS:
                names = read(*sections[link][1:3])
                for at, section in _SYMBOL.iter_unpack(read(start, size)):
                    if section:
                        yield names[at : names.index(0, at)]

"""Reads the flags that lead NVRTC to files."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from cukiln_compilers.files import absolute

_FOLDER = re.compile(r"(?:-I|--include-path)[= ]?\s*(.*)", re.DOTALL)
_PRE_INCLUDE = re.compile(r"(?:-include|--pre-include)[= ]?\s*(.*)", re.DOTALL)
_DEFINITION = re.compile(r"(?:-D|--define-macro)[= ]?\s*(.*)", re.DOTALL)
# NVRTC's own, and those that it hands to ptxas and to its C++ front end.
_FILE_OPTIONS = (
    "apply-controls|create-pch|fdevice-time-trace|include_directory|options-file|optf|"
    "pch-dir|sys_include|time|use-bundled-headers|use-pch"
)
_NAMES_A_FILE = re.compile(rf"((?:.*?[=, ])??--?(?:{_FILE_OPTIONS})(?:[= ]|$))(.*)", re.DOTALL)
_USES_FILES = re.compile("--?pch.*|-I-")
_FOR_THE_FRONT_END = re.compile(r"-Xcudafe[= ]?\s*(.*)", re.DOTALL)
_ABOUT_MESSAGES = re.compile(r"(?:--\w*(?:diag|error_number|remark|warning)\w*[\w=, ]*)+")


class Flags(NamedTuple):
    folders: list[str]  # absolute, in the order of search
    others: list[str]  # any path in them is absolute, since NVRTC runs in another folder
    pre_included: list[str]
    definitions: list[str]  # as they would follow `#define`
    with_own_files: list[str]  # those that read or write files that cannot travel


def parse_flags(extra: Sequence[str]) -> Flags:
    parsed, rest = Flags([], [], [], [], []), iter(extra)
    for flag in rest:
        kept = [flag]
        if _USES_FILES.fullmatch(text := flag.strip()) and not _NAMES_A_FILE.fullmatch(text):
            parsed.with_own_files.append(flag)
        elif found := _FOLDER.fullmatch(text):
            parsed.folders.append(absolute(found[1].strip('"') or next(rest, "")))
            kept = []
        elif found := _PRE_INCLUDE.fullmatch(text):
            parsed.pre_included.append(found[1] or next(rest, ""))
            kept = [f"--pre-include={parsed.pre_included[-1]}"]
        elif found := _DEFINITION.fullmatch(text):
            if not found[1]:
                kept.append(next(rest, ""))
            name, has_value, value = (found[1] or kept[-1]).partition("=")
            parsed.definitions.append(f"{name} {value if has_value else 1}")
        elif found := _NAMES_A_FILE.fullmatch(text):
            parsed.with_own_files.append(flag)
            kept = [found[1] + absolute(found[2])] if found[2] else kept
        elif found := _FOR_THE_FRONT_END.fullmatch(text):
            if not found[1]:
                kept.append(next(rest, ""))
            if not _ABOUT_MESSAGES.fullmatch(found[1] or kept[-1]):
                parsed.with_own_files.append(" ".join(kept))
        parsed.others.extend(kept)
    return parsed


# NVRTC gives tile kernels as Tile IR, and leaves them out of the PTX and the cubin.
TILE_KERNELS_REFUSED = (
    "the source has tile kernels, which NVRTC gives only as Tile IR, and compile_nvrtc returns "
    "only PTX and cubins. Pass --simt-only to leave them out, or give the Tile IR to compile_tileir"
)


def enables_tiles(flags: Iterable[str]) -> bool:
    names = {flag.strip().lstrip("-") for flag in flags}
    return "simt-only" not in names and bool(names & {"enable-tile", "tile-only"})

"""Which cuda-tile is installed, and whether the adapter knows it."""

import sys
from collections.abc import Iterator

import cuda.tile as ct

from cukiln_compilers.cutile import CutileReason
from cukiln_core.errors import CacheError
from cukiln_core.errors import Reason
from cukiln_core.toolchains import Toolchain, version_numbers

# Each release that the adapter is tested with, and the bytecode versions it writes, newest first.
SUPPORTED = {
    "1.8.1": ("13.5", "13.4", "13.3", "13.2", "13.1"),
    "1.9.0": ("13.5", "13.4", "13.3", "13.2", "13.1"),
}
NEWEST = max(SUPPORTED, key=version_numbers)


def frontend_version() -> str:
    return str(getattr(ct, "__version__", "unnumbered"))


def python_version() -> str:
    return f"{sys.version_info.major}.{sys.version_info.minor}"


def why_unsupported() -> str | None:
    if frontend_version() in SUPPORTED:
        return None
    return f"cuKiln knows cuda-tile {', '.join(SUPPORTED)}, and this is {frontend_version()}"


def require_supported() -> None:
    if problem := why_unsupported():
        raise CacheError(CutileReason.UNKNOWN_FRONTEND, problem)


def bytecode_version_named(name: str) -> object:
    from cuda.tile._bytecode.version import BytecodeVersion

    return next(version for version in BytecodeVersion if version.as_string() == name)


def empty_modules() -> Iterator[tuple[str, bytes]]:
    """A module with no function in each bytecode version, newest first."""
    from cuda.tile._bytecode import write_bytecode

    for name in SUPPORTED[frontend_version()]:
        module = bytearray()
        with write_bytecode(num_functions=0, buf=module, version=bytecode_version_named(name)):
            pass
        yield name, bytes(module)


def newest_up_to(bytecode_version: str) -> str:
    ours = SUPPORTED[frontend_version()]
    most = version_numbers(bytecode_version)
    return next((name for name in ours if version_numbers(name) <= most), ours[-1])


def oldest_toolchain(assembler: str) -> Toolchain:
    """What cuda-tile assumes of an assembler that passes none of its probes."""
    compilers = {"frontend": frontend_version(), "assembler": assembler}
    return Toolchain(compilers, bytecode_version=SUPPORTED[frontend_version()][-1])

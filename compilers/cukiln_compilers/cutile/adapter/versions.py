"""Which cuda-tile is installed, and all that differs between the releases that the adapter knows.

The other files assume the newest release. This one can be imported beside any.
"""

import contextlib
import inspect
import os
import sys
from collections.abc import Iterator
from types import FunctionType
from typing import Any

import cuda.tile as ct

from cukiln_compilers.cutile import CutileReason
from cukiln_core.errors import CacheError, ConfigurationError
from cukiln_core.mode import CodegenMode, DebugInfo, debug_info_of
from cukiln_core.toolchains import CHECKS_VERSION, Toolchain, version_numbers

PACKAGE, COMPILE_MODULE = "cuda.tile", "cuda.tile._compile"
FOLDER = os.path.dirname(ct.__file__) + os.sep

# Each release that the adapter is tested with, and the bytecode versions it writes, newest first.
SUPPORTED = {
    "1.8.1": ("13.5", "13.4", "13.3", "13.2", "13.1"),
    "1.9.0": ("13.5", "13.4", "13.3", "13.2", "13.1"),
}
NEWEST = max(SUPPORTED, key=version_numbers)
_IS_1_8 = getattr(ct, "__version__", None) == "1.8.1"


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


def compiler_lock() -> contextlib.AbstractContextManager[Any]:
    """Gives cuda-tile's lock around a compile. Until its module is imported, none can run."""
    lock = getattr(sys.modules.get(COMPILE_MODULE), "_compiler_lock", None)
    return lock or contextlib.nullcontext()


def bytecode_version_named(name: str) -> object:
    from cuda.tile._bytecode.version import BytecodeVersion

    return next(version for version in BytecodeVersion if version.as_string() == name)


def empty_modules() -> Iterator[tuple[str, bytes]]:
    """Yields a module with no function in each bytecode version, newest first."""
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
    """Gives what cuda-tile assumes of an assembler that passes none of its probes."""
    compilers = {"frontend": frontend_version(), "assembler": assembler}
    return Toolchain(compilers, bytecode_version=SUPPORTED[frontend_version()][-1])


def checks_version() -> int:
    """Gives the ladder's version, or 0 where it cannot read the release's IR."""
    return 0 if _IS_1_8 else CHECKS_VERSION


def require_checks() -> None:
    if not checks_version():
        raise ConfigurationError(
            f"bounds checks need cuda-tile 1.9.0, and this is {ct.__version__}: upgrade it, "
            "or do without cukiln.checked, cukiln.explain and CUKILN_CHECKS"
        )


def default_debug_info() -> DebugInfo:
    """Gives the debug info that cuda-tile emits unless it is told otherwise.

    Once the compile module is imported, it obeys its own copy of the setting.
    """
    from cuda.tile import _debug

    module = sys.modules.get(COMPILE_MODULE)
    if _IS_1_8:
        name = "EXPERIMENTAL_CUDA_TILE_DEBUG_BUILD"
        return "full" if getattr(module, name, getattr(_debug, name)) else "line"
    default: DebugInfo = _debug._DEFAULT_DEVICE_DEBUG_INFO
    function = getattr(module, "compile_tile", None)
    while type(function) is FunctionType and "__wrapped__" in vars(function):
        function = vars(function)["__wrapped__"]
    if type(function) is FunctionType and function.__globals__ is vars(module):
        default = inspect.signature(function).parameters["debug_info"].default
    return default


def can_select(mode: CodegenMode) -> bool:
    """Says whether `compile_tile` can be told to compile in this mode."""
    return not _IS_1_8 or debug_info_of(mode) == default_debug_info()


def compile_options(debug_info: DebugInfo) -> dict[str, Any]:
    """Gives what `compile_tile` is told of the mode."""
    return {} if _IS_1_8 else {"debug_info": debug_info}


def bytecode_options(debug_info: DebugInfo) -> dict[str, Any]:
    """Gives the options with which this release writes bytecode for that debug info.

    Release 1.8 can leave locations out just as 1.9 does, but asks for that only in a crash dump.
    """
    return {"anonymize_debug_info": debug_info == "none"} if _IS_1_8 else {}


def newer_constraints() -> tuple[Any, ...]:
    return () if _IS_1_8 else (ct.compilation.MulticastArrayConstraint,)

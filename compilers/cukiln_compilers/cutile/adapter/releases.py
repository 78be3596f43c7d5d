"""All that differs between the supported cuda-tile releases. The other files assume the newest."""

import inspect
import sys
from types import FunctionType
from typing import Any

import cuda.tile as ct
from cuda.tile import _debug

from cukiln_compilers.cutile.adapter.compiler_lock import COMPILE_MODULE
from cukiln_core.errors import ConfigurationError
from cukiln_core.mode import CodegenMode, DebugInfo, debug_info_of
from cukiln_core.toolchains import CHECKS_VERSION

_IS_1_8 = ct.__version__ == "1.8.1"


def checks_version() -> int:
    """0 where the ladder cannot read the release's IR."""
    return 0 if _IS_1_8 else CHECKS_VERSION


def require_checks() -> None:
    if not checks_version():
        raise ConfigurationError(
            f"bounds checks need cuda-tile 1.9.0, and this is {ct.__version__}: upgrade it, "
            "or do without cukiln.checked, cukiln.explain and CUKILN_CHECKS"
        )


def default_debug_info() -> DebugInfo:
    """Once the compile module is imported, it obeys its own copy of the setting."""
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
    """Whether `compile_tile` can be told to compile in this mode."""
    return not _IS_1_8 or debug_info_of(mode) == default_debug_info()


def compile_options(debug_info: DebugInfo) -> dict[str, Any]:
    """What `compile_tile` is told of the mode."""
    return {} if _IS_1_8 else {"debug_info": debug_info}


def bytecode_options(debug_info: DebugInfo) -> dict[str, Any]:
    """1.8 can leave locations out just as 1.9 does, but asks for that only in a crash dump."""
    return {"anonymize_debug_info": debug_info == "none"} if _IS_1_8 else {}


def newer_constraints() -> tuple[Any, ...]:
    return () if _IS_1_8 else (ct.compilation.MulticastArrayConstraint,)

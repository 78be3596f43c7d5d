"""A call to cuda-tile's compiler as one value, and the settings that cuda-tile would apply."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from types import FunctionType
from typing import Any, Self

import cuda.tile as ct
from cuda.tile import _cext, _debug
from cuda.tile._annotated_function import get_annotated_function

from cukiln_core.mode import CodegenMode, Debug, DebugInfo, Optimized

COMPILE_MODULE = "cuda.tile._compile"
SWITCHES = ("CUDA_TILE_TESTING_DISABLE_DIV", "CUDA_TILE_TESTING_DISABLE_TOKEN_ORDER")


@dataclass(frozen=True)
class KernelCall:
    annotated: Any  # the function, with its parameters' resolved annotations
    signatures: Sequence[Any]
    hints: Any  # the kernel object's CompilerOptions
    target: str | None  # None only when no cubin is wanted
    context: Any = _cext.default_tile_context
    bytecode_version: str | None = None
    debug_info: DebugInfo | None = None

    @classmethod
    def of_kernel(cls, kernel: Any, signature: Any, target: str | None) -> Self:
        if not isinstance(kernel, ct.kernel):
            raise TypeError(f"expected a function decorated with @ct.kernel, not {kernel!r}")
        if not isinstance(signature, ct.compilation.KernelSignature):
            raise TypeError(f"expected a ct.compilation.KernelSignature, not {signature!r}")
        return cls(kernel._annotated_function, [signature], kernel._compiler_options, target)

    @property
    def function(self) -> Any:
        return self.annotated.pyfunc

    @property
    def timeout(self) -> float | None:
        seconds: float | None = self.context.config.compiler_timeout_sec
        return seconds

    @property
    def wants_dumps(self) -> bool:
        config = self.context.config
        folders = _setting("CUDA_TILE_DUMP_BYTECODE"), _setting("CUDA_TILE_DUMP_TILEIR")
        return bool(config.log_cutile_ir or config.log_tileir or folders != (None, None))

    def default_mode(self) -> CodegenMode:
        """What cuda-tile would do for this call."""
        return build_default(self.hints.opt_level_for_target(self.target), self.debug_info)

    def hints_without_level(self) -> Any:
        """The level lives in the mode. The targets that it names stay, as the bytecode has them."""
        level = self.hints.opt_level
        named = dict.fromkeys(level._by_target, 3) if isinstance(level, ct.ByTarget) else None
        return replace(self.hints, opt_level=ct.ByTarget(**named) if named else 3)

    def named_parameters(self) -> list[tuple[str, Any]]:
        names = self.annotated.pysig.parameters
        return list(zip(names, self.annotated.parameter_annotations, strict=True))


def annotate(function: Any) -> Any:
    return get_annotated_function(function) if isinstance(function, FunctionType) else function


def build_default(level: int = 3, debug_info: DebugInfo | None = None) -> CodegenMode:
    debug_info = debug_info or _debug._DEFAULT_DEVICE_DEBUG_INFO
    return Debug() if debug_info == "full" else Optimized(level, debug_info == "line")


def active_switches() -> list[str]:
    return [name for name in SWITCHES if _setting(name)]


def device_target(capability: tuple[int, int] | None = None) -> str:
    major, minor = capability or _cext.get_compute_capability()
    return f"sm_{major}{minor}"


def _setting(name: str) -> Any:
    # The compile module copies these when it is imported, and obeys its copies.
    return getattr(sys.modules.get(COMPILE_MODULE), name, getattr(_debug, name))

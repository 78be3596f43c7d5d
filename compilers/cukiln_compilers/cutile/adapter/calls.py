"""A call to cuda-tile's compiler as one value, and the settings that cuda-tile would apply."""

import sys
from collections.abc import Iterable, Sequence
from dataclasses import replace
from types import FunctionType
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import cuda.tile as ct
from cuda.tile import _cext, _debug
from cuda.tile._annotated_function import get_annotated_function
from cuda.tile._by_target import UNSPECIFIED

from cukiln_compilers.cutile.adapter import versions
from cukiln_compilers.cutile.adapter.versions import COMPILE_MODULE
from cukiln_core.errors import ConfigurationError
from cukiln_core.mode import CodegenMode, Debug, DebugInfo, Optimized

if TYPE_CHECKING:
    from cukiln_compilers.checks.policy import Policy
    from cukiln_compilers.cutile.hints import SMHints

POLICY_MARK = "_cukiln_policy"
SWITCHES = ("CUDA_TILE_TESTING_DISABLE_DIV", "CUDA_TILE_TESTING_DISABLE_TOKEN_ORDER")


class KernelCall(NamedTuple):
    annotated: Any  # the function, with its parameters' resolved annotations
    signatures: Sequence[Any]
    hints: Any  # the kernel object's CompilerOptions
    target: str | None  # None only when no cubin is wanted
    context: Any = _cext.default_tile_context
    bytecode_version: str | None = None
    debug_info: DebugInfo | None = None
    given_policy: "Policy | None" = None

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
    def name(self) -> str:
        return str(self.function.__name__)

    @property
    def policy(self) -> "Policy | None":
        """None for a kernel that is not to be checked."""
        return self.given_policy or getattr(self.function, POLICY_MARK, None)

    def checked(self, **changes: Any) -> Self:
        from cukiln_compilers.checks.policy import Policy

        return self._replace(given_policy=(self.policy or Policy())._replace(**changes))

    def with_hints(self, by_target: Iterable[tuple[str, "SMHints"]]) -> Self:
        """Each hint that is given replaces the kernel's own for that target."""
        hints = self.hints
        for target, given in by_target:
            for name, value in vars(given).items():
                if value is not None:
                    name = "num_ctas" if name == "num_cta_in_cga" else name
                    merged = _values_by_target(getattr(hints, name)) | {target: value}
                    hints = replace(hints, **{name: ct.ByTarget(**merged)})
        return self._replace(hints=hints)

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

    def levels_set_to(self, level: int) -> Any:
        """The `opt_level` hint with one level throughout. The bytecode lists its targets."""
        if self.hints.opt_level_for_target(self.target) == level:
            return self.hints.opt_level
        values = dict.fromkeys([*_values_by_target(self.hints.opt_level), "default"], level)
        return ct.ByTarget(**values) if len(values) > 1 else level

    def hints_for_key(self) -> Any:
        """One spelling for hints that mean the same, and no level: that lives in the mode."""
        spelled = {}
        for name, hint in vars(self.hints).items():
            values = _values_by_target(hint)
            if name == "opt_level":
                # The targets that it names stay, since the bytecode lists them.
                values = dict.fromkeys(values, 3) | {"default": 3}
            names_targets = values.keys() - {"default"}
            spelled[name] = ct.ByTarget(**values) if names_targets else values.get("default")
        return replace(self.hints, **spelled)

    def named_parameters(self) -> list[tuple[str, Any]]:
        names = self.annotated.pysig.parameters
        return list(zip(names, self.annotated.parameter_annotations, strict=True))


def signature_for(kernel: Any, arguments: Sequence[Any]) -> Any:
    """The one that a launch with these arguments would be compiled for."""
    from cuda.tile.compilation import CallingConvention, KernelSignature

    if not isinstance(kernel, ct.kernel):
        raise TypeError(f"expected a function decorated with @ct.kernel, not {kernel!r}")
    newest = max(name for name in dir(CallingConvention) if name.startswith("cutile_python_v"))
    try:
        return KernelSignature.from_kernel_args(
            kernel, arguments, getattr(CallingConvention, newest)()
        )
    except OSError as error:
        raise ConfigurationError(
            f"reading arguments needs the CUDA driver ({error}): pass a KernelSignature"
        ) from error


def _values_by_target(hint: Any) -> dict[str, Any]:
    if not isinstance(hint, ct.ByTarget):
        return {} if hint is None else {"default": hint}
    default = None if hint._default is UNSPECIFIED else hint._default
    return dict(hint._by_target) | _values_by_target(default)


def annotate(function: Any) -> Any:
    return get_annotated_function(function) if isinstance(function, FunctionType) else function


def build_default(level: int = 3, debug_info: DebugInfo | None = None) -> CodegenMode:
    debug_info = debug_info or versions.default_debug_info()
    return Debug() if debug_info == "full" else Optimized(level, debug_info == "line")


def active_switches() -> list[str]:
    return [name for name in SWITCHES if _setting(name)]


def device_target(capability: tuple[int, int] | None = None) -> str:
    major, minor = capability or _cext.get_compute_capability()
    return f"sm_{major}{minor}"


def _setting(name: str) -> Any:
    # The compile module copies these when it is imported, and obeys its copies.
    return getattr(sys.modules.get(COMPILE_MODULE), name, getattr(_debug, name))

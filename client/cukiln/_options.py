"""Options set in code, and how they combine with the build default and the environment."""

from dataclasses import dataclass, replace
from typing import Self

from cukiln_core.errors import ConfigurationError
from cukiln_core.mode import CodegenMode, Debug, DebugInfo, with_debug_info, with_opt_level


@dataclass(frozen=True)
class CompileOptions:
    """Each setter returns new options, and applies on top of the setters called before it."""

    # A level or a debug info for each call, in order: the default beneath is not known yet.
    _setters: tuple[int | DebugInfo, ...] = ()
    _memcheck: bool | None = None

    def opt_level(self, level: int) -> Self:
        """Optimize at `level`, from 0 to 3. This leaves `Debug`."""
        with_opt_level(Debug(), level)  # a bad value fails here, not at some later launch
        return replace(self, _setters=(*self._setters, level))

    def debug_info(self, info: DebugInfo) -> Self:
        """Emit "none", "line" for line tables, or "full", which is `Debug`."""
        with_debug_info(Debug(), info)
        return replace(self, _setters=(*self._setters, info))

    def sanitize_memcheck(self, enabled: bool = True) -> Self:
        """Instrument memory accesses for compute-sanitizer."""
        if not isinstance(enabled, bool):
            raise ConfigurationError(f"sanitize_memcheck takes True or False, not {enabled!r}")
        return replace(self, _memcheck=enabled)

    @property
    def codegen(self) -> CodegenMode:
        """The mode that these setters give a plain kernel, before the environment has its say."""
        from cukiln_worker.compilers.cutile.calls import build_default

        return self._mode_over(build_default())

    def _mode_over(self, mode: CodegenMode) -> CodegenMode:
        for setter in self._setters:
            if isinstance(setter, int):
                mode = with_opt_level(mode, setter)
            else:
                mode = with_debug_info(mode, setter)
        return mode

    def _then(self, later: Self) -> Self:
        memcheck = self._memcheck if later._memcheck is None else later._memcheck
        return replace(self, _setters=self._setters + later._setters, _memcheck=memcheck)


def checked_options(options: object) -> CompileOptions:
    if options is None:
        return CompileOptions()
    if not isinstance(options, CompileOptions):
        raise TypeError(f"options must be a cukiln.CompileOptions, not {options!r}")
    return options

"""The options of a compile: those set in code, and the variables that have the last word."""

import functools
import os
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple, Self

from cukiln_core.errors import ConfigurationError
from cukiln_core.mode import (
    DEBUG_INFOS,
    CodegenMode,
    Debug,
    DebugInfo,
    Frozen,
    with_debug_info,
    with_opt_level,
)
from cukiln_core.setting_formats import choice, is_on

if TYPE_CHECKING:
    from cukiln_compilers.cutile.hints import SMHints

_DEBUG, _OPT_LEVEL, _SANITIZE = "CUTILE_JIT_DEBUG", "CUTILE_JIT_OPT_LEVEL", "CUTILE_JIT_SANITIZE"
MODE_VARIABLES = (_DEBUG, _OPT_LEVEL, _SANITIZE)
_SWITCHES = ("CUKILN_CHECKS", "CUTILE_FORCE_DEVICE_CHECKS", "CUTILE_DISABLE_CHECK_HOISTING")


class CompileOptions(Frozen):
    """The mode and the hints of a compile.

    Each setter returns new options, and applies on top of the setters called before it.
    """

    # A level or a debug info for each call, in order: the default beneath is not known yet.
    _setters: tuple[int | DebugInfo, ...]
    _memcheck: bool | None
    _hints: tuple[tuple[str, "SMHints"], ...]

    def __init__(self) -> None:
        vars(self).update(_setters=(), _memcheck=None, _hints=())

    def opt_level(self, level: int) -> Self:
        """Optimizes at `level`, from 0 to 3. This leaves `Debug`."""
        with_opt_level(Debug(), level)  # a bad value fails here, not at some later launch
        return self._with(_setters=(*self._setters, level))

    def debug_info(self, info: DebugInfo) -> Self:
        """Emits "none", "line" for line tables, or "full", which is `Debug`."""
        with_debug_info(Debug(), info)
        return self._with(_setters=(*self._setters, info))

    def sanitize_memcheck(self, enabled: bool = True) -> Self:
        """Instruments memory accesses for compute-sanitizer."""
        if not isinstance(enabled, bool):
            raise ConfigurationError(f"sanitize_memcheck takes True or False, not {enabled!r}")
        return self._with(_memcheck=enabled)

    def hints(self, by_target: Mapping[str, "SMHints"]) -> Self:
        """Sets entry hints for each architecture, as `{"sm_90": SMHints(occupancy=2)}`.

        Each hint that is set wins over the kernel's own.
        """
        from cukiln_compilers.cutile.hints import SMHints

        if not isinstance(by_target, Mapping):
            raise ConfigurationError(f"hints takes a dictionary by architecture, not {by_target!r}")
        for target, hints in by_target.items():
            if not re.fullmatch("sm_[0-9]+", str(target)):
                raise ConfigurationError(f"hints need an architecture like 'sm_90', not {target!r}")
            if not isinstance(hints, SMHints):
                raise ConfigurationError(f"the hints for {target} must be SMHints, not {hints!r}")
        given = sorted((t, hints) for t, hints in by_target.items() if hints != SMHints())
        return self._with(_hints=(*self._hints, *given))

    @property
    def codegen(self) -> CodegenMode:
        """Gives the mode of a plain kernel under these setters, before any variable applies."""
        from cukiln_compilers.cutile.adapter.calls import build_default

        return self._mode_over(build_default())

    def _with(self, **changes: object) -> Self:
        changed = type(self)()
        vars(changed).update(vars(self), **changes)
        return changed

    def _mode_over(self, mode: CodegenMode) -> CodegenMode:
        for setter in self._setters:
            if isinstance(setter, int):
                mode = with_opt_level(mode, setter)
            else:
                mode = with_debug_info(mode, setter)
        return mode

    def _then(self, later: Self) -> Self:
        memcheck = self._memcheck if later._memcheck is None else later._memcheck
        return self._with(_setters=self._setters + later._setters, _memcheck=memcheck)


def validated_options(options: object) -> CompileOptions:
    if options is None:
        return CompileOptions()
    if not isinstance(options, CompileOptions):
        raise TypeError(f"options must be a cukiln.CompileOptions, not {options!r}")
    return options


class CheckSwitches(NamedTuple):
    checks_every_kernel: bool
    force_device_checks: bool
    disable_hoisting: bool


@functools.cache
def _read_once() -> dict[str, str]:
    return {name: os.environ.get(name, "") for name in (_DEBUG, _OPT_LEVEL, _SANITIZE, *_SWITCHES)}


def check_switches() -> CheckSwitches:
    return CheckSwitches(*(is_on(_read_once(), name) for name in _SWITCHES))


def wants_every_kernel_checked() -> bool:
    """Does not fix the variables, which a program may still set before its first compile."""
    return is_on(os.environ, _SWITCHES[0])


def options_from_environment() -> CompileOptions:
    variables = _read_once()
    debug = choice(variables, _DEBUG, DEBUG_INFOS)
    level = choice(variables, _OPT_LEVEL, ("0", "1", "2", "3"))
    sanitize = choice(variables, _SANITIZE, ("memcheck", "none"))
    if debug == "full" and level:
        raise ConfigurationError(
            f"{_DEBUG}=full cannot be combined with {_OPT_LEVEL}={level}: "
            "full debug information turns optimization off. Unset one of them"
        )
    options = CompileOptions()
    if debug:
        options = options.debug_info(debug)
    if level:
        options = options.opt_level(int(level))
    return options.sanitize_memcheck(sanitize == "memcheck") if sanitize else options


def validate_variables() -> None:
    """Raises ConfigurationError if a variable that sets the mode or the checks has a bad value."""
    options_from_environment()
    check_switches()

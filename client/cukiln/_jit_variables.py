"""The variables that have the last word on the mode, and those that switch checks."""

import functools
import os
from typing import NamedTuple

from cukiln._options import CompileOptions
from cukiln_core.errors import ConfigurationError
from cukiln_core.mode import DEBUG_INFOS
from cukiln_core.setting_formats import choice, is_on

_DEBUG, _OPT_LEVEL, _SANITIZE = "CUTILE_JIT_DEBUG", "CUTILE_JIT_OPT_LEVEL", "CUTILE_JIT_SANITIZE"
MODE_VARIABLES = (_DEBUG, _OPT_LEVEL, _SANITIZE)
_SWITCHES = ("CUKILN_CHECKS", "CUTILE_FORCE_DEVICE_CHECKS", "CUTILE_DISABLE_CHECK_HOISTING")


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

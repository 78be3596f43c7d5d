"""Settles mode, hints and check policy for a call, once, before both stages."""

from typing import TYPE_CHECKING

from cukiln._jit_variables import check_switches, options_from_environment
from cukiln._options import CompileOptions
from cukiln_core.mode import CodegenMode

if TYPE_CHECKING:
    from cukiln_compilers.cutile.adapter.calls import KernelCall


def resolve(call: "KernelCall", options: CompileOptions) -> tuple["KernelCall", CodegenMode, bool]:
    """Gives the call, its mode, and whether memcheck is on."""
    options, switches = options._then(options_from_environment()), check_switches()
    if switches.checks_every_kernel:
        call = call.checked()
    if call.policy and switches.force_device_checks:
        call = call.checked(force_device_checks=True)
    if call.policy and switches.disable_hoisting:
        call = call.checked(disable_hoisting=True)
    mode = options._mode_over(call.default_mode())
    return call.with_hints(options._hints), mode, bool(options._memcheck)

"""The public functions for bounds checks: `checked`, `explain` and `launch`."""

import functools
from collections.abc import Callable
from typing import Any

import cuda.tile as ct

from cukiln._boundary import Boundary
from cukiln._settings import read_settings
from cukiln_compilers.checks.policy import Policy
from cukiln_compilers.checks.preconditions import trace
from cukiln_compilers.checks.report import CheckReport, Findings
from cukiln_compilers.cutile.adapter import versions
from cukiln_compilers.cutile.hook import guard_checked_kernels
from cukiln_compilers.cutile.launcher import UNREADABLE, Launcher, OtherPlan
from cukiln_compilers.options import CompileOptions, validated_options
from cukiln_core.errors import ConfigurationError


def checked(
    kernel: Any = None,
    /,
    *,
    requires: Callable[..., Any] | None = None,
    deny_in_kernel_checks: bool = False,
) -> Any:
    """Gives a copy of a `ct.kernel` whose tile accesses are bounds-checked, however it is run.

    `requires` takes any of the kernel's parameters by name, and returns comparisons of their shapes
    and integer values. They are verified at every launch, and the proofs may rely on them.
    `deny_in_kernel_checks` makes any check that would stay on the device a compile error.
    """
    if kernel is None:
        return functools.partial(
            checked, requires=requires, deny_in_kernel_checks=deny_in_kernel_checks
        )
    versions.require_supported()
    from cukiln_compilers.cutile.adapter import kernels

    versions.require_checks()
    if not isinstance(deny_in_kernel_checks, bool):
        raise ConfigurationError("deny_in_kernel_checks must be True or False")
    names = kernels.parameter_names(kernel)
    earlier = kernels.policy_of(kernel) or Policy()
    policy = Policy(
        earlier.requires + (trace(requires, names) if requires else ()),
        earlier.deny_in_kernel_checks or deny_in_kernel_checks,
    )
    # With no `install`, nobody has asked for a server.
    guard_checked_kernels(lambda: Boundary(read_settings()._replace(url=None, is_installed=False)))
    return kernels.with_policy(kernel, policy)


def explain(kernel: Any, signature: Any, options: CompileOptions | None = None) -> CheckReport:
    """Gives where each check of any kernel would go.

    Needs no server or assembler.

    `signature` is a `KernelSignature`, or a tuple of example arguments as a launch takes them. Only
    those need a GPU.
    """
    versions.require_supported()
    from cukiln_compilers.cutile.adapter.calls import KernelCall, signature_for
    from cukiln_compilers.cutile.adapter.frontend import run_frontend
    from cukiln_compilers.cutile.kernel_compile import resolve

    if isinstance(signature, tuple | list):
        signature = signature_for(kernel, signature)
    call = KernelCall.of_kernel(kernel, signature, target=None)
    call, assembly = resolve(call.checked(), validated_options(options))
    newest = versions.SUPPORTED[versions.frontend_version()][0]
    return Findings.from_json(run_frontend(call, assembly.mode, newest).findings[0], {}).report


def launch(stream: Any, grid: Any, kernel: Any, args: Any, /, **options: Any) -> None:
    """Launches as `ct.launch` does, with bounds checks for any kernel.

    A failed launch check raises BoundsError before anything runs.
    """
    try:
        verified = kernel._cukiln_launcher.look_up(grid, args)
    except UNREADABLE:
        verified = None
    if verified is not None:
        try:
            if options:
                ct.launch(stream, grid, verified, args, **options)
            else:  # measurably quicker
                ct.launch(stream, grid, verified, args)
            return
        except OtherPlan:
            pass
    if not hasattr(kernel, "_cukiln_launcher"):
        kernel._cukiln_launcher = Launcher(checked(kernel))
    kernel._cukiln_launcher.launch(
        lambda k: ct.launch(stream, grid, k, args, **options), grid, args
    )

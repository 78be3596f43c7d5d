"""`checked` and `explain`."""

import functools
from collections.abc import Callable
from typing import Any

from cukiln._checks.preconditions import trace
from cukiln._compile.kernel_calls import resolve
from cukiln._hooks.cutile import guard_checked_kernels
from cukiln._options import CompileOptions, validated_options
from cukiln_compilers.checks.policy import Policy
from cukiln_compilers.checks.report import CheckReport, Findings
from cukiln_compilers.cutile.adapter import versions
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
    guard_checked_kernels()
    return kernels.with_policy(kernel, policy)


def explain(kernel: Any, signature: Any, options: CompileOptions | None = None) -> CheckReport:
    """Where each check of any kernel would go. Needs no server or assembler.

    `signature` is a `KernelSignature`, or a tuple of example arguments as a launch takes them.
    Only those need a GPU.
    """
    versions.require_supported()
    from cukiln_compilers.cutile.adapter.calls import KernelCall, signature_for
    from cukiln_compilers.cutile.adapter.frontend import run_frontend

    if isinstance(signature, tuple | list):
        signature = signature_for(kernel, signature)
    call = KernelCall.of_kernel(kernel, signature, target=None)
    call, mode, _ = resolve(call.checked(), validated_options(options))
    newest = versions.SUPPORTED[versions.frontend_version()][0]
    return Findings.from_json(run_frontend(call, mode, newest).findings[0], {}).report

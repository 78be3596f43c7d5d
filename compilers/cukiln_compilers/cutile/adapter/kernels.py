"""Kernel objects: what they declare, and copies of them that compile differently."""

from collections.abc import Callable
from types import FunctionType
from typing import TYPE_CHECKING, Any

import cuda.tile as ct
from cuda.tile import _cext

from cukiln_compilers.cutile.adapter.calls import POLICY_MARK, KernelCall
from cukiln_compilers.cutile.adapter.entry_points import Compiled, for_launcher, launch_call

if TYPE_CHECKING:
    from cukiln_compilers.checks.policy import Policy


def is_kernel(candidate: Any) -> bool:
    return isinstance(candidate, ct.kernel)


def is_plain_kernel(candidate: Any) -> bool:
    return type(candidate) is ct.kernel


def name_of(kernel: Any) -> str:
    return str(kernel._pyfunc.__name__)


def parameter_names(kernel: Any) -> list[str]:
    if not is_kernel(kernel):
        raise TypeError(f"expected a kernel: put @ct.kernel directly on the def, not {kernel!r}")
    return list(kernel._annotated_function.pysig.parameters)


def constant_positions(kernel: Any) -> list[int]:
    nodes = enumerate(kernel._annotated_function.parameter_annotations)
    return [position for position, node in nodes if getattr(node, "constant", False)]


def policy_of(kernel: Any) -> "Policy | None":
    return getattr(kernel._pyfunc, POLICY_MARK, None)


def with_policy(kernel: Any, policy: "Policy") -> Any:
    """Gives a copy of the kernel that is checked by this policy.

    The policy goes on a clone of the function, which is all that `replace_hints` keeps.
    """
    function = kernel._pyfunc
    clone = FunctionType(
        function.__code__, function.__globals__, function.__name__, None, function.__closure__
    )
    for name in ("qualname", "module", "doc", "annotations", "defaults", "kwdefaults"):
        setattr(clone, f"__{name}__", getattr(function, f"__{name}__"))
    vars(clone).update(vars(function), **{POLICY_MARK: policy})
    copy = ct.kernel(clone, **vars(kernel._compiler_options))
    # JAX remembers cubins by id(kernel), so the unchecked one's id must not be used again.
    copy._cukiln_original = kernel
    return copy


def compiled_by(kernel: Any, compiler: Callable[[KernelCall], Compiled]) -> Any:
    """Copies `kernel`. The copy loads its own specializations, and asks `compiler` for them."""
    copy = _DelegatingKernel(kernel._pyfunc, **vars(kernel._compiler_options))
    copy.compiler = compiler
    return copy


def call_for_launch(stream: Any, kernel: Any, args: Any) -> KernelCall:
    """Gives what a launch with these arguments would ask to have compiled. Nothing runs."""

    def interrupt(call: KernelCall) -> Compiled:
        raise _CompileRequested(call)

    try:
        _cext.launch(stream, (1,), compiled_by(kernel, interrupt), args)
    except _CompileRequested as asked:
        call: KernelCall = asked.args[0]
        return call
    raise AssertionError("a new kernel object must compile before it can run")


class _CompileRequested(Exception):
    pass


class _DelegatingKernel(ct.kernel):  # type: ignore[misc]
    compiler: Callable[[KernelCall], Compiled]

    def _compile(self, signature: Any, context: Any, compute_capability: Any = None) -> Any:
        return for_launcher(
            self.compiler(launch_call(self, signature, context, compute_capability))
        )

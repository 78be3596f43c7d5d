"""The two places where cuda-tile asks for a compile, and what it expects back from each."""

import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from types import FunctionType, ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

import cuda.tile as ct

from cukiln_compilers.cutile.adapter.calls import KernelCall, annotate, device_target
from cukiln_compilers.cutile.adapter.contents import is_foreign
from cukiln_compilers.cutile.adapter.patches import is_file_edited, start_watching
from cukiln_compilers.cutile.adapter.versions import COMPILE_MODULE

if TYPE_CHECKING:
    from cukiln_compilers.checks.report import Findings

Undo = Callable[[], None]

# On the compile module while it is hooked: our `compile_tile`, and the one that it replaced.
HOOK_MARK = "_cukiln_hook"


class Compiled(NamedTuple):
    cubin: bytes | None
    symbols: list[str]
    # cuda-tile's own result, when the frontend ran in this process.
    stock_result: Any = None
    findings: Sequence["Findings"] = ()


class Wanted(NamedTuple):
    cubin: bool = True
    bytecode: bool = False
    ir: bool = False


# None leaves the call to cuda-tile.
Compiler = Callable[[KernelCall, Wanted], Compiled | None]


def launch_call(kernel: Any, signature: Any, context: Any, capability: Any) -> KernelCall:
    call = KernelCall.of_kernel(kernel, signature, device_target(capability))
    return call._replace(context=context)


def for_launcher(compiled: Compiled) -> tuple[Any, ...]:
    providers = getattr(compiled.stock_result, "library_lifecycle_providers", ())
    return compiled.cubin, compiled.symbols[0], None, tuple(providers)


def serve_launches(compiler: Compiler) -> Undo:
    """Launches, `replace_hints` and tuning all reach this class attribute; warm launches do not."""
    original = ct.kernel._compile
    is_stock = _is_stock_launcher(original)

    @functools.wraps(original)
    def _compile(kernel: Any, signature: Any, context: Any, compute_capability: Any = None) -> Any:
        call = launch_call(kernel, signature, context, compute_capability)
        # A program's own code on the way to `compile_tile` must see the call, and leads back to us.
        is_direct = call.policy or (is_stock and not _is_hook_wrapped())
        if is_direct and (compiled := compiler(call, Wanted())):
            return for_launcher(compiled)
        return original(kernel, signature, context, compute_capability)

    ct.kernel._compile = _compile
    return functools.partial(setattr, ct.kernel, "_compile", original)


def serve_exports(module: ModuleType, compiler: Compiler) -> Undo:
    """`export_kernel` and JAX reach only `compile_tile`, in the compile module."""
    original = module.compile_tile
    parameters = inspect.signature(original)

    @functools.wraps(original)
    def compile_tile(*positional: Any, **named: Any) -> Any:
        bound = parameters.bind(*positional, **named)
        bound.apply_defaults()
        given = bound.arguments
        wanted = Wanted(given["return_cubin"], given["return_bytecode"], given["return_final_ir"])
        annotated = annotate(given["ann_func"])
        if not (hasattr(annotated, "pyfunc") and (wanted.cubin or wanted.bytecode)):
            return original(*positional, **named)
        call = KernelCall(
            annotated,
            list(given["signatures"]),
            given["compiler_options"],
            given["sm_arch"] or (device_target() if wanted.cubin else None),
            given["context"],
            given["bytecode_version"] and given["bytecode_version"].as_string(),
            given.get("debug_info"),
        )
        if compiled := compiler(call, wanted):
            return _stock_result(module, call.signatures, compiled, wanted)
        return original(*positional, **named)

    def undo() -> None:
        vars(module)["compile_tile"] = original
        vars(module).pop(HOOK_MARK, None)

    try:
        vars(module).update({"compile_tile": compile_tile, HOOK_MARK: (compile_tile, original)})
        start_watching()
    except BaseException:  # a hook that nobody can undo would later be taken for stock's own
        undo()
        raise
    return undo


def is_launch_wrapped() -> bool:
    """Whether the program has put code of its own between a launch and `compile_tile`."""
    hooked = ct.kernel._compile
    is_ours = getattr(hooked, "__globals__", None) is globals()
    return not (is_ours and _is_stock_launcher(hooked.__wrapped__)) or _is_hook_wrapped()


def _is_stock_launcher(function: Any) -> bool:
    return not (is_foreign(function, "_compile") or is_file_edited("_execution.py"))


def _is_hook_wrapped() -> bool:
    members = vars(sys.modules[COMPILE_MODULE]) if COMPILE_MODULE in sys.modules else {}
    return HOOK_MARK in members and members[HOOK_MARK][0] is not members["compile_tile"]


def serve_sweeps(search_ahead: Callable[[Callable[..., Any], dict[str, Any]], Any]) -> Undo:
    """Changes `exhaustive_search` in place, since libraries have imported it by name."""
    search = ct.tune.exhaustive_search
    code, defaults = search.__code__, search.__defaults__
    original = FunctionType(code, search.__globals__, search.__name__, defaults)
    original.__kwdefaults__ = search.__kwdefaults__
    search.__signature__ = parameters = inspect.signature(search)

    def divert(*positional: Any, **named: Any) -> Any:
        return search_ahead(original, parameters.bind(*positional, **named).arguments)

    def trampoline(*positional: Any, **named: Any) -> Any:
        # It runs with the tuning module's globals.
        return globals()["_cukiln_divert"](*positional, **named)

    def undo() -> None:
        search.__code__, search.__defaults__ = code, defaults
        del search.__signature__

    search.__globals__["_cukiln_divert"] = divert
    search.__code__, search.__defaults__ = trampoline.__code__, None
    return undo


def _stock_result(
    module: ModuleType, signatures: Sequence[Any], compiled: Compiled, wanted: Wanted
) -> Any:
    result = compiled.stock_result or module.CompilationResult(
        [each.with_symbol(name) for each, name in zip(signatures, compiled.symbols, strict=True)]
    )
    result.cubin = compiled.cubin
    if not wanted.bytecode:
        result.bytecode = None
    return result

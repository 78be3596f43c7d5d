"""Runs Triton's frontend for a config before its turn, in a way that the program cannot notice.

The IR of a preview is never launched: Triton runs the frontend again in the config's own turn.
"""

import contextlib
import functools
import traceback
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import triton
from triton._C.libtriton import ir
from triton.compiler.code_generator import CodeGenerator
from triton.compiler.errors import CompileTimeAssertionFailure
from triton.runtime.jit import JITCallable

from cukiln_compilers.triton.launch import Specialization

_PURE_PACKAGES = ("triton", "builtins", "math")

# During a preview, whether it may call the program's Python functions.
_may_call: ContextVar[bool | None] = ContextVar("what a preview may call", default=None)


def guard_previews(undo: contextlib.ExitStack) -> None:
    """Makes a preview print nothing, and end before a call that it may not make."""
    call, static = CodeGenerator.call_Function, CodeGenerator.statically_implemented_functions

    @functools.wraps(call)
    def call_function(generator: Any, node: Any, function: Any, *given: Any) -> Any:
        if _may_call.get() is False and _is_the_programs(function):
            raise RuntimeError("a preview calls none of the program's Python functions")
        return call(generator, node, function, *given)

    def silenced(execute: Any) -> Any:
        return lambda *given: execute(*given) if _may_call.get() is None else None

    CodeGenerator.call_Function = call_function
    undo.callback(setattr, CodeGenerator, "call_Function", call)
    printing = {name: each for name, each in static.items() if name.__name__ == "static_print"}
    static.update({name: silenced(each) for name, each in printing.items()})
    undo.callback(static.update, printing)


@contextlib.contextmanager
def previewing(may_call: bool) -> Iterator[None]:
    """If it ends in an error, Triton will meet the same one when the config's turn comes."""
    token = _may_call.set(may_call)
    try:
        yield
    except BaseException as error:
        _forget_unfinished_hashes(error)
        raise
    finally:
        _may_call.reset(token)


def ir_of(specialization: Specialization) -> Any | None:
    """Gives None for a config that a `static_assert` rules out, which a sweep passes over."""
    source, backend, options, *_ = specialization
    context = ir.context()
    ir.load_dialects(context)
    backend.load_dialects(context)
    generators = backend.get_codegen_implementation(options)
    try:
        return source.make_ir(
            backend.target, options, generators, backend.get_module_map(), context
        )
    except CompileTimeAssertionFailure:
        return None


def _is_the_programs(function: Any) -> bool:
    function = getattr(function, "__func__", function)
    package = (getattr(function, "__module__", None) or "builtins").partition(".")[0]
    return not isinstance(function, triton.JITFunction) and package not in _PURE_PACKAGES


def _forget_unfinished_hashes(error: BaseException | None) -> None:
    """After an error in `cache_key`, Triton would take a placeholder for the function's hash."""
    while error:
        for frame, _ in traceback.walk_tb(error.__traceback__):
            if frame.f_code is JITCallable.cache_key.fget.__code__:
                frame.f_locals["self"].hash = None
        error = error.__context__

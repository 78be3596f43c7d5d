"""Runs Triton's frontend for a config before its turn, in a way that the program cannot notice.

The IR of a preview is never launched: Triton runs the frontend again in the config's own turn.
"""

import contextlib
import functools
import traceback
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

from triton._C.libtriton import ir
from triton.compiler.code_generator import CodeGenerator
from triton.compiler.errors import CompileTimeAssertionFailure
from triton.runtime.jit import JITCallable, JITFunction

from cukiln_compilers.triton.launch import Specialization
from cukiln_compilers.triton.purity import require_pure

_is_previewing = ContextVar("whether this thread runs a preview", default=False)


def guard_previews(undo: contextlib.ExitStack) -> None:
    """Makes a preview print nothing, and end before a call that the program might notice."""
    call, static = CodeGenerator.call_Function, CodeGenerator.statically_implemented_functions

    @functools.wraps(call)
    def call_function(generator: Any, node: Any, function: Any, *given: Any) -> Any:
        if _is_previewing.get():
            is_compiled = isinstance(getattr(function, "__func__", function), JITFunction)
            require_pure(None if is_compiled else function)
        return call(generator, node, function, *given)

    def silenced(execute: Any) -> Any:
        return lambda *given: None if _is_previewing.get() else execute(*given)

    CodeGenerator.call_Function = call_function
    undo.callback(setattr, CodeGenerator, "call_Function", call)
    printing = {name: each for name, each in static.items() if name.__name__ == "static_print"}
    static.update({name: silenced(each) for name, each in printing.items()})
    undo.callback(static.update, printing)


@contextlib.contextmanager
def previewing() -> Iterator[None]:
    """If it ends in an error, Triton will meet the same one when the config's turn comes."""
    token = _is_previewing.set(True)
    try:
        yield
    except BaseException as error:
        _forget_unfinished_hashes(error)
        raise
    finally:
        _is_previewing.reset(token)


def ir_of(specialization: Specialization) -> Any | None:
    """Gives None for a config that a `static_assert` rules out, which a sweep passes over."""
    source, backend, options, *_ = specialization
    require_pure(source.fn._repr)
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


def _forget_unfinished_hashes(error: BaseException | None) -> None:
    """After an error in `cache_key`, Triton would take a placeholder for the function's hash."""
    while error:
        for frame, _ in traceback.walk_tb(error.__traceback__):
            if frame.f_code is JITCallable.cache_key.fget.__code__:
                frame.f_locals["self"].hash = None
        error = error.__context__

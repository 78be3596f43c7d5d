"""Reaches into a cuda-tile that the rest of the adapter does not know, as little as it can.

Every release so far starts its assembler with `subprocess.run`, in its compile module. That is all
that must hold. Each further change is made only where the release looks as the known ones do.
"""

import contextlib
import functools
import importlib
import inspect
import os
import re
import subprocess
from collections.abc import Callable
from contextvars import ContextVar
from types import ModuleType
from typing import Any

from cukiln_compilers.cutile.adapter.versions import COMPILE_MODULE
from cukiln_compilers.paths import FileNames
from cukiln_compilers.replacing import replace

# The names for the debug info of the compile that this thread is running.
FILE_NAMES: ContextVar[FileNames | None] = ContextVar("file names", default=None)

_RANDOM_CHARACTERS = 8  # in the name of a temporary file


def can_be_hooked() -> bool:
    try:
        module = importlib.import_module(COMPILE_MODULE)
        called = set(re.findall(r"\bsubprocess\.(\w+)\(", inspect.getsource(module)))
    except (ImportError, OSError):
        return False
    return isinstance(vars(module).get("subprocess"), ModuleType) and called == {"run"}


def divert_assembler(run: Callable[..., Any], undo: contextlib.ExitStack) -> None:
    module = importlib.import_module(COMPILE_MODULE)
    replace(module, "subprocess", _Subprocess(run), undo)
    # Its own disk cache would answer first, uncounted, and takes builds of one version for one.
    with contextlib.suppress(AttributeError):
        replace(module.default_tile_context.config, "cache_dir", None, undo)


def rename_files(new_names: Callable[[], FileNames | None], undo: contextlib.ExitStack) -> None:
    """Remaps the paths in debug info, while the compile's caller wants nothing but a cubin."""
    try:
        module = importlib.import_module(COMPILE_MODULE)
        table = importlib.import_module("cuda.tile._bytecode.debug_info").DebugAttrTable
        compile_tile, file, loc = module.compile_tile, table.file, table.loc
    except (AttributeError, ImportError):
        return
    parameters = inspect.signature(compile_tile)
    if not (
        {"return_cubin", "return_bytecode"} <= parameters.parameters.keys()
        and [*inspect.signature(file).parameters] == ["self", "name", "directory"]
        and [*inspect.signature(loc).parameters] == ["self", "scope", "filename", "line", "column"]
    ):
        return

    @functools.wraps(compile_tile)
    def compile_with_names(*positional: Any, **named: Any) -> Any:
        exports = parameters.bind(*positional, **named).arguments.get("return_bytecode")
        token = FILE_NAMES.set(None if exports else new_names())
        try:
            return compile_tile(*positional, **named)
        finally:
            FILE_NAMES.reset(token)

    def renamed_file(self: Any, name: str, directory: str) -> Any:
        if FILE_NAMES.get():
            directory, name = os.path.split(_name_of(os.path.join(directory, name)))
        return file(self, name, directory)

    def renamed_loc(self: Any, scope: Any, filename: str, line: int, column: int) -> Any:
        return loc(self, scope, _name_of(filename), line, column)

    replace(module, "compile_tile", compile_with_names, undo)
    replace(table, "file", renamed_file, undo)
    replace(table, "loc", renamed_loc, undo)


def kernel_name(bytecode_file: str) -> str:
    """Gives the kernel's name, after which cuda-tile has named its temporary file."""
    return os.path.splitext(os.path.basename(bytecode_file))[0][:-_RANDOM_CHARACTERS]


class _Subprocess(ModuleType):
    def __init__(self, run: Callable[..., Any]) -> None:
        super().__init__(subprocess.__name__)
        self.run = run

    def __getattr__(self, name: str) -> Any:
        return getattr(subprocess, name)


def _name_of(path: str) -> str:
    with contextlib.suppress(OSError):  # the real path costs only sharing
        return names.name(path) if (names := FILE_NAMES.get()) else path
    return path

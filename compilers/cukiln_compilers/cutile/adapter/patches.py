"""Notices a cuda-tile that is edited on disk or changed in memory, and so unlike a worker's."""

import functools
import sys
from types import ModuleType
from typing import Any

from cukiln_compilers.cutile.adapter import wheel
from cukiln_compilers.cutile.adapter.compiler_lock import COMPILE_MODULE, compiler_lock
from cukiln_compilers.cutile.adapter.contents import NOT_REACHED, Contents
from cukiln_compilers.cutile.adapter.origins import PACKAGE
from cukiln_compilers.interposers import is_run_replaced

# With one of these changed, the same bytecode may give another cubin.
_AFTER_THE_FRONTEND = (
    *(f"{COMPILE_MODULE}.{name}" for name in ("compile_cubin", "_tileiras_opt_level")),
    *(f"{COMPILE_MODULE}.{name}" for name in ("_CompilerBinary", "_find_compiler_bin")),
    f"{COMPILE_MODULE}.subprocess",
    *("the file _compile.py", f"a value in {COMPILE_MODULE}"),
)
_VERSION_PROBE = "_get_max_supported_bytecode_version"


def find_patches() -> list[str]:
    """Names each thing that is not as NVIDIA made it."""
    patches = [f"the file {name}" for name in sorted(wheel.edited_files())]
    if is_run_replaced():
        patches.append(f"{COMPILE_MODULE}.subprocess.run")
    if _has_another_assembler():
        patches.append(f"{COMPILE_MODULE}._find_compiler_bin")
    for name, contents in _watch.contents().items():
        patches += contents.foreign
        if not (contents.foreign or wheel.is_nvidias(contents.digest)):
            patches.append(f"a value in {name}")
    return [*dict.fromkeys(patches)]


def start_watching() -> None:
    """Reads the files while they are still those that were imported."""
    wheel.remember_edits()


def changes_assembly(patch: str) -> bool:
    return any(f"{patch}.".startswith(f"{place}.") for place in _AFTER_THE_FRONTEND)


def patched_bytecode_version(patches: list[str], temp_dir: str) -> str | None:
    """That which a replaced probe gives."""
    if f"{COMPILE_MODULE}.{_VERSION_PROBE}" not in patches:
        return None
    module = sys.modules[COMPILE_MODULE]
    probe = getattr(module, _VERSION_PROBE)
    return str(probe(temp_dir, allow_dev=module.dev_features_enabled()).as_string())


def reached_modules() -> dict[str, ModuleType]:
    """Those of cuda-tile's that are imported, and that the frontend can reach."""
    return {
        name: module
        for name, module in sys.modules.copy().items()
        if name.startswith(PACKAGE) and f"{name}.".startswith(f"{PACKAGE}.")
        if not name.startswith(NOT_REACHED)
    }


def _has_another_assembler() -> bool:
    """cuda-tile keeps the one that it has found, in an object that a program can change."""
    find = getattr(sys.modules.get(COMPILE_MODULE), "_find_compiler_bin", None)
    if not (find and type(find).__module__ == "functools" and hasattr(find, "cache_info")):
        return False
    return bool(find.cache_info().currsize) and not _is_found_again(find, find().path)


@functools.cache
def _is_found_again(find: Any, path: str) -> bool:
    try:
        return bool(find.__wrapped__().path == path)
    except FileNotFoundError:
        return False


class _Watch:
    def __init__(self) -> None:
        self._contents: dict[str, Contents] = {}
        self._module_count = 0

    def contents(self) -> dict[str, Contents]:
        count, known = len(sys.modules), self._contents
        if count == self._module_count and all(each.is_current() for each in known.values()):
            return known
        # `frontend` swaps some functions while it runs, perhaps in another thread.
        with compiler_lock():
            modules = reached_modules()
            # Another thread may be in the middle of importing one.
            whole = {name: each for name, each in modules.items() if not _is_being_imported(each)}
            self._contents = found = {
                name: known[name] if name in known and known[name].is_current() else Contents(each)
                for name, each in whole.items()
            }
            self._module_count = count if len(whole) == len(modules) else 0
        return found


def _is_being_imported(module: ModuleType) -> bool:
    return getattr(module.__spec__, "_initializing", False)


_watch = _Watch()

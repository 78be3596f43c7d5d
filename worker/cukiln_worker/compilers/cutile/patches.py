"""Notices a program that has replaced functions of cuda-tile's compile module, as tests do."""

import sys
from collections.abc import Iterable
from types import ModuleType

COMPILE_MODULE = "cuda.tile._compile"
_ENTRY = "compile_tile"
_VERSION_PROBE = "_get_max_supported_bytecode_version"
_unpatched: dict[str, object] = {}


def note_as_unpatched(module: ModuleType) -> None:
    _unpatched.update((name, member) for name, member in vars(module).items() if callable(member))


def is_entry_wrapped() -> bool:
    return _ENTRY in _unpatched and bool(_replaced([_ENTRY]))


def patched_insides() -> set[str]:
    """The names of the replaced functions, other than `compile_tile`."""
    if not (suspects := _replaced(_unpatched.keys() - {_ENTRY})):
        return suspects
    # `frontend` swaps some while it runs, perhaps in another thread, and always under this lock.
    with sys.modules[COMPILE_MODULE]._compiler_lock:
        return _replaced(suspects)


def _replaced(names: Iterable[str]) -> set[str]:
    module = sys.modules.get(COMPILE_MODULE)
    return {name for name in names if getattr(module, name, None) is not _unpatched[name]}


def patched_bytecode_version(temp_dir: str) -> str | None:
    """That which a replaced probe gives."""
    if _VERSION_PROBE not in patched_insides():
        return None
    module = sys.modules[COMPILE_MODULE]
    probe = getattr(module, _VERSION_PROBE)
    return str(probe(temp_dir, allow_dev=module.dev_features_enabled()).as_string())

"""Notices a program that has replaced functions of cuda-tile's compile module, as tests do."""

import sys
from types import ModuleType

COMPILE_MODULE = "cuda.tile._compile"
_VERSION_PROBE = "_get_max_supported_bytecode_version"
# `frontend` swaps these while it runs, perhaps in another thread.
_SWAPPED_BY_US = frozenset(
    {
        "_create_kernel_parameters",
        "_get_bytecode",
        "_transform_ir",
        "get_function_hir",
        "hoist_loop_invariants",
    }
)

_unpatched: dict[str, object] = {}


def note_as_unpatched(module: ModuleType) -> None:
    _unpatched.update((name, member) for name, member in vars(module).items() if callable(member))


def patched_names() -> set[str]:
    members = vars(sys.modules[COMPILE_MODULE]) if _unpatched else {}
    names = {name for name, member in _unpatched.items() if members.get(name) is not member}
    if names & _SWAPPED_BY_US:
        with members["_compiler_lock"]:
            return {name for name in names if members.get(name) is not _unpatched[name]}
    return names


def patched_bytecode_version(temp_dir: str) -> str | None:
    """That which a replaced probe gives."""
    if _VERSION_PROBE not in patched_names():
        return None
    module = sys.modules[COMPILE_MODULE]
    probe = getattr(module, _VERSION_PROBE)
    return str(probe(temp_dir, allow_dev=module.dev_features_enabled()).as_string())

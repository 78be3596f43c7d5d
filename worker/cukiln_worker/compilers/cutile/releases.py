"""All that differs between the supported cuda-tile releases. The other files assume the newest."""

import ast
from collections.abc import Iterator
from typing import Any

import cuda.tile as ct
from cuda.tile import _debug
from cuda.tile._passes import ast_util

from cukiln_core.errors import ConfigurationError
from cukiln_core.mode import DebugInfo
from cukiln_core.toolchains import CHECKS_VERSION

_IS_1_8 = ct.__version__ == "1.8.1"


def checks_version() -> int:
    """0 where the ladder cannot read the release's IR."""
    return 0 if _IS_1_8 else CHECKS_VERSION


def require_checks() -> None:
    if not checks_version():
        raise ConfigurationError(
            f"bounds checks need cuda-tile 1.9.0, and this is {ct.__version__}: upgrade it, "
            "or do without cukiln.checked, cukiln.explain and CUKILN_CHECKS"
        )


def default_debug_info() -> DebugInfo:
    if _IS_1_8:
        return "full" if _debug.EXPERIMENTAL_CUDA_TILE_DEBUG_BUILD else "line"
    default: DebugInfo = _debug._DEFAULT_DEVICE_DEBUG_INFO
    return default


def compile_options(debug_info: DebugInfo) -> dict[str, Any]:
    """What `compile_tile` is told of the mode."""
    return {} if _IS_1_8 else {"debug_info": debug_info}


def bytecode_options(debug_info: DebugInfo) -> dict[str, Any]:
    """1.8 can leave locations out just as 1.9 does, but asks for that only in a crash dump."""
    return {"anonymize_debug_info": debug_info == "none"} if _IS_1_8 else {}


def newer_constraints() -> tuple[Any, ...]:
    return () if _IS_1_8 else (ct.compilation.MulticastArrayConstraint,)


def free_names(definition: ast.FunctionDef) -> frozenset[str]:
    """Every name that the frontend may look up outside the function."""
    if _IS_1_8:
        return frozenset(_unbound_names(definition, set()))
    scopes = [scope.function_info for scope in ast_util.compute_lexical_scopes(definition).values()]
    declared = (scope.explicit_globals for scope in scopes)
    return frozenset(scopes[0].unresolved_free_names.union(*declared))


def _unbound_names(node: ast.AST, bound: set[str]) -> Iterator[str]:
    """A comprehension's own variables count too. A name too many costs only the source route."""
    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load) and node.id not in bound:
        yield node.id
    if not isinstance(node, ast.FunctionDef | ast.Lambda):
        for child in ast.iter_child_nodes(node):
            yield from _unbound_names(child, bound)
        return
    own = ast_util.ast_get_all_local_names(node)
    for default in filter(None, [*node.args.defaults, *node.args.kw_defaults]):
        yield from _unbound_names(default, bound)
    for part in node.body if isinstance(node, ast.FunctionDef) else [node.body]:
        yield from _unbound_names(part, (bound - own.explicit_globals) | own.local_names)

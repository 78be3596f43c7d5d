"""Finds what a program has added to torch.compile through its settings and registries."""

import functools
import inspect
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any

import torch
from torch._inductor import lowering
from torch._inductor.virtualized import V

from cukiln_compilers.inductor import InductorReason
from cukiln_compilers.inductor.entries import digest
from cukiln_compilers.inductor.foreign import (
    OPS,
    PACKAGE,
    foreign_code,
    is_custom_op,
    is_own_class,
    is_own_namespace,
    namespace_of,
)
from cukiln_compilers.inductor.patches import Patch

# A setting with one of these in its name has done its work before a graph has its key.
_TRACING_SETTINGS = ("pre_grad", "joint_custom", "partitioner")
_BUILT_IN = ("aten", "prims")
# Inductor uses an op's kernels only for the shapes of its results.
_KEYS_FOR_SHAPES = ("Meta", "Composite")


def find_extensions() -> Iterator[Patch]:
    for name, value in _overrides_of(torch._inductor.config):
        if code := _foreign_setting(value):
            yield _extended(f"{code} as {name}", not any(map(name.__contains__, _TRACING_SETTINGS)))
    for name, value in _overrides_of(torch._functorch.config):
        if code := _foreign_setting(value):
            yield _extended(f"{code} as {name}", False)
    if not is_own_class(type(V.choices)):
        yield _extended("the handler of Inductor's choices", True)
    modes = [*torch.overrides._get_current_function_mode_stack()]
    for mode in modes + torch.utils._python_dispatch._get_current_dispatch_mode_stack():
        if not is_own_class(type(mode)):
            yield _extended(f"the mode {type(mode).__qualname__}", True)
    yield from _overridden_ops()


def foreign_in_table(table: Mapping[Any, Any]) -> str | None:
    seen: set[int] = set()
    functions = (function for op, function in [*table.items()] if not is_custom_op(op))
    return next(filter(None, (foreign_code(function, seen) for function in functions)), None)


def describe_table(table: Mapping[Any, Any]) -> str:
    """Hashes a table of lowerings or decompositions.

    Changes if a program removes one of PyTorch's own entries, or gives one to another op.

    Fallbacks are left out, since Inductor adds one for each op that it meets and cannot lower.
    """
    entries = sorted(
        ((name, function) for op, function in [*table.items()] if (name := _name_of_built_in(op))),
        key=lambda entry: entry[0],
    )
    lines, first_ops = [], dict[int, str]()
    for name, function in entries:
        if not is_fallback(function):
            own_name = getattr(function, "__qualname__", "")
            lines.append((name, own_name, first_ops.setdefault(id(function), name)))
    return digest(lines)


def is_fallback(function: Any) -> bool:
    return hasattr(inspect.unwrap(function), "_is_fallback_handler")


def has_own_lowering(op: Any) -> bool:
    """Says whether Inductor would do more for a custom op than call it as it was traced."""
    tables = lowering.lowerings, getattr(lowering, "user_lowerings", {})
    if any(op in table and not is_fallback(table[op]) for table in tables):
        return True
    return lowering.get_layout_constraint_tag(op) != torch.Tag.needs_exact_strides or bool(
        foreign_code(lowering._maybe_layout_constraints.get(op))
    )


def _extended(detail: str, affects_graphs: bool) -> Patch:
    return Patch(InductorReason.EXTENDED, detail, affects_graphs)


def _overrides_of(config: Any) -> Iterator[tuple[str, Any]]:
    """Yields each setting's name, and the program's override of it.

    Reads no setting by its name, since that of a deprecated one warns.
    """
    for name, entry in config._config.items():
        given = entry.user_override
        yield name, given.get() if isinstance(given, ContextVar) else given


def _foreign_setting(value: Any) -> str | None:
    if isinstance(value, dict | list | tuple | set):
        members = value.values() if isinstance(value, dict) else value
        return next(filter(None, map(_foreign_setting, members)), None)
    if not is_own_class(type(value)):
        return type(value).__qualname__
    if isinstance(value, torch._inductor.pattern_matcher.PatternMatcherPass):
        return "a pass of patterns"
    if owner := getattr(value, "__self__", None):
        return _foreign_setting(owner)
    return foreign_code(value)


def _overridden_ops() -> Iterator[Patch]:
    members = [*vars(torch._meta_registrations).values(), *vars(torch._prims).values()]
    own = (each._op_impls for each in members if type(each) is torch.library.Library)
    for registered in torch.library._impls.difference(*own):
        namespace, name, key = registered.split("/")
        if is_own_namespace(namespace) and _is_registered_elsewhere(namespace, name, key):
            yield _extended(f"a kernel of {namespace}::{name}", key.startswith(_KEYS_FOR_SHAPES))
    for name, entry in [*torch._library.simple_registry.singleton._data.items()]:
        kernel = entry.fake_impl.kernel
        if is_own_namespace(name.partition("::")[0]) and kernel and foreign_code(kernel.func):
            yield _extended(f"the fake kernel of {name}", True)
    for op in _loaded_ops():
        for kernel in (*op.py_kernels.values(), *op.python_key_table.values()):
            if code := _foreign_kernel(kernel):
                yield _extended(f"{code} as a kernel of {op}", True)


def _loaded_ops() -> Iterable[Any]:
    for namespace in _BUILT_IN:
        for packet in [*vars(getattr(torch.ops, namespace)).values()]:
            if type(packet) is torch._ops.OpOverloadPacket:
                yield from (getattr(packet, name) for name in packet._dir)
    higher_order = [*torch._ops._higher_order_ops.values()]
    yield from (op for op in higher_order if is_own_class(type(op)))


_foreign_kernel = functools.cache(foreign_code)


def _is_registered_elsewhere(namespace: str, name: str, key: str) -> bool:
    """Says whether code outside PyTorch has registered a kernel for this op.

    The dispatcher keeps no function that we could look at, but says where it was registered.
    """
    dump = torch._C._dispatch_dump(f"{namespace}::{name}")
    places = re.findall(r"registered at (\S.*?\.py|<.*?>):\d+", dump)
    # A decorator of `torch.library` registers on its caller's behalf.
    by_proxy = (f"{PACKAGE}library.py",) if namespace in _BUILT_IN else ()
    return any(not place.startswith(PACKAGE) or place in by_proxy for place in places)


@functools.cache
def _name_of_built_in(op: Any) -> str:
    return sys.intern(str(op)) if isinstance(op, OPS) and namespace_of(op) in _BUILT_IN else ""

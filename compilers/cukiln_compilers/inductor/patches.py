"""Finds what a program has put into the modules of PyTorch that take part in a compile.

That is a replaced function, a changed constant, or an entry in one of the compiler's tables, such
as a decomposition, a lowering or a pattern.
"""

import ast
import dataclasses
import functools
import re
import sys
from collections.abc import Iterator
from enum import StrEnum
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import torch
from torch._inductor.pattern_matcher import PatternMatcherPass

from cukiln_compilers.files import status
from cukiln_compilers.inductor import InductorReason
from cukiln_compilers.inductor.foreign import foreign_code, is_code, is_custom_op, is_own_class
from cukiln_compilers.watch import Rescanned, Watch

# Each name stands for a module and all below it. These have run before a graph has its key.
_TRACING = (
    *("torch._functorch", "torch._dispatch", "torch.amp", "torch.autograd"),
    *("torch.nn.attention", "torch.nn.functional", "torch.utils.checkpoint"),
    *("torch.utils.flop_counter", "torch.distributed._functional_collectives"),
    *("torch._inductor.fx_passes.joint_graph", "torch._inductor.fx_passes.pre_grad"),
)
_COMPILING = (
    *("torch._inductor", "torch._decomp", "torch._refs", "torch._prims", "torch._prims_common"),
    *("torch._meta_registrations", "torch._subclasses", "torch._higher_order_ops", "torch._ops"),
    *("torch._library", "torch._guards", "torch._tensor", "torch.fx", "torch.functional"),
    *("torch._C._nn", "torch.fft", "torch.linalg", "torch.special", "torch.utils._sympy"),
    *("torch.utils._pytree", "torch.utils._python_dispatch", "torch.utils._triton"),
)
# The collections of any other module hold data, which may well be the program's.
_WITH_TABLES = (
    *("torch._inductor", "torch._decomp", "torch._functorch.partitioners"),
    "torch._subclasses.fake_impls",
)
_GENERATED = "torch._inductor.runtime.compile_tasks."
# Programs often wrap these members of `torch`, `Tensor` and `torch.autograd`. No compile uses them.
_HARMLESS = frozenset(
    {
        *("backward", "compile", "load", "manual_seed", "save", "seed"),
        *("__deepcopy__", "__format__", "__reduce_ex__", "__repr__", "__str__"),
    }
)
_OWNERS_OF_HARMLESS = ("torch", "torch.Tensor", "torch.autograd")
# PyTorch gives this class the code of each graph that it unpickles.
_CHANGED_BY_PYTORCH = "torch.fx.graph_module._CodeOnlyModule"
# These hold PyTorch's ops, each under its own name.
_OWNERS_OF_OPS = ("torch", "torch.Tensor", "torch.nn.functional", "torch._C._nn")
_OP_NAMES = frozenset(
    name
    for owner in (torch._C._VariableFunctions, torch._C._nn, torch._C.TensorBase)
    for name in dir(owner)
    if not name.startswith("_")
)
_MAX_DEPTH = 6  # a pattern's handler is in an entry in a list in a table in a pass in a list
_NUMBERS = (bool, int, float)
_ARITHMETIC = (ast.Constant, ast.BinOp, ast.UnaryOp, ast.operator, ast.unaryop, ast.Dict)


class Patch(NamedTuple):
    reason: StrEnum
    detail: str
    affects_graphs: bool  # or else only traces


class Patches:
    """Scans a module again only when something that it holds has changed."""

    def __init__(self, imported_at: float) -> None:
        self._imported_at = imported_at
        self._seen: set[int] = set()  # the functions that this round of scans has passed
        self._scans: dict[str, tuple[ModuleType, Rescanned[list[Patch]] | None]] = {}

    def find(self) -> list[Patch]:
        self._seen = set()
        modules = [each for each in [*sys.modules.items()] if each[0].startswith("torch")]
        scans = filter(None, (self._scan_of(*each) for each in modules))
        return [patch for scan in scans for patch in scan()]

    def edited_file(self) -> str | None:
        """Names a file of PyTorch that has changed since its import, if one has.

        PyTorch's keys hash its files as they are now, though it runs what it has imported.
        """
        for module, scan in [*self._scans.values()]:
            found = scan and (file := vars(module).get("__file__")) and status(file)
            if found and self._imported_at < found.st_ctime:
                return str(file)
        return None

    def _scan_of(self, name: str, module: ModuleType) -> Rescanned[list[Patch]] | None:
        if name not in self._scans or self._scans[name][0] is not module:
            takes_part = name == "torch" or _is_below(name, _TRACING + _COMPILING)
            is_scanned = takes_part and module is not None and not name.startswith(_GENERATED)
            scan = Rescanned(lambda watch: [*_Scan(name, module, watch, self._seen).patches()])
            self._scans[name] = module, scan if is_scanned else None
        return self._scans[name][1]


class _Scan:
    def __init__(self, name: str, module: ModuleType, watch: Watch, seen: set[int]) -> None:
        self._name, self._members, self._watch = name, watch.members(vars(module)), watch
        self._file = str(self._members.get("__file__") or "")
        self._seen, self._has_tables = seen, _is_below(name, _WITH_TABLES)

    def patches(self) -> Iterator[Patch]:
        affects_graphs = not _is_below(self._name, _TRACING)
        for detail in self._replaced(self._name, self._members):
            yield Patch(InductorReason.PATCHED, detail, affects_graphs)
        for name, value in self._members.items() if self._has_tables else ():
            if not name.startswith("__") and (code := self._registered(value, 0)):
                yield Patch(InductorReason.EXTENDED, f"{code} in {name}", affects_graphs)

    def _replaced(self, owner: str, members: dict[str, Any]) -> Iterator[str]:
        for name, value in members.items():
            kind = type(value)
            if kind in _NUMBERS or kind is dict:
                if self._has_tables and name.isupper() and self._is_changed(name, value):
                    yield f"{owner}.{name} is changed"
            elif self._is_settled(owner, name, value):
                continue
            elif code := foreign_code(value, self._seen):
                if not self._is_imported(name, code):
                    yield f"{owner}.{name} is {code}"
            elif issubclass(kind, type):
                if members is self._members and value.__module__ == self._name:
                    yield from self._replaced(f"{owner}.{name}", self._watch.members(vars(value)))
            elif _is_another_op(owner, name, value) or (
                members is self._members and self._is_swapped(name, value)
            ):
                yield f"{owner}.{name} is another of PyTorch's functions"

    def _is_settled(self, owner: str, name: str, value: Any) -> bool:
        if type(value) is FunctionType and id(value) in self._seen and value.__name__ == name:
            return True
        is_harmless = name in _HARMLESS and owner in _OWNERS_OF_HARMLESS
        return is_harmless or owner == _CHANGED_BY_PYTORCH or not is_code(value)

    def _registered(self, value: Any, depth: int) -> str | None:
        """Names foreign code that a table holds, if it holds any.

        A table's entry for a custom op matters only to a graph that calls the op.
        """
        kind = type(value)
        if depth > _MAX_DEPTH:
            return None
        if issubclass(kind, dict):
            members = self._watch.members(value).items()
            inner = [each for key, each in members if not is_custom_op(key)]
        elif kind in (list, tuple):
            inner = self._watch.items(value)
        elif issubclass(kind, PatternMatcherPass):
            inner = [value.patterns]
        elif is_code(value):
            return foreign_code(value, self._seen) if depth else None
        elif depth and dataclasses.is_dataclass(kind):
            if not is_own_class(kind):
                return kind.__qualname__
            inner = [*filter(is_code, getattr(value, "__dict__", {}).values())]
        else:
            return None
        for each in inner:
            if id(each) not in self._seen and (code := self._registered(each, depth + 1)):
                return code
        return None

    def _is_changed(self, name: str, value: Any) -> bool:
        """Says whether a constant differs from its value in the source.

        Only a constant that the source spells out in numbers can be compared.
        """
        if type(value) is dict:
            value = self._watch.members(value)
            if not (value and all(type(each) in _NUMBERS for each in value.values())):
                return False
        written = _written_values(self._file, name)
        return bool(written) and value not in written

    def _is_swapped(self, name: str, value: Any) -> bool:
        if type(value) is FunctionType:
            self._watch.function(value)
            if value.__name__ == name:
                return False
        elif type(value) is not functools.partial:
            return False
        return _is_plainly_defined(self._file, name)

    def _is_imported(self, name: str, code: str) -> bool:
        """Says whether PyTorch itself has imported this foreign code.

        PyTorch imports some libraries if they happen to be installed.
        """
        package, source = code.partition(".")[0], _source_of(self._file)
        statement = rf"\n *from {re.escape(package)}[. ][^(\n]*(\([^)]*)?\b{re.escape(name)}\b"
        # It passes `tqdm` on from one of its modules to another.
        return name == package or (package != "torch" and bool(re.search(statement, source)))


def _is_another_op(owner: str, name: str, value: Any) -> bool:
    is_an_op = owner in _OWNERS_OF_OPS and name in _OP_NAMES
    return is_an_op and getattr(value, "__name__", "").lstrip("_") != name


def _is_below(name: str, packages: tuple[str, ...]) -> bool:
    return name.startswith(packages) and any(f"{name}.".startswith(f"{each}.") for each in packages)


@functools.lru_cache(maxsize=1)
def _source_of(file: str) -> str:
    if not (file.endswith(".py") and status(file)):
        return ""
    with open(file, encoding="utf-8") as source:
        return source.read()


@functools.cache
def _is_plainly_defined(file: str, name: str) -> bool:
    """Says whether the module defines such a function undecorated, and never assigns the name."""
    source = _source_of(file)
    return f"\n\n\ndef {name}(" in source and f"{name} = " not in source


@functools.cache
def _written_values(file: str, name: str) -> list[Any]:
    """Gives each value that the source assigns to the name, or none if any is not a literal."""
    source, values = _source_of(file), []
    for found in re.finditer(rf"{name}(?:: [^=\n]+)? ([-+|]?=) (\{{[^}}]*\}}|.*)", source):
        if re.match(r"\w", source[found.start() - 1]):
            continue
        try:
            tree = ast.parse(found[2], mode="eval")
        except SyntaxError:
            return []
        if found[1] != "=" or not all(isinstance(n, _ARITHMETIC) for n in ast.walk(tree.body)):
            return []
        values.append(eval(compile(tree, file, "eval"), {}))
    return [] if {} in values else values

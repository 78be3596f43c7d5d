"""Describes every function and value that Triton's frontend could read for a kernel.

Triton's own key misses a value that is read through a module, and what a `@constexpr_function`
reads. Here a name is followed through modules, and what it leads to is described whole or not at
all. Only then can a key that comes before the frontend never be stale.
"""

import collections
import hashlib
import sys
from collections.abc import Callable, Mapping
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

from triton.language.core import static_print
from triton.runtime.jit import ConstexprFunction, JITFunction

from cukiln_compilers.files import Memo
from cukiln_compilers.triton import TritonReason, names
from cukiln_compilers.triton.frontend import Frontend, code_parts, digest_of
from cukiln_compilers.triton.names import Names
from cukiln_core.errors import CannotCache
from cukiln_core.values import float_to_bits

_MAX_DEPTH, _MAX_VALUES, _MAX_LINE = 32, 20_000, 500
# Raise this whenever `names.in_source` may give another answer, since local caches keep those.
_NAMES_VERSION = "2"
_MISSING = object()

# Their results depend on their arguments alone, and they reach nothing by a computed name.
_PURE_BUILTINS = frozenset(
    {
        *("abs", "all", "any", "bin", "bool", "dict", "divmod", "enumerate", "filter", "float"),
        *("int", "isinstance", "len", "list", "map", "max", "min", "pow", "range", "reversed"),
        *("round", "sorted", "str", "sum", "tuple", "zip", "AssertionError", "Exception"),
        *("KeyError", "NotImplementedError", "RuntimeError", "TypeError", "ValueError"),
    }
)
# The last bit of any other depends on the machine's C library.
_EXACT_MATH = frozenset(
    {
        *("ceil", "comb", "copysign", "fabs", "factorial", "floor", "fmod", "frexp", "gcd"),
        *("isfinite", "isinf", "isnan", "isqrt", "lcm", "ldexp", "perm", "prod", "sqrt", "trunc"),
    }
)
_BY_COMPUTED_NAME = ("getattr", "hasattr")
# Through these a function could get from a value to the rest of the program.
_ESCAPING_ATTRIBUTES = ("_", "ag_", "cr_", "format", "gi_")
_PLACE_OF_A_FUNCTION = ("starting_line_number", "def_file_line_number", "def_file_col_number")
# The frontend reads these of any function, to decide whether and how a kernel may call it.
_MARKS = ("__module__", "__triton_aggregate__", "__triton_builtin__", "_must_use_result")
_METHODS_OF_A_FUNCTION = frozenset({"get_capture_scope", "is_gluon", "parse", "repr"})
# Kernels read the `type` of any value. That of a function holds nothing but the function.
_MEMBERS = {
    kind: set(dir(kind)) - {"type"} for kind in (JITFunction, ConstexprFunction, FunctionType)
}
_MEMBERS_OF_A_NAMED_TUPLE = frozenset(
    {
        *vars(collections.namedtuple("Empty", "")),
        *("__annotations__", "__annotate_func__", "__annotations_cache__", "__orig_bases__"),
        *("__classdictcell__", "__firstlineno__", "__slotnames__", "__static_attributes__"),
    }
)


class Reach:
    """Describes all that one kernel can read. Each method may raise CannotCache."""

    def __init__(self, frontend: Frontend, name_file: Callable[[str], str], memo: Memo) -> None:
        self._frontend, self._name_file, self._memo = frontend, name_file, memo
        self._functions: list[Any] = []  # the program's, in the order in which they were met
        self._numbers: dict[int, int] = {}
        # These are described by what they do, so none of their attributes may be read.
        self._opaque: dict[int, Any] = {}
        self._attributes: set[str] = set()
        # For these it matters whether two are one object. Keeping each keeps its `id` unique.
        self._shared: dict[int, tuple[int, Any]] = {}
        self._values = 0

    def line(self, name: str, value: Any) -> str:
        return _shortened(f"{name} = {self._describe(value, name, 0)}")

    def functions(self) -> list[str]:
        """Gives the lines of each function among the values so far, and of all that it reaches."""
        lines: list[str] = []
        for number, function in enumerate(self._functions):  # the list grows meanwhile
            describe = self._jit_function if type(function) is JITFunction else self._python
            marks = self.line("marks", tuple(getattr(function, name, None) for name in _MARKS))
            lines += (_shortened(f"#{number} {line}") for line in (*describe(function), marks))
        for name in self._attributes:
            _require(not name.startswith(_ESCAPING_ATTRIBUTES), f"the attribute {name}")
        for function in self._opaque.values():
            held = self._attributes.intersection([*vars(function), *_MEMBERS[type(function)]])
            _require(not held, f"an attribute of {function.__name__}")
        return lines

    def _jit_function(self, function: Any) -> list[str]:
        said, python = vars(function), function.fn
        _require(_METHODS_OF_A_FUNCTION.isdisjoint(said), f"a method of {function.__name__}")
        text = digest_of([function.src, function.raw_src, function.arg_names])
        files = python.__code__.co_filename, said.get("file_name", python.__code__.co_filename)
        place = [*dict.fromkeys(map(self._name_file, files)), *map(said.get, _PLACE_OF_A_FUNCTION)]
        parameters = [
            (
                each.name,
                each.is_constexpr,
                each.do_not_specialize,
                each.do_not_specialize_on_alignment,
            )
            for each in function.params
        ]
        # A call binds its arguments by one of these two, depending on the release.
        code, signature = python.__code__, function.signature.parameters.values()
        bindings = code.co_varnames[: code.co_argcount], [(p.name, p.kind.value) for p in signature]
        defaults = [each.default for each in signature if each.default is not each.empty]
        called = function.__module__, function.__qualname__, said["_fn_name"]
        digest = digest_of([text, called, parameters, bindings])
        lines = [
            f"{function.__module__}.{function.__qualname__} at {place!a}: {digest}",
            self.line("defaults", (python.__defaults__, python.__kwdefaults__, defaults)),
            self.line("noinline, repr", (function.noinline, function._repr)),
        ]
        found = _names_in_source(function.src, self._memo)
        for name in _BY_COMPUTED_NAME:
            _require(name not in found.dotted, name)
        return lines + self._read(found, _cells_of(python), function.__globals__)

    def _python(self, function: Any) -> list[str]:
        python = function.fn if type(function) is ConstexprFunction else function
        _require(type(python) is FunctionType, repr(function))
        # Through the code generator, a program's own builtin can read any of a kernel's globals.
        _require("_generator" not in python.__code__.co_varnames, f"what {python.__name__} reads")
        scopes = _cells_of(python), python.__globals__, python.__builtins__
        return [
            f"{function.__qualname__}: {digest_of(code_parts(python.__code__))}",
            self.line("defaults", (python.__defaults__, python.__kwdefaults__)),
            *self._read(names.in_code(python.__code__), *scopes),
        ]

    def _read(self, found: Names, *scopes: Mapping[str, Any]) -> list[str]:
        _require(not found.obstacle, found.obstacle)
        self._attributes.update(found.attributes)
        lines = {}
        for dotted in found.dotted:
            name, *attributes = dotted.split(".")
            value = next((scope[name] for scope in scopes if name in scope), _MISSING)
            while attributes and type(value) is ModuleType:
                members = vars(value)
                _require(attributes[0] in members or "__getattr__" not in members, dotted)
                _require(not attributes[0].startswith("__"), dotted)
                name, value = f"{name}.{attributes[0]}", members.get(attributes.pop(0), _MISSING)
            self._attributes.update(attributes)
            if dotted in found.after_is:
                _require(not attributes and self._is_one_of_a_kind(value), f"`is {dotted}`")
            lines[name] = f"{name} is undefined" if value is _MISSING else self.line(name, value)
        return [*lines.values()]

    def _is_one_of_a_kind(self, value: Any) -> bool:
        """Says whether no other object has its description, so that the key decides an `is`."""
        return type(value) in (type(None), bool, *_MEMBERS) or id(value) in self._frontend.names

    def _describe(self, value: Any, name: str, depth: int) -> str:
        self._values += 1
        _require(depth < _MAX_DEPTH and self._values < _MAX_VALUES, f"the size of {name}")
        if (kind := type(value)) in (type(None), bool, str, bytes):
            return ascii(value)
        if kind is int:
            return str(value) if value.bit_length() <= 64 else hex(value)
        if kind is float and value == value:
            return repr(value)
        # A change to a list shows through each of its names, `in` finds a NaN by its identity,
        # and `isinstance` tells two classes apart however alike they are.
        if kind in (list, dict, float) or _is_named_tuple_class(value):
            if id(value) in self._shared:
                return f"shared value #{self._shared[id(value)][0]}"
            self._shared[id(value)] = len(self._shared), value
        if kind is float:
            return f"nan {float_to_bits(value)}"
        _require(value is not static_print, "what `static_print` prints")
        if kind in _MEMBERS:
            self._opaque[id(value)] = value
        if of_triton := self._frontend.names.get(id(value)):
            return of_triton
        if kind in _MEMBERS:
            if id(value) not in self._numbers:
                self._numbers[id(value)] = len(self._functions)
                self._functions.append(value)
            return f"{kind.__name__} #{self._numbers[id(value)]}"
        if of_python := _name_if_pure(value):
            return of_python
        title, members = self._members(value, name)
        return f"{title}({', '.join(self._describe(each, name, depth + 1) for each in members)})"

    def _members(self, value: Any, name: str) -> tuple[str, list[Any]]:
        """Gives the name of a container's type, and all that it holds."""
        if (kind := type(value)) in (tuple, list):
            return kind.__name__, [*value]
        if kind is dict:
            return "dict", [*value.items()]
        if _is_named_tuple_class(kind):
            return "instance", [kind, *value]
        if _is_named_tuple_class(value):
            return "namedtuple", [value.__name__, value._fields, value.__new__.__defaults__]
        if kind.__module__.startswith("triton._C.") and hasattr(kind, "__members__"):
            return kind.__qualname__, [value.name]
        title = self._frontend.names.get(id(kind))
        _require(bool(title) and hasattr(value, "__dict__"), f"{name}, a {kind.__qualname__}")
        return str(title).rpartition(".")[2], [*sorted(vars(value).items())]


def _require(is_proven: bool, what: str) -> None:
    if not is_proven:
        raise CannotCache(TritonReason.UNPROVEN_SOURCE, f"its key cannot hold {what}")


def _name_if_pure(value: Any) -> str | None:
    if type(value) not in (type, BuiltinFunctionType):
        return None
    module, name = value.__module__, value.__name__
    if name not in {"builtins": _PURE_BUILTINS, "math": _EXACT_MATH}.get(module, ()):
        return None
    return f"{module}.{name}" if getattr(sys.modules[module], name, None) is value else None


def _is_named_tuple_class(kind: Any) -> bool:
    """Says whether it is one with no method or constant of the program's."""
    if not (type(kind) is type and kind.__bases__ == (tuple,) and hasattr(kind, "_fields")):
        return False
    members = vars(kind)
    getters = [type(members.get(name)).__name__ for name in kind._fields]
    methods = [getattr(members.get(name), "__globals__", None) for name in ("__repr__", "_replace")]
    return (
        members.keys() - kind._fields <= _MEMBERS_OF_A_NAMED_TUPLE
        and set(getters) <= {"_tuplegetter"}
        and all(each is vars(collections) for each in methods)
    )


def _cells_of(function: FunctionType) -> dict[str, Any]:
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    try:
        return {name: cell.cell_contents for name, cell in cells}
    except ValueError:
        raise CannotCache(TritonReason.UNPROVEN_SOURCE, "a variable has no value yet") from None


def _names_in_source(text: str, memo: Memo) -> Names:
    topic = "triton names", _NAMES_VERSION, sys.version, digest_of(text)
    if not (found := memo.metadata(*topic)):
        memo.set_metadata(found := names.in_source(text), *topic)
    return Names(*found)


def _shortened(line: str) -> str:
    if len(line) <= _MAX_LINE and line.isascii() and line.isprintable():
        return line
    digest = hashlib.sha256(line.encode(errors="surrogatepass")).hexdigest()
    return f"{line!a:.{_MAX_LINE}} {digest}"

"""Builds a call's source request: its objects as tagged JSON, and all that its functions name."""

import ast
import dataclasses
import enum
import inspect
from types import FunctionType, ModuleType
from typing import TYPE_CHECKING, Any

from cukiln_compilers.cutile import CutileReason
from cukiln_compilers.cutile.adapter import library
from cukiln_compilers.cutile.adapter.calls import KernelCall, active_switches
from cukiln_compilers.cutile.adapter.snapshot import (
    KERNEL_ROLE,
    NoSnapshot,
    Reach,
    Snapshot,
    Snapshots,
    unwrap,
)
from cukiln_compilers.cutile.request import SourceRequest
from cukiln_compilers.paths import FileNames
from cukiln_core.errors import CannotCache
from cukiln_core.limits import MAX_VALUE_DEPTH
from cukiln_core.log import pass_on_interrupt
from cukiln_core.mode import debug_info_of
from cukiln_core.requests import Assembly
from cukiln_core.toolchains import CHECKS_VERSION, Toolchain
from cukiln_core.values import Json, float_to_bits, has_surrogates

if TYPE_CHECKING:
    from cukiln_compilers.cutile.adapter.snapshot import Use

_WHOLE: "Use" = {"line": 1, "as_value": True, "is_called": False, "attributes": {}}
_MAX_INTEGER_BITS = 4096
# Describing more takes longer than running the frontend, which reads only the items that it needs.
_MAX_VALUES = 10_000


def capture(
    call: KernelCall,
    assembly: Assembly,
    toolchain: Toolchain,
    names: FileNames,
    snapshots: Snapshots,
) -> tuple[SourceRequest, list[Reach]]:
    """Raises CannotCache unless the request holds all that the frontend could read."""
    describer = Describer(call.function, snapshots)
    hints = describer.value(call.hints_for_key())
    annotations = [[name, describer.value(node)] for name, node in call.named_parameters()]
    signatures = [
        {
            "parameters": [describer.value(parameter) for parameter in signature.parameters],
            "calling_convention": signature.calling_convention.code,
            "symbol": signature.symbol,
        }
        for signature in call.signatures
    ]
    functions = describer.functions()
    locations = None
    if debug_info_of(assembly.mode) != "none" or call.policy:
        locations = [[names.name(snapshot.file), snapshot.line] for _, snapshot in functions]
    request = SourceRequest(
        assembly=assembly,
        frontend=toolchain.frontend,
        python=toolchain.python,
        bytecode_version=call.bytecode_version or toolchain.bytecode_version,
        switches=active_switches(),
        hints=hints,
        annotations=annotations,
        signatures=signatures,
        functions=[described for described, _ in functions],
        enums=describer.enums,
        locations=locations,
        checks=call.policy and call.policy.to_json() | {"version": CHECKS_VERSION},
    )
    # The rest of the request is our own words, or has been through Python's parser.
    texts = [assembly.target, describer.strings, request.enums, locations, request.checks]
    texts += [each["name"] for each in request.functions], [each["symbol"] for each in signatures]
    if has_surrogates(texts):
        raise CannotCache(CutileReason.UNSENDABLE_VALUE, "a string that holds a surrogate")
    return request, describer.reaches


def with_project_names(request: SourceRequest, names: FileNames) -> SourceRequest | None:
    """Gives the request whose file names are relative to the project's root, if that is another.

    A stored entry may be under its key.
    """
    if not (request.locations and names.has_project_names):
        return None
    paths = names.real_paths
    return request._replace(
        locations=[[names.project_name(paths[n]), at] for n, at in request.locations]
    )


def _at(obstacle: CannotCache, what: str, snapshot: Snapshot, line: int = 1) -> CannotCache:
    """Adds to an obstacle where it was met. `line` counts from the function's first."""
    place = f"{snapshot.file}:{snapshot.line + line - 1}"
    return CannotCache(obstacle.reason, f"{what} at {place}: {obstacle.detail}")


class Describer:
    """Collects the functions and enums of one request as it meets them, each once."""

    def __init__(self, kernel: FunctionType, snapshots: Snapshots) -> None:
        self.enums: list[Json] = []
        self.strings: list[str] = []
        self._enum_indices: dict[type, int] = {}
        self._snapshots = snapshots
        self.reaches = [Reach(kernel, KERNEL_ROLE)]
        self._function_indices: dict[FunctionType, int] = {}
        # Text made from a function holds its address or its line, which are not sent.
        self._makes_text = False
        self._has_function_value = False
        self._values = 0

    def functions(self) -> list[tuple[Json, Snapshot]]:
        """Gives the kernel and all that it can reach. Call this last."""
        described = [self._function(reach) for reach in self.reaches]  # the list grows
        if self._makes_text and self._has_function_value:
            raise CannotCache(CutileReason.PRINTS_FUNCTION, _place_of(self.reaches[0].function))
        return described

    def value(self, value: Any, use: "Use" = _WHOLE, depth: int = 0) -> Json:
        if depth > MAX_VALUE_DEPTH:
            raise CannotCache(CutileReason.UNSENDABLE_VALUE, "nested too deep")
        # Exact types: a subclass can behave in any way.
        kind = type(value)
        if kind is str:
            self.strings.append(value)
            return value
        if value is None or kind is bool:
            return value
        if kind is int and value.bit_length() <= _MAX_INTEGER_BITS:
            return value
        if kind is float:
            return {"float": float_to_bits(value)}
        if kind is tuple or kind is list:
            self._values += len(value)
            if self._values > _MAX_VALUES:
                raise CannotCache(
                    CutileReason.UNSENDABLE_VALUE, f"over {_MAX_VALUES:,} items in all"
                )
            return {kind.__name__: [self.value(item, _WHOLE, depth + 1) for item in value]}
        try:
            isinstance(value, type)  # asks a proxy for its class
        except Exception as error:
            raise _raised_by(f"an instance of {kind.__qualname__}", error) from error
        if record := library.record_of(value):
            fields = {name: self.value(item, _WHOLE, depth + 1) for name, item in record[1].items()}
            return {"record": [record[0], fields]}
        if name := library.name_of(library.native_dtype(value) or value):
            self._note_library_use(value, use)
            return {"library": name}
        if kind is FunctionType:
            self._has_function_value |= use["as_value"]
            return {"function": self._function_index(value)}
        if isinstance(value, enum.Enum):
            return {"member": [self._enum_index(kind), value._name_]}
        if isinstance(value, ModuleType | type):
            return {"namespace": self._attributes(value, use, depth)}
        raise CannotCache(CutileReason.UNSENDABLE_VALUE, f"an instance of {kind.__qualname__}")

    def _note_library_use(self, value: Any, use: "Use") -> None:
        self._makes_text |= library.is_formatter(value)
        if isinstance(value, ModuleType):
            # The worker uses its own copy of the module, so ours must hold what NVIDIA put there.
            for name, attribute in self._read_attributes(value, use).items():
                if not library.is_stock_attribute(name, attribute):
                    raise CannotCache(CutileReason.PATCHED_FRONTEND, f"{value.__name__}.{name}")
                self._note_library_use(attribute, use["attributes"][name])

    def _attributes(self, namespace: Any, use: "Use", depth: int) -> Json:
        return {
            name: self.value(attribute, use["attributes"][name], depth + 1)
            for name, attribute in self._read_attributes(namespace, use).items()
        }

    def _read_attributes(self, namespace: Any, use: "Use") -> dict[str, Any]:
        if use["as_value"] or use["is_called"]:
            # Any of its attributes could be read through another name.
            is_record = dataclasses.is_dataclass(namespace)
            reason = CutileReason.UNSENDABLE_VALUE if is_record else CutileReason.NAMESPACE_AS_VALUE
            raise CannotCache(reason, namespace.__name__)
        try:
            return {name: getattr(namespace, name) for name in sorted(use["attributes"])}
        except Exception as error:
            raise _raised_by(namespace.__name__, error) from error

    def _function_index(self, function: FunctionType) -> int:
        if function not in self._function_indices:
            self._function_indices[function] = len(self.reaches)
            self.reaches.append(Reach(function))
        return self._function_indices[function]

    def _function(self, reach: Reach) -> tuple[Json, Snapshot]:
        function = reach.function
        if not library.is_plain_function(function):
            raise CannotCache(CutileReason.UNSENDABLE_FUNCTION, _place_of(function))
        try:
            snapshot = self._snapshots.of(reach)
        except NoSnapshot as error:
            raise CannotCache(CutileReason.NO_SOURCE, f"{_place_of(function)}: {error}") from error
        assert snapshot.outline
        self._makes_text |= snapshot.outline["has_format_string"]
        self._has_function_value |= snapshot.outline["has_nested_function"]
        uses, bindings = snapshot.outline["uses"], {}
        for name in sorted(uses.keys() & snapshot.bindings.keys()):
            try:
                bindings[name] = self.value(snapshot.bindings[name], uses[name])
            except CannotCache as obstacle:
                raise _at(obstacle, f"`{name}`", snapshot, uses[name]["line"]) from obstacle
            self._check_static_calls(snapshot.bindings[name], uses[name], (name,), snapshot)
        try:
            signature = inspect.signature(unwrap(function))
            parameters = [self._parameter(each) for each in signature.parameters.values()]
        except CannotCache as obstacle:
            raise _at(obstacle, "a default", snapshot) from obstacle
        described = {
            "name": function.__name__,
            "text": snapshot.text,
            "parameters": parameters,
            "bindings": bindings,
        }
        return described, snapshot

    def _parameter(self, parameter: inspect.Parameter) -> Json:
        default = [] if parameter.default is parameter.empty else [self.value(parameter.default)]
        return {"name": parameter.name, "kind": parameter.kind.name, "default": default}

    def _check_static_calls(
        self, value: Any, use: "Use", chain: tuple[str, ...], snapshot: Snapshot
    ) -> None:
        """Raises CannotCache if `value` is `static_eval` or its like, with an impure argument.

        `chain` is the dotted name by which the text reaches `value`.
        """
        if isinstance(value, ModuleType):
            for name, inner in use["attributes"].items():
                self._check_static_calls(getattr(value, name), inner, (*chain, name), snapshot)
        # An exception, or an assertion's message, is evaluated only on the way to a failure.
        elif (form := library.static_form(value)) and form != "static_exception":
            from cukiln_compilers.cutile.adapter.definitions import line_of, uses_in
            from cukiln_compilers.cutile.adapter.purity import is_pure, may_format

            uses = uses_in(snapshot.text)
            for expression in (each for call in uses.calls[chain] for each in call.args[:1]):
                if not is_pure(expression, uses, snapshot.bindings):
                    obstacle = CannotCache(CutileReason.IMPURE_STATIC, ast.unparse(expression))
                    raise _at(obstacle, form, snapshot, line_of(expression))
                self._makes_text |= may_format(expression)

    def _enum_index(self, kind: Any) -> int:
        if kind not in self._enum_indices:
            if not _is_plain_enum(kind):
                raise CannotCache(CutileReason.UNSENDABLE_VALUE, f"the enum {kind.__qualname__}")
            members = [[name, self.value(m._value_)] for name, m in kind.__members__.items()]
            self._enum_indices[kind] = len(self.enums)
            self.enums.append(
                {
                    "name": kind.__name__,
                    "module": kind.__module__,
                    "qualname": kind.__qualname__,
                    "integers": issubclass(kind, int),
                    "members": members,
                }
            )
        return self._enum_indices[kind]


def _raised_by(what: str, error: Exception) -> CannotCache:
    """Gives the obstacle for an error that one of the program's objects has raised.

    The program's objects may raise, and the frontend may never reach them.
    """
    pass_on_interrupt(error)
    return CannotCache(CutileReason.UNSENDABLE_VALUE, f"{what} raises {error!r}")


def _place_of(function: FunctionType) -> str:
    code = function.__code__
    return f"`{function.__name__}` at {code.co_filename}:{code.co_firstlineno}"


def _is_plain_enum(kind: Any) -> bool:
    """Says whether an enum has only members, and no mixin, method or property to run."""
    if kind.__bases__ not in ((enum.Enum,), (enum.IntEnum,)) or type(kind) is not enum.EnumType:
        return False
    members: Any = kind.__members__.values()
    if not all(library.is_data(member._value_) for member in members):
        return False  # two dtypes that are sent alike would become one member
    if any(_holds_a_member(member._value_) for member in members):
        return False
    blank = vars(kind.__bases__[0]("Blank", ["MEMBER"]))
    return all(
        not hasattr(content, "__get__") or _same_function(content, blank.get(name))
        for name, content in vars(kind).items()
        if name not in kind.__members__ and name not in ("__dict__", "__weakref__")
    )


def _holds_a_member(value: Any) -> bool:
    """Says whether a value holds a member of an enum that a worker would have to rebuild first."""
    if type(value) in (tuple, list):
        return any(map(_holds_a_member, value))
    return isinstance(value, enum.Enum) and not library.name_of(value)


def _same_function(first: object, second: object) -> bool:
    return getattr(first, "__func__", first) is getattr(second, "__func__", second)

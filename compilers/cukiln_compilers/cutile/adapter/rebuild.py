"""Turns a source request back into a call. No decorator, annotation or module code runs."""

import enum
import inspect
import warnings
from types import FunctionType, ModuleType
from typing import Any

from cuda.tile._annotated_function import AnnotatedFunction
from cuda.tile.compilation import CallingConvention, KernelSignature

from cukiln_compilers.checks.ir.findings import BOUNDED_FILE
from cukiln_compilers.checks.policy import Policy
from cukiln_compilers.cutile.adapter import library
from cukiln_compilers.cutile.adapter.calls import KernelCall
from cukiln_compilers.cutile.adapter.folding import noting_library_calls
from cukiln_compilers.cutile.adapter.frontend import FrontendOutput, run_frontend, with_switches
from cukiln_compilers.cutile.adapter.snapshot import Reach, Snapshot, Snapshots
from cukiln_compilers.cutile.request import SourceRequest
from cukiln_core.replies import Failure
from cukiln_core.values import Json, float_from_bits


def compile_source(request: SourceRequest) -> tuple[FrontendOutput, list[int]]:
    """Runs the frontend.

    Gives its output, and the indices of the functions that it reached, the latest last.
    """
    rebuilt = _Rebuilt(request)
    call = rebuilt.call()
    if request.checks:
        call = call.checked(**Policy.from_json(request.checks)._asdict())
    with with_switches(request.switches):
        mode, version = request.assembly.mode, request.bytecode_version
        return run_frontend(call, mode, version, snapshots=rebuilt), [*rebuilt.reached]


class _Rebuilt(Snapshots):
    def __init__(self, request: SourceRequest) -> None:
        super().__init__()
        self.reached: dict[int, None] = {}
        self._request = request
        self._enums = [self._enum(sent) for sent in request.enums]
        # Made first and filled in after, since functions may refer to each other.
        self._functions = [_stand_in(sent["name"]) for sent in request.functions]
        self._snapshots: dict[FunctionType, Snapshot] = {}
        locations = request.locations or [("kernel.py", 1)] * len(request.functions)
        for function, sent, at in zip(self._functions, request.functions, locations, strict=True):
            parameters = [self._parameter(parameter) for parameter in sent["parameters"]]
            vars(function)["__signature__"] = inspect.Signature(parameters)
            bindings = self._fields(sent["bindings"])
            self._snapshots[function] = Snapshot(sent["text"], at[0], at[1], bindings)

    def of(self, reach: Reach) -> Snapshot:
        if reach.function.__code__.co_filename == BOUNDED_FILE:
            return super().of(reach)
        # A KeyError here is right: a function that was not sent would bring this machine's path.
        return self._snapshots[reach.function]

    def freeze(self, reach: Reach) -> None:
        if reach.function in self._snapshots:
            index = self._functions.index(reach.function)
            self.reached[index] = self.reached.pop(index, None)

    def call(self) -> KernelCall:
        request = self._request
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        names = inspect.Signature(
            [inspect.Parameter(name, kind) for name, _ in request.annotations]
        )
        annotations = tuple(self._value(sent) for _, sent in request.annotations)
        signatures = [
            KernelSignature(
                [self._value(parameter) for parameter in sent["parameters"]],
                CallingConvention.from_code(sent["calling_convention"]),
                sent["symbol"],
            )
            for sent in request.signatures
        ]
        annotated = AnnotatedFunction(self._functions[0], names, annotations)
        return KernelCall(
            annotated, signatures, self._value(request.hints), request.assembly.target
        )

    def _parameter(self, sent: Json) -> inspect.Parameter:
        default = self._value(sent["default"][0]) if sent["default"] else inspect.Parameter.empty
        kind = getattr(inspect.Parameter, sent["kind"])
        return inspect.Parameter(sent["name"], kind, default=default)

    def _enum(self, sent: Json) -> Any:
        members = [(name, self._value(value)) for name, value in sent["members"]]
        base: Any = enum.IntEnum if sent["integers"] else enum.Enum
        return base(sent["name"], members, module=sent["module"], qualname=sent["qualname"])

    def _fields(self, sent: Json) -> dict[str, Any]:
        return {name: self._value(value) for name, value in sent.items()}

    def _value(self, sent: Json) -> Any:
        match sent:
            case {"float": bits}:
                return float_from_bits(bits)
            case {"tuple": items}:
                return tuple(map(self._value, items))
            case {"list": items}:
                return list(map(self._value, items))
            case {"library": name}:
                return library.object_named(name)
            case {"function": index}:
                return self._functions[index]
            case {"member": [index, name]}:
                return self._enums[index][name]
            case {"record": [name, fields]}:
                return library.make_record(name, self._fields(fields))
            case {"namespace": attributes}:
                namespace = ModuleType("namespace")
                vars(namespace).update(self._fields(attributes))
                return namespace
        return sent


def _stand_in(name: str) -> Any:
    """Makes a function that stands for one that was sent.

    The frontend takes only a name and a signature from this; the text is the snapshot's.
    """

    def function(*_: object, **__: object) -> None:
        raise RuntimeError(f"{name}() was sent to be compiled, not to be called")

    function.__name__ = function.__qualname__ = name
    return function


def run_request(request: SourceRequest) -> tuple[Json, bytes]:
    """Gives the details of the frontend's entry, and the bytecode. Raises Failure."""
    with warnings.catch_warnings(record=True) as caught, noting_library_calls() as calls:
        warnings.simplefilter("always")
        try:
            output, reached = compile_source(request)
        except Exception as error:
            raise Failure("frontend", f"{type(error).__name__}: {error}") from error
    if output.link_flags:
        raise Failure("frontend", "a kernel with foreign calls compiles only on its own machine")
    # The client's own parse has already raised any warning about the text's syntax.
    said = [[w.category.__name__, str(w.message)] for w in caught if w.filename != "<unknown>"]
    return {
        "symbols": output.symbols,
        "warnings": said,
        "reached": reached,
        "findings": output.findings,
        "library_calls": [*map(list, calls)],
    }, output.bytecode

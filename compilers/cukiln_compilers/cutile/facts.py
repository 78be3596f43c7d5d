"""Says in plain words which specialization of a kernel a request is."""

from collections.abc import Iterator

from cukiln_compilers.cutile.request import SourceRequest
from cukiln_compilers.differences import shown
from cukiln_core.values import Json


def facts_of(request: SourceRequest) -> dict[str, str]:
    names = [parameter["name"] for parameter in request.functions[0]["parameters"]]
    arguments, constants = [], []
    for name, parameter in zip(names, request.signatures[0]["parameters"], strict=False):
        match parameter:
            case {"record": ["ConstantConstraint", {"value": value}]}:
                constants.append(f"{name}={shown(value)}")
            case {"record": [_, {"dtype": dtype, "ndim": ndim}]}:
                arguments.append(f"{name}: {shown(dtype)}[{ndim}d]")
            case {"record": [_, {"dtype": dtype}]}:
                arguments.append(f"{name}: {shown(dtype)}")
            case {"record": [kind, _]}:
                arguments.append(f"{name}: {kind.removesuffix('Constraint').lower()}")
    for function in request.functions:
        bound = function["bindings"].items()
        constants += (f"{name}={shown(value)}" for name, value in bound if _is_plain(value))
    parts = {"Constants": constants, "Signature": arguments, "Hints": [*_hints(request.hints)]}
    return {heading: ", ".join(dict.fromkeys(each)) for heading, each in parts.items() if each}


def _is_plain(value: Json) -> bool:
    return not isinstance(value, dict) or bool(value.keys() & {"float", "tuple", "member"})


def _hints(hints: Json) -> Iterator[str]:
    for name, value in hints["record"][1].items():
        match value:
            case _ if value is None or name == "opt_level":  # the mode has the last word on that
                continue
            case {"record": ["ByTarget", {"items": {"list": items}}]}:
                pairs = (item["tuple"] for item in items)
                yield from (f"{name}={shown(each)} on {target}" for target, each in pairs)
            case _:
                yield f"{name}={shown(value)}"

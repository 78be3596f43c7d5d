"""Guesses how an edit that one source request shows will have changed another.

Requests refer to functions and enums by index, so the merge is done on names instead.
"""

from collections.abc import Callable
from typing import NamedTuple

from cukiln_compilers.cutile.request import SourceRequest
from cukiln_compilers.merging import merge
from cukiln_core.values import Json

_SETTINGS = ("frontend", "python", "bytecode_version", "switches", "checks")
_CALL = ("hints", "annotations", "signatures")


class _Named(NamedTuple):
    call: Json
    functions: dict[str, Json]  # the kernel first
    enums: dict[str, Json]
    locations: dict[str, Json]


def with_edits(
    request: SourceRequest, old: SourceRequest, new: SourceRequest, includes_arguments: bool
) -> SourceRequest:
    settings = {name: merge(*(getattr(r, name) for r in (old, new, request))) for name in _SETTINGS}
    request = request._replace(**settings)
    before, after, own = map(_by_name, (old, new, request))
    if not (before and after and own):
        return request
    functions = after.functions | {
        name: _edited(function, before, after) for name, function in own.functions.items()
    }
    locations = after.locations | {
        name: _moved(place, before, after) for name, place in own.locations.items()
    }
    call = own.call
    if includes_arguments:
        call = call | {"signatures": _with_arguments(own, before, after)}
    enums = after.enums | merge(before.enums, after.enums, own.enums, only_shared=True)
    return _by_index(request, _Named(call, functions, enums, locations))


def _edited(function: Json, before: _Named, after: _Named) -> Json:
    was, now = (each.functions.get(function["name"]) for each in (before, after))
    if was and now and was["text"] == function["text"]:
        function = merge(was, now, function)
    bindings = function["bindings"]
    for name in before.functions.keys() & after.functions.keys():
        was, now = (each.functions[name]["bindings"] for each in (before, after))
        for bound in was.keys() & now.keys() & bindings.keys():
            value = merge(was[bound], now[bound], bindings[bound], only_shared=True)
            bindings = bindings | {bound: value}
    return function | {"bindings": bindings}


def _moved(place: Json, before: _Named, after: _Named) -> Json:
    """Moves a place as far as the nearest function above it has moved, or else the next below."""
    file, line = place
    known = sorted(
        (start, name)
        for name, (its_file, start) in before.locations.items()
        if its_file == file and name in after.locations
    )
    if not known:
        return place
    start, name = max((each for each in known if each[0] <= line), default=known[0])
    new_file, new_start = after.locations[name]
    lengths = [each.functions[name]["text"].count("\n") for each in (before, after)]
    growth = lengths[1] - lengths[0] if line >= start + lengths[0] else 0
    return [new_file, max(1, line + new_start - start + growth)]


def _with_arguments(own: _Named, before: _Named, after: _Named) -> Json:
    """Gives the signatures with each changed argument, which is matched by its parameter's name."""

    def arguments(named: _Named, signature: Json) -> Json:
        names = (name for name, _ in named.call["annotations"])
        return dict(zip(names, signature["parameters"], strict=True))

    was, now = (arguments(each, each.call["signatures"][0]) for each in (before, after))
    signatures = []
    for signature in own.call["signatures"]:
        merged = merge(was, now, given := arguments(own, signature))
        signatures.append(signature | {"parameters": [merged.get(n, given[n]) for n in given]})
    return signatures


def _by_name(request: SourceRequest) -> _Named | None:
    """Puts names in place of indices. Gives None if two functions or enums share a name."""
    functions = [function["name"] for function in request.functions]
    enums = [f"{enum['module']}:{enum['qualname']}" for enum in request.enums]
    if len({*functions, *enums}) < len(functions) + len(enums):
        return None
    call, described = _renamed(
        [{name: getattr(request, name) for name in _CALL}, request.functions],
        functions.__getitem__,
        enums.__getitem__,
    )
    return _Named(
        call,
        dict(zip(functions, described, strict=True)),
        dict(zip(enums, request.enums, strict=True)),
        dict(zip(functions, request.locations or (), strict=False)),
    )


def _by_index(request: SourceRequest, named: _Named) -> SourceRequest:
    """Numbers them in the order in which a capture meets them, and drops what it would not."""
    functions, enums = [request.kernel], list[str]()

    def numbering(met: list[str]) -> Callable[[str], int]:
        def index(name: str) -> int:
            if name not in met:
                met.append(name)
            return met.index(name)

        return index

    numberings = numbering(functions), numbering(enums)
    call = {name: _renamed(named.call[name], *numberings) for name in _CALL}
    described = [_renamed(named.functions[name], *numberings) for name in functions]  # it grows
    return request._replace(
        functions=described,
        enums=[named.enums[name] for name in enums],
        locations=request.locations and [named.locations[name] for name in functions],
        **call,
    )


def _renamed(value: Json, function: Callable[[Json], Json], enum: Callable[[Json], Json]) -> Json:
    match value:
        case {"bindings": dict(bindings), "text": str()}:  # a name may look like a tag
            bindings = {name: _renamed(bindings[name], function, enum) for name in sorted(bindings)}
            parameters = _renamed(value["parameters"], function, enum)
            return value | {"bindings": bindings, "parameters": parameters}
        case {"function": reference} if len(value) == 1:
            return {"function": function(reference)}
        case {"member": [reference, name]} if len(value) == 1:
            return {"member": [enum(reference), name]}
        case dict():
            return {name: _renamed(value[name], function, enum) for name in sorted(value)}
        case list() | tuple():
            return [_renamed(item, function, enum) for item in value]
    return value

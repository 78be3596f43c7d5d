"""Says in plain words how two requests for one cuTile kernel differ."""

from collections.abc import Iterator

from cukiln_compilers.cutile.request import SourceRequest
from cukiln_compilers.differences import Difference, LongFields, of_fields, same, shown
from cukiln_core.values import Json

_LONG_FIELDS: LongFields = (
    ("annotations", "signature", "the annotations"),
    ("checks", "checks", "the policy of checks"),
    ("enums", "source", "an enum"),
    ("hints", "hints", "the hints"),
)
_TOOLCHAIN = {"bytecode_version": "bytecode version", "frontend": "cuda-tile", "python": "Python"}


def of_source_requests(old: SourceRequest, new: SourceRequest) -> list[Difference]:
    skipped = ("functions", "locations", "signatures", *_TOOLCHAIN)
    found = [*_of_toolchain(old, new), *of_fields(old, new, _LONG_FIELDS, skipped)]
    found += [*_of_functions(old, new), *_of_signatures(old, new)]
    if not found and old.assembly == new.assembly:  # any edit moves lines too
        found.append(_of_locations(old, new))
    return found


def _of_toolchain(old: SourceRequest, new: SourceRequest) -> Iterator[Difference]:
    for name, in_words in _TOOLCHAIN.items():
        before, after = getattr(old, name), getattr(new, name)
        follows = name == "bytecode_version" and old.assembly.compiler != new.assembly.compiler
        if before != after and not follows:
            yield Difference("toolchain", f"{in_words} {before} → {after}")


def _of_functions(old: SourceRequest, new: SourceRequest) -> Iterator[Difference]:
    earlier = {function["name"]: function for function in reversed(old.functions)}
    for index, function in enumerate(new.functions):
        name = function["name"]
        in_place = index < len(old.functions) and old.functions[index]["name"] == name
        before = old.functions[index] if in_place else earlier.get(name)
        who = f"helper `{name}`" if index else "the kernel"
        if before is None:
            yield Difference("source", f"{who} is new")
        elif not all(same(before[part], function[part]) for part in ("text", "parameters")):
            yield Difference("source", f"{who} changed")
        for bound, value in function["bindings"].items():
            if before and bound in before["bindings"]:
                yield from _of_constant(bound, before["bindings"][bound], value)


def _of_constant(name: str, old: Json, new: Json) -> Iterator[Difference]:
    match old, new:
        case {"function": _}, {"function": _}:
            return  # compared as helpers
        case {"namespace": before}, {"namespace": after}:
            for attribute in sorted(before.keys() & after.keys()):
                yield from _of_constant(f"{name}.{attribute}", before[attribute], after[attribute])
        case _ if not same(old, new):
            yield Difference("constant", f"constant `{name}` {shown(old)} → {shown(new)}")


def _of_signatures(old: SourceRequest, new: SourceRequest) -> Iterator[Difference]:
    names = [parameter["name"] for parameter in new.functions[0]["parameters"]]
    shapes = [[len(each["parameters"]) for each in request.signatures] for request in (old, new)]
    if shapes[0] != shapes[1]:
        yield Difference("signature", "the signatures changed")
        return
    for before, after in zip(old.signatures, new.signatures, strict=True):
        pairs = zip(names, before["parameters"], after["parameters"], strict=False)
        for name, was, now in pairs:
            yield from _of_argument(name, was, now)
        # A symbol is usually made from the parameters.
        if same(before["parameters"], after["parameters"]) and before != after:
            yield Difference("signature", "the symbol or calling convention changed")


def _of_argument(name: str, old: Json, new: Json) -> Iterator[Difference]:
    match old, new:
        case (
            {"record": ["ConstantConstraint", {"value": before}]},
            {"record": ["ConstantConstraint", {"value": after}]},
        ):
            yield from _of_constant(name, before, after)
        case {"record": [_, before]}, {"record": [_, after]} if before.keys() == after.keys():
            for part in (part for part in after if not same(before[part], after[part])):
                change = f"{part} {shown(before[part])} → {shown(after[part])}"
                yield Difference("signature", f"argument `{name}`: {change}")
        case _ if not same(old, new):
            yield Difference("signature", f"argument `{name}` changed its type")


def _of_locations(old: SourceRequest, new: SourceRequest) -> Difference:
    if not same(old.functions, new.functions):
        return Difference("source", "a name is bound to another helper")
    files = [[file for file, _ in request.locations or ()] for request in (old, new)]
    moved = "only line numbers moved" if files[0] == files[1] else "only file names changed"
    remedy = "" if new.checks else "; `CUTILE_JIT_DEBUG=none` would have hit"
    return Difference("lines", moved + remedy)

"""Says in plain words how two requests for one kernel differ."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from cukiln_core.keys import HARMLESS_FIELDS
from cukiln_core.mode import CodegenMode, Debug
from cukiln_core.requests import Assembly, Request, SourceRequest
from cukiln_core.values import Json, canonical_json, float_from_bits

_LONGEST_VALUE = 60
# Fields that are too long to show, each with its kind of difference and its name in a sentence.
_OPAQUE = {
    "annotations": ("signature", "the annotations"),
    "bytecode": ("source", "the bytecode"),
    "checks": ("checks", "the policy of checks"),
    "enums": ("source", "an enum"),
    "files": ("source", "an included file"),
    "headers": ("source", "a header"),
    "hints": ("hints", "the hints"),
    "include_folders": ("options", "the include folders"),
    "name_expressions": ("options", "the name expressions"),
    "source": ("source", "the source"),
}
_TOOLCHAIN = {"frontend": "cuda-tile", "python": "Python", "bytecode_version": "bytecode version"}
_COMPARED_APART = {"functions", "locations", "signatures", *HARMLESS_FIELDS}


class Difference(NamedTuple):
    kind: str
    text: str


def differences(old: Request, new: Request, releases: Mapping[str, str]) -> list[Difference]:
    """Both took one route. `releases` names assemblers by their identity."""
    found = [*_of_assembly(old.assembly, new.assembly, releases), *_of_fields(old, new)]
    if isinstance(old, SourceRequest) and isinstance(new, SourceRequest):
        found += [*_of_functions(old, new), *_of_signatures(old, new)]
        if not found:  # any edit moves lines too
            found.append(_of_locations(old, new))
    return list(dict.fromkeys(found))


def _of_assembly(old: Assembly, new: Assembly, releases: Mapping[str, str]) -> Iterator[Difference]:
    if old.assembler != new.assembler:
        before, after = releases.get(old.assembler), releases.get(new.assembler)
        if before == after or not (before and after):
            before, after = (f"build {each.assembler[:8]}" for each in (old, new))
        yield Difference("toolchain", f"assembler {before} → {after}")
    if old.target != new.target:
        yield Difference("target", f"target {old.target} → {new.target}")
    if old.host != new.host:
        before, after = (each.host or "the assembler's" for each in (old, new))
        yield Difference("target", f"host CPU {before} → {after}")
    if old.mode != new.mode:
        yield Difference("mode", f"mode {_mode(old.mode)} → {_mode(new.mode)}")
    if old.memcheck != new.memcheck:
        yield Difference("mode", f"memcheck turned {'on' if new.memcheck else 'off'}")


def _of_fields(old: Request, new: Request) -> Iterator[Difference]:
    for name in sorted(set(new._fields) - {"assembly", *_COMPARED_APART}):
        before, after = getattr(old, name), getattr(new, name)
        follows = name == "bytecode_version" and old.assembly.assembler != new.assembly.assembler
        if follows or (before == after and (name == "bytecode" or _same(before, after))):
            continue
        if name in _OPAQUE:
            yield Difference(_OPAQUE[name][0], f"{_OPAQUE[name][1]} changed")
        elif name in _TOOLCHAIN:
            yield Difference("toolchain", f"{_TOOLCHAIN[name]} {before} → {after}")
        else:
            yield Difference("options", f"{name} {_shown(before)} → {_shown(after)}")


def _of_functions(old: SourceRequest, new: SourceRequest) -> Iterator[Difference]:
    earlier = {function["name"]: function for function in reversed(old.functions)}
    for index, function in enumerate(new.functions):
        name = function["name"]
        in_place = index < len(old.functions) and old.functions[index]["name"] == name
        before = old.functions[index] if in_place else earlier.get(name)
        who = f"helper `{name}`" if index else "the kernel"
        if before is None:
            yield Difference("source", f"{who} is new")
        elif not all(_same(before[part], function[part]) for part in ("text", "parameters")):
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
        case _ if not _same(old, new):
            yield Difference("constant", f"constant `{name}` {_shown(old)} → {_shown(new)}")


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
        if _same(before["parameters"], after["parameters"]) and before != after:
            yield Difference("signature", "the symbol or calling convention changed")


def _of_argument(name: str, old: Json, new: Json) -> Iterator[Difference]:
    match old, new:
        case (
            {"record": ["ConstantConstraint", {"value": before}]},
            {"record": ["ConstantConstraint", {"value": after}]},
        ):
            yield from _of_constant(name, before, after)
        case {"record": [_, before]}, {"record": [_, after]} if before.keys() == after.keys():
            for part in (part for part in after if not _same(before[part], after[part])):
                change = f"{part} {_shown(before[part])} → {_shown(after[part])}"
                yield Difference("signature", f"argument `{name}`: {change}")
        case _ if not _same(old, new):
            yield Difference("signature", f"argument `{name}` changed its type")


def _of_locations(old: SourceRequest, new: SourceRequest) -> Difference:
    if not _same(old.functions, new.functions):
        return Difference("source", "a name is bound to another helper")
    files = [[file for file, _ in request.locations or ()] for request in (old, new)]
    moved = "only line numbers moved" if files[0] == files[1] else "only file names changed"
    remedy = "" if new.checks else "; `CUTILE_JIT_DEBUG=none` would have hit"
    return Difference("lines", moved + remedy)


def _mode(mode: CodegenMode) -> str:
    if isinstance(mode, Debug):
        return "Debug"
    return f"Optimized({mode.level}{'' if mode.lineinfo else ', lineinfo=False'})"


def _same(first: Json, second: Json) -> bool:
    return canonical_json(first) == canonical_json(second)  # to Python, True equals 1


def _shown(value: Json) -> str:
    match value:
        case {"float": bits}:
            text = repr(float_from_bits(bits))
        case {"library": name} | {"member": [_, name]}:
            text = name.rpartition(":")[2]
        case {"tuple": items} | {"list": items}:
            text = ("({})" if "tuple" in value else "[{}]").format(", ".join(map(_shown, items)))
        case _:
            text = repr(value)
    return text if len(text) <= _LONGEST_VALUE else f"{text[:_LONGEST_VALUE]}…"

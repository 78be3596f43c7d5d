"""Says in plain words how two requests for one kernel differ."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from cukiln_core.keys import HARMLESS_FIELDS
from cukiln_core.mode import CodegenMode, Debug
from cukiln_core.requests import Assembly
from cukiln_core.values import Json, canonical_json, float_from_bits

_MAX_SHOWN = 60


class Difference(NamedTuple):
    kind: str
    text: str


def of_assembly(old: Assembly, new: Assembly, releases: Mapping[str, str]) -> Iterator[Difference]:
    """`releases` names assemblers by their identity."""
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


def of_fields(
    old: Any, new: Any, long_fields: Iterable[tuple[str, str, str]], skipped: Iterable[str] = ()
) -> Iterator[Difference]:
    not_shown = {name: Difference(kind, f"{words} changed") for name, kind, words in long_fields}
    for name in sorted(set(new._fields) - {"assembly", *HARMLESS_FIELDS, *skipped}):
        before, after = getattr(old, name), getattr(new, name)
        if before == after and (isinstance(after, bytes) or same(before, after)):
            continue
        yield not_shown.get(name) or Difference(
            "options", f"{name} {shown(before)} → {shown(after)}"
        )


def _mode(mode: CodegenMode) -> str:
    if isinstance(mode, Debug):
        return "Debug"
    return f"Optimized({mode.level}{'' if mode.lineinfo else ', lineinfo=False'})"


def same(first: Json, second: Json) -> bool:
    return canonical_json(first) == canonical_json(second)  # to Python, True equals 1


def shown(value: Json) -> str:
    match value:
        case {"float": bits}:
            text = repr(float_from_bits(bits))
        case {"library": name} | {"member": [_, name]}:
            text = name.rpartition(":")[2]
        case {"tuple": items} | {"list": items}:
            text = ("({})" if "tuple" in value else "[{}]").format(", ".join(map(shown, items)))
        case _:
            text = repr(value)
    return text if len(text) <= _MAX_SHOWN else f"{text[:_MAX_SHOWN]}…"

"""Says in plain words how two requests for one kernel differ."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from cukiln_core.mode import mode_name
from cukiln_core.requests import HARMLESS_FIELDS, Assembly
from cukiln_core.values import Json, canonical_json, float_from_bits

_MAX_SHOWN = 60
_MAX_DIFF_LINES, _MAX_LINE, _MAX_PAIRS_OF_LINES = 40, 200, 1_000_000


Kind = Literal[
    "checks",
    "constant",
    "evicted",
    "failed",
    "fallback",
    "first seen",
    "hints",
    "joined",
    "lines",
    "mode",
    "options",
    "several",
    "signature",
    "source",
    "target",
    "toolchain",
]


# Each is a field whose values are not shown, its kind of difference, and its name in a reason.
LongFields = Sequence[tuple[str, Kind, str]]


class Difference(NamedTuple):
    kind: Kind
    text: str


def of_assembly(
    old: Assembly, new: Assembly, noun: str, releases: Mapping[str, str]
) -> Iterator[Difference]:
    """Yields the differences of two assemblies.

    `noun` is the word for their compiler, and `releases` names each by its identity.
    """
    if old.compiler != new.compiler:
        before, after = releases.get(old.compiler), releases.get(new.compiler)
        if before == after or not (before and after):
            before, after = (f"build {each.compiler[:8]}" for each in (old, new))
        yield Difference("toolchain", f"{noun} {before} → {after}")
    if old.target != new.target:
        yield Difference("target", f"target {old.target} → {new.target}")
    if old.host != new.host:
        before, after = (each.host or "the assembler's" for each in (old, new))
        yield Difference("target", f"host CPU {before} → {after}")
    if old.mode != new.mode:
        yield Difference("mode", f"mode {mode_name(old.mode)} → {mode_name(new.mode)}")
    if old.memcheck != new.memcheck:
        yield Difference("mode", f"memcheck turned {'on' if new.memcheck else 'off'}")


def of_fields(
    old: Any, new: Any, long_fields: LongFields, skipped: Iterable[str] = ()
) -> Iterator[Difference]:
    """Yields a difference for each field of two requests that is in the key, and has changed."""
    not_shown = {name: Difference(kind, f"{words} changed") for name, kind, words in long_fields}
    for name in sorted(set(new._fields) - {"assembly", *HARMLESS_FIELDS, *skipped}):
        before, after = getattr(old, name), getattr(new, name)
        if before == after and (isinstance(after, bytes) or same(before, after)):
            continue
        yield not_shown.get(name) or Difference(
            "options", f"{name} {shown(before)} → {shown(after)}"
        )


def same(first: Json, second: Json) -> bool:
    return canonical_json(first) == canonical_json(second)  # to Python, True equals 1


def shown(value: Json) -> str:
    """Spells a value for a miss's reason, cut to a short length."""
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


def changed_lines(old: Mapping[str, str], new: Mapping[str, str]) -> list[str]:
    """Gives a short unified diff of the texts that differ, each under its name."""
    import difflib

    lines = []
    for name in (name for name in {**new, **old} if old.get(name) != new.get(name)):
        before, after = (texts.get(name, "").splitlines() for texts in (old, new))
        lines.append(f"@@ {name}")
        if len(before) * len(after) > _MAX_PAIRS_OF_LINES:
            lines.append("  (too long to compare)")
            continue
        diff = [*difflib.unified_diff(before, after, n=1, lineterm="")][3:]
        lines += ("  …" if line.startswith("@@") else line[:_MAX_LINE] for line in diff)
    more = len(lines) - _MAX_DIFF_LINES
    return lines[:_MAX_DIFF_LINES] + [f"  … and {more} more lines"] * (more > 0)

"""The words and layout that the commands share."""

from collections.abc import Iterable

from cukiln_core.replies import Outcome

OUTCOME_LABELS: dict[Outcome, str] = {
    "local_hit": "local hit",
    "hit": "hit",
    "joined": "joined",
    "compiled": "compiled",
    "fallback": "fallback",
}


def section(title: str, rows: Iterable[tuple[str, object]]) -> str:
    rows = list(rows)
    width = max((len(label) for label, _ in rows), default=0)
    return "\n".join([title, *(f"  {label:<{width}}  {value}" for label, value in rows)])

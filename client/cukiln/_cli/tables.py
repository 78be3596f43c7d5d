"""The words and layout that the commands share."""

from collections.abc import Iterable

from cukiln_core.replies import Outcome
from cukiln_core.values import Json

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


def kernel_name(request: Json) -> str:
    """Gives a request's kernel name, or the start of its key for bytecode that has no name."""
    return str(request["kernel"] or request["key"][:12])


def churn_lines(churn: Json) -> list[str]:
    said = "{kernel} was compiled {compiles} more times for the changing constant `{constant}`"
    return [said.format(**each) for each in churn]


def printable(text: str) -> str:
    """Replaces control characters, so that another client's text cannot steer the terminal."""
    return "".join(character if character.isprintable() else "?" for character in text)

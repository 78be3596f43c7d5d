"""A run's summary as text, JSON and Markdown."""

import json
from collections import Counter
from collections.abc import Mapping

from cukiln._cli.summary import misses
from cukiln._cli.summary.advice import Finding, counted, slowest_first, unsaved_seconds
from cukiln._cli.summary.seconds import Totals
from cukiln._cli.summary.summary import Summary
from cukiln._cli.tables import OUTCOME_LABELS, printable
from cukiln_core.values import Json

_LINES, _LEAST_FINDINGS, _FINDINGS_IN_MARKDOWN = 10, 4, 30
_LEAST_SECONDS = 0.05  # any less is shown as zero
_LABELS = [*OUTCOME_LABELS.items(), ("failed", "failed")]
_NOTHING = "no kernel was served"


def as_text(summary: Summary) -> str:
    rows = _rows(summary)
    width = max((len(row.name) for row in rows), default=0)
    times = [f"{r.name:<{width}}  waited {r.waited:.1f} s, saved {r.saved:.1f} s" for r in rows]
    link = [summary.link] if summary.link else []
    room = max(_LEAST_FINDINGS, _LINES - 1 - len(times) - len(link))
    return "\n  ".join([f"cuKiln: {_headline(summary)}", *times, *_findings(summary, room), *link])


def as_json(summary: Summary) -> str:
    figures = ("outcomes", "failed", "hit_rate", "reasons", "seconds", "waited", "saved")
    members: Json = {name: getattr(summary, name) for name in figures}
    members["compilers"] = [each._asdict() for each in summary.compilers]
    members["advice"] = [each._asdict() for each in summary.advice]
    members["misses"] = summary.every_miss
    members["failures"] = [each.text for each in misses.failures(summary.events)]
    sweeps = summary.events.sweeps.values()
    optional = {"tuning": summary.tuning, "url": summary.link}
    optional["tuning_reasons"] = Counter(each.reason for each in sweeps if each.reason)
    optional["unshared_seconds"] = unsaved_seconds(summary.events, "graphs")
    members |= {name: value for name, value in optional.items() if value}
    return json.dumps(members, indent=2) + "\n"


def as_markdown(summary: Summary) -> str:
    rate = _headline(summary) if summary.hit_rate is None else f"hit rate {summary.hit_rate:.1%}"
    parts = [f"### cuKiln: {rate}"]
    if rows := _rows(summary):
        head = "| Compiler | Waited | Saved | Outcomes |\n|---|--:|--:|---|"
        parts.append("\n".join([head, *map(_row_in_markdown, rows)]))
    # Indented, so that a kernel's name stays text.
    parts.append("\n".join(f"    {line}" for line in _findings(summary, _FINDINGS_IN_MARKDOWN)))
    parts.append(summary.link and f"<{summary.link}>")
    return "".join(f"\n{part}\n" for part in parts if part)


def outcomes_in_words(outcomes: Mapping[str, int]) -> str:
    return ", ".join(f"{outcomes[name]} {label}" for name, label in _LABELS if outcomes.get(name))


def _headline(summary: Summary) -> str:
    if not (compiles := summary.events.compiles):
        return _NOTHING
    nouns = sorted(Counter(each.noun for each in compiles).items())
    outcomes = outcomes_in_words(Counter(each.outcome for each in compiles))
    return f"{', '.join(counted(count, noun) for noun, count in nouns)}: {outcomes}"


def _rows(summary: Summary) -> list[Totals]:
    rows = [row for row in summary.compilers if max(row.waited, row.saved) >= _LEAST_SECONDS]
    if len(rows) < 2:
        return rows or summary.compilers[:1]
    outcomes = Counter(each.outcome for each in summary.events.compiles)
    return [*rows, Totals("in all", outcomes, summary.waited, summary.saved)]


def _row_in_markdown(row: Totals) -> str:
    cells = row.name, f"{row.waited:.1f} s", f"{row.saved:.1f} s", outcomes_in_words(row.outcomes)
    return f"| {' | '.join(cells)} |"


def _findings(summary: Summary, room: int) -> list[str]:
    """Gives the slowest first, after the failure that may have ended the program."""
    failures = [*misses.failures(summary.events)]
    fatal = [failures.pop()] if failures and summary.status else []
    found = [*fatal, *slowest_first([*summary.advice, *summary.main_misses, *failures])]
    if len(found) <= room:
        return [*map(_line, found)]
    # Advice of unknown seconds would otherwise always be the first to go.
    untimed = [each for each in summary.advice if each.seconds is None][: room // 2]
    kept = [each for each in found if each not in untimed][: room - 1 - len(untimed)] + untimed
    more = Finding(None, f"and {len(found) - len(kept)} more, which --json lists")
    return [*map(_line, [*kept, more])]


def _line(finding: Finding) -> str:
    seconds = "" if finding.seconds is None else f"{finding.seconds:.1f} s"
    return f"{seconds:>7}  {printable(finding.text)}"

"""What became of the compiles of one `cukiln run`, as text, JSON and Markdown."""

import contextlib
import json
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from urllib.parse import urlencode

from cukiln._cli.arguments import api_at
from cukiln._cli.tables import OUTCOME_LABELS, churn_lines, kernel_name, printable
from cukiln._settings import read_settings
from cukiln_compilers.all_compilers import BY_FOLDER
from cukiln_core.errors import Error, Reason
from cukiln_core.limits import MAX_RUN_COMPILES
from cukiln_core.replies import HITS, hit_rate
from cukiln_core.values import Json

_MAX_EXPLAINED = 100
_ASK_SECONDS, _PUBLISH_SECONDS = 2.0, 1.0
_UNANSWERED = {Reason.SERVER_AWAY, Reason.SERVER_SLOW, Reason.BAD_REPLY}
_SWEEP_LINES = {
    "shared": "{} took a shared result, which saved {} of timing",
    "recorded": "{} measured and recorded, in {} of timing",
    "not_recorded": "{} could not be shared, and spent {} on timing",
    "off": "{} spent {} on timing, which --share-tuning would save on later runs",
}
_UNSHARED_LINE = "torch.compile spent {:.2f} s that --share-graphs would save on a new machine"


class Summary:
    def __init__(
        self, compiles: Sequence[Json], sweeps: Sequence[Json] = (), unshared: Sequence[Json] = ()
    ) -> None:
        """Each is a line of its log."""
        self._compiles = compiles
        self._unshared_seconds = _most_of_one_process(unshared)
        sweeps = [*{each["id"]: each for each in sweeps}.values()]
        self._sweep_reasons = Counter(each["reason"] for each in sweeps if each["reason"])
        self._tuning = {
            outcome: {"sweeps": len(seconds), "seconds": round(sum(seconds), 3)}
            for outcome in _SWEEP_LINES
            if (seconds := [each["seconds"] for each in sweeps if each["outcome"] == outcome])
        }
        seen, reasons = (Counter(each[name] for each in compiles) for name in ("outcome", "reason"))
        self._kernels = len(compiles)
        self._outcomes = {outcome: seen[outcome] for outcome in OUTCOME_LABELS}
        self._reasons = {reason: count for reason, count in reasons.most_common() if reason}
        outside = (why for each in BY_FOLDER.values() for why in each.reasons_outside_hit_rate)
        left_out = sum(reasons[reason] for reason in outside)
        self.hit_rate = hit_rate(self._outcomes | {"fallback": seen["fallback"] - left_out})
        self._missed = [each["key"] for each in compiles if each["outcome"] == "compiled"]
        self._why: list[str] = []
        self._link = ""

    def publish(self, program: str, started_at: float, status: int) -> None:
        """Gives the run a page on the server, unless that would cost a second wait."""
        settings = read_settings()
        if not (settings.url and self._kernels) or self._reasons.keys() & _UNANSWERED:
            return
        # The page has room for only so many, and hits are the least worth reading.
        kept = sorted(self._compiles, key=lambda each: each["outcome"] in HITS)[:MAX_RUN_COMPILES]
        run = {"program": printable(program)[:200], "status": status, "tuning": self._tuning}
        run |= {"outcomes": self._outcomes, "seconds": max(0, time.time() - started_at)}
        run |= {"waited": _waiting_time(self._compiles)}
        run |= {"saved": sum(each["saved"] for each in self._compiles)}
        run["compiles"] = kept = [each | {"at": max(0, each["at"] - started_at)} for each in kept]
        for each in kept:
            del each["noun"]
        with contextlib.suppress(Error, LookupError, TypeError):
            run_id = api_at(None, settings.job_label).call("/v1/runs", run, _PUBLISH_SECONDS)["id"]
            self._link = printable(f"{settings.url}/#/runs/{run_id}")

    def ask_why(self) -> None:
        """A server that is away or slow costs the reasons, and little time."""
        if not self._missed:
            return
        query = urlencode({"key": self._missed[:_MAX_EXPLAINED]}, doseq=True)
        with contextlib.suppress(Error, LookupError, TypeError):
            said = api_at(None).call(f"/v1/misses?{query}", None, _ASK_SECONDS)
            latest = {miss["key"]: miss for miss in reversed(said["misses"])}.values()
            lines = Counter(f"{kernel_name(miss)} missed: {miss['reason']}" for miss in latest)
            counted = [f"{line} ({n} times)" if n > 1 else line for line, n in lines.items()]
            self._why = [printable(line) for line in counted + churn_lines(said["churn"])]

    def as_text(self) -> str:
        if not self._kernels:
            return "\n  ".join(["cuKiln: no kernel was served", *self._tuning_lines()])
        counts = [f"{n} {OUTCOME_LABELS[name]}" for name, n in self._outcomes.items() if n]
        nouns = sorted(Counter(each["noun"] for each in self._compiles).items())
        results = [f"{n} {noun}s" if n > 1 else f"1 {noun}" for noun, n in nouns]
        lines = [f"cuKiln: {', '.join(results)}: {', '.join(counts)}"]
        lines += [f"  {count} left the fast path: {why}" for why, count in self._reasons.items()]
        details = [*self._tuning_lines(), *self._why, *filter(None, [self._link])]
        return "\n".join(lines + [f"  {line}" for line in details])

    def as_json(self) -> str:
        figures = {"outcomes": self._outcomes, "hit_rate": self.hit_rate, "reasons": self._reasons}
        tuning: Json = {"tuning": self._tuning} if self._tuning else {}
        tuning |= {"tuning_reasons": self._sweep_reasons} if self._sweep_reasons else {}
        tuning |= {"unshared_seconds": self._unshared_seconds} if self._unshared_seconds else {}
        link = {"url": self._link} if self._link else {}
        return json.dumps(figures | {"misses": self._why} | tuning | link, indent=2) + "\n"

    def as_markdown(self) -> str:
        if self.hit_rate is None:
            return "\n### cuKiln: no kernel was served\n"
        rows = [(OUTCOME_LABELS[name], count) for name, count in self._outcomes.items()]
        rows += [(f"left the fast path: {why}", count) for why, count in self._reasons.items()]
        head = f"\n### cuKiln: hit rate {self.hit_rate:.1%}\n\n| Outcome | Kernels |\n|---|--:|\n"
        table = head + "".join(f"| {label} | {count} |\n" for label, count in rows)
        # Indented, so that a kernel's name stays text.
        why = "".join(f"    {line}\n" for line in self._tuning_lines() + self._why)
        link = f"\n<{self._link}>\n" if self._link else ""
        return (f"{table}\n{why}" if why else table) + link

    def _tuning_lines(self) -> list[str]:
        totals = [
            _SWEEP_LINES[outcome].format(
                f"{total['sweeps']} sweeps" if total["sweeps"] > 1 else "1 sweep",
                f"{total['seconds']:.2f} s",
            )
            for outcome, total in self._tuning.items()
        ]
        if self._unshared_seconds:
            totals.append(_UNSHARED_LINE.format(self._unshared_seconds))
        return totals + [f"{n} not shared: {why}" for why, n in self._sweep_reasons.most_common()]


def _most_of_one_process(lines: Sequence[Json]) -> float:
    """The ranks of a job compile side by side, so their times do not add up."""
    totals: defaultdict[int, float] = defaultdict(float)
    for line in lines:
        totals[line["pid"]] += line["seconds"]
    return round(max(totals.values(), default=0), 3)


def _waiting_time(compiles: Sequence[Json]) -> float:
    """For which at least one compile was under way."""
    total = covered_until = 0.0
    for start, end in sorted((each["at"], each["at"] + each["waited"]) for each in compiles):
        total += max(0, end - max(start, covered_until))
        covered_until = max(covered_until, end)
    return total

"""The figures of one `cukiln run`, and its page on the server."""

import contextlib
import time
from collections import Counter
from typing import get_args

from cukiln._cli.arguments import api_at
from cukiln._cli.summary import misses, seconds
from cukiln._cli.summary.advice import Finding, advice_for
from cukiln._cli.summary.events import Compile, Events
from cukiln._cli.tables import OUTCOME_LABELS, printable
from cukiln._run_log import SweepOutcome
from cukiln._settings import Settings
from cukiln_compilers.all_compilers import BY_FOLDER
from cukiln_core.errors import Error, Reason
from cukiln_core.limits import MAX_ADVICE_CHARACTERS, MAX_RUN_COMPILES
from cukiln_core.replies import HITS
from cukiln_core.values import Json

_ASK_SECONDS, _PUBLISH_SECONDS = 2.0, 1.0
_UNANSWERED = {Reason.SERVER_AWAY, Reason.SERVER_SLOW, Reason.BAD_REPLY}
_ON_THE_PAGE = ("outcome", "reason", "key", "kernel", "route", "target", "mode", "toolchain")


class Summary:
    def __init__(self, events: Events, settings: Settings, started_at: float, status: int) -> None:
        self.events, self._settings, self._started_at = events, settings, started_at
        self.status, self.seconds = status, round(max(0, time.time() - started_at), 3)
        seen = Counter(each.outcome for each in events.compiles)
        self.outcomes = {outcome: seen[outcome] for outcome in OUTCOME_LABELS}
        self.failed = seen["failed"]
        self.reasons = dict(Counter(c.reason for c in events.compiles if c.reason).most_common())
        self.hit_rate = _hit_rate(events.compiles, has_failed=bool(status))
        self.compilers = seconds.by_compiler(events)
        self.waited = round(sum(each.waited for each in self.compilers), 3)
        self.saved = round(sum(each.saved for each in self.compilers), 3)
        self.advice = advice_for(events, settings, bool(status), with_details=True)
        # `publish` sets these three.
        self.link, self.every_miss, self.main_misses = "", list[str](), list[Finding]()

    @property
    def tuning(self) -> Json:
        sweeps = self.events.sweeps.values()
        return {
            outcome: {"sweeps": len(timings), "seconds": round(sum(timings), 3)}
            for outcome in get_args(SweepOutcome)
            if (timings := [each.seconds for each in sweeps if each.outcome == outcome])
        }

    def publish(self, program: str) -> None:
        """Gives the run a page and asks why it missed, unless that would cost a second wait."""
        events, url = self.events, self._settings.url
        is_away = events.has_had_no_reply or _UNANSWERED & {*self.reasons, *events.faults}
        if is_away or not (url and (events.compiles or events.spans)):
            return
        api = api_at(None, self._settings.job_label)
        with contextlib.suppress(Error, LookupError, TypeError):
            run_id = api.call("/v1/runs", self._record(program), _PUBLISH_SECONDS)["id"]
            self.link = printable(f"{url}/#/runs/{run_id}")
            if self.outcomes["compiled"] or self.outcomes["joined"]:
                said = api.call(f"/v1/runs/{printable(str(run_id))}/misses", None, _ASK_SECONDS)
                self.every_miss = [*map(printable, misses.every_miss(said))]
                self.main_misses = [*misses.main_misses(events, said)]

    def _record(self, program: str) -> Json:
        # The page has room for only so many, and quick hits are the least worth reading.
        compiles = sorted(self.events.compiles, key=lambda c: (c.outcome in HITS, -c.waited))
        # Any token may read a run's page.
        advice = advice_for(self.events, self._settings, bool(self.status), with_details=False)
        advice = [each._replace(text=each.text[:MAX_ADVICE_CHARACTERS]) for each in advice]
        lists = {"compilers": self.compilers, "kernels": seconds.by_kernel(self.events)}
        run: Json = {"program": printable(program)[:200], "tuning": self.tuning}
        run |= {
            name: [row._asdict() for row in rows[:MAX_RUN_COMPILES]] for name, rows in lists.items()
        }
        run["advice"] = [each._asdict() for each in advice]
        run["compiles"] = [*map(self._on_the_page, compiles[:MAX_RUN_COMPILES])]
        figures = ("status", "waited", "saved", "outcomes", "failed", "hit_rate")
        # The server takes the run to have ended as this arrives.
        run["seconds"] = max(0, time.time() - self._started_at)
        return run | {name: getattr(self, name) for name in figures}

    def _on_the_page(self, each: Compile) -> Json:
        times = {"at": max(0, each.at - self._started_at), "waited": each.waited}
        times["saved"] = max(0, (each.cost or 0) - each.waited)
        return {name: getattr(each, name) for name in _ON_THE_PAGE} | times


def _hit_rate(compiles: list[Compile], has_failed: bool) -> float | None:
    """Gives a run's hit rate, or None.

    Leaves out what could never be a hit, and the failures that a program has expected.
    """
    compilers = BY_FOLDER.values()
    outside = {why for each in compilers for why in each.reasons_outside_hit_rate}
    outside -= {why for each in compilers for why in each.reasons_without_upload}
    counted = [
        each.outcome in HITS
        for each in compiles
        if not (each.outcome == "fallback" and each.reason in outside)
        if has_failed or each.outcome != "failed"
    ]
    return sum(counted) / len(counted) if counted else None

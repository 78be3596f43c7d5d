"""The files in which every process under one `cukiln run` notes its compiles and sweeps."""

import os
import time
from typing import Literal, NamedTuple

from cukiln import _log
from cukiln._compile.served import Served
from cukiln_core.mode import mode_name
from cukiln_core.replies import HITS
from cukiln_core.values import Json, canonical_json

RUN_LOG_VARIABLE = "_CUKILN_RUN_LOG"
SWEEP_LOG_VARIABLE = "_CUKILN_SWEEP_LOG"
NO_REPLY = "no reply"  # a line of the run log
RECORDING_VARIABLE = "_CUKILN_RECORDING"  # a folder, under `cukiln run --export`

# Whether a sweep took a shared result, made one, could not, or was not asked to.
SweepOutcome = Literal["shared", "recorded", "not_recorded", "off"]


class Work(NamedTuple):
    """A compile that the program is waiting for."""

    kernel: str
    route: str
    began_at: float

    @classmethod
    def begin(cls, kernel: str, route: str) -> "Work":
        return cls(kernel, route, time.time())


def append_to_run_log(served: Served, work: Work) -> None:
    (source, cubin, _), outcome, reason = served
    saved = cubin.seconds + (source.seconds if source else 0) if outcome in HITS else 0
    line: Json = {"outcome": outcome, "reason": reason, "key": served.cached.key or None}
    line |= {"kernel": work.kernel[:200], "route": work.route, "target": cubin.assembly.target}
    line |= {"mode": mode_name(cubin.assembly.mode) if cubin.assembly.target else ""}
    times = {"at": work.began_at, "waited": max(0, time.time() - work.began_at), "saved": saved}
    _append(RUN_LOG_VARIABLE, line | times)


def note_no_reply() -> None:
    """So that `cukiln run` does not wait for the same server again."""
    with _log.swallowing("noting a report that had no reply"):
        _append(RUN_LOG_VARIABLE, NO_REPLY)


class SweepCount:
    """One sweep. Its latest report stands, so a sweep that is cut short has still been counted."""

    def __init__(self) -> None:
        self.seconds = 0.0  # that it has spent on timing
        self._id = os.urandom(8).hex()

    def report(
        self, outcome: SweepOutcome, reason: str | None = None, saved_seconds: float | None = None
    ) -> None:
        seconds = self.seconds if saved_seconds is None else saved_seconds
        with _log.swallowing("counting a sweep"):
            line = {"id": self._id, "outcome": outcome, "seconds": seconds, "reason": reason}
            _append(SWEEP_LOG_VARIABLE, line)


def _append(variable: str, line: Json) -> None:
    """At once, so that a process that is killed has still been counted."""
    if path := os.environ.get(variable):
        with open(path, "ab", buffering=0) as file:
            file.write(canonical_json(line) + b"\n")

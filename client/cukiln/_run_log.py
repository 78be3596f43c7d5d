"""The file in which every process under one `cukiln run` notes what it has waited for.

Each line is a JSON object with a `kind`. `_cli/summary/events.py` reads them. A local hit outside
`cukiln run` writes none, so the modules on its path import this one only inside their functions.
"""

import os
import time
from _thread import get_native_id
from io import FileIO  # a program's tests may replace `open`
from typing import Literal

from cukiln._settings import RUN_LOG_VARIABLE
from cukiln_compilers.framework import Served, Unsaved, Work
from cukiln_core import log
from cukiln_core.errors import Fault
from cukiln_core.requests import Assembly
from cukiln_core.values import Json, canonical_json

# Whether a sweep took a shared result, made one, could not, or was not asked to.
SweepOutcome = Literal["shared", "recorded", "not_recorded", "off"]

_MAX_DETAIL = 300


class Span:
    """Goes around a wait, so that `cukiln run` can show it while it lasts."""

    def __init__(self, kernel: str, route: str) -> None:
        self._about = {"id": os.urandom(8).hex(), "kernel": kernel[:200], "route": route}

    def __enter__(self) -> None:
        _append("span", self._about | {"at": time.time()})

    def __exit__(self, *_: object) -> None:
        _append("span end", {"id": self._about["id"], "at": time.time()})


def append_compile(served: Served, work: Work) -> None:
    (cached, outcome, reason, second_key, _), final = served, served.cached.final
    # Only what the server has stored names a writer.
    is_made_here = outcome == "fallback" or (outcome == "compiled" and not final.writer)
    # The server knows the second key in any case, and explains a miss under it.
    line: Json = {"outcome": outcome, "reason": reason, "key": second_key or cached.key or None}
    line["cost"] = None if is_made_here else cached.seconds_unhindered
    _append("compile", line | _of_work(work, final.assembly))


def append_failure(work: Work, assembly: Assembly | None, said: str, reason: str | None) -> None:
    line = {"outcome": "failed", "reason": reason, "key": None, "cost": None}
    _append("compile", line | _of_work(work, assembly) | {"error": said[:_MAX_DETAIL]})


def append_sweep(
    sweep_id: str,
    began_at: float,
    outcome: SweepOutcome,
    reason: str | None,
    seconds: float,
    skipped: float,
) -> None:
    line = {"id": sweep_id, "outcome": outcome, "seconds": seconds, "reason": reason}
    line["skipped"] = skipped
    _append("sweep", line | {"at": began_at, "waited": max(0, time.time() - began_at)})


def append_unsaved(cause: Unsaved, seconds: float) -> None:
    _append("unsaved", {"cause": cause, "seconds": seconds})


def append_fault(fault: Fault) -> None:
    _append("fault", {"reason": fault.reason, "detail": fault.detail[:_MAX_DETAIL]})


def note_no_reply() -> None:
    """Keeps `cukiln run` from waiting for the same server again."""
    _append("no reply", {})


def _of_work(work: Work, assembly: Assembly | None) -> Json:
    return work.labels(assembly) | {"noun": work.noun, "at": work.began_at, "waited": work.seconds}


def _append(kind: str, members: Json) -> None:
    """Writes at once, so that a process that is killed has still been counted."""
    if path := os.environ.get(RUN_LOG_VARIABLE):
        line = members | {"kind": kind, "pid": os.getpid(), "thread": get_native_id()}
        with log.swallowing("writing the run's log"), FileIO(path, "ab") as file:
            file.write(canonical_json(line) + b"\n")

"""The files in which every process under one `cukiln run` notes its compiles and sweeps."""

import os
import time
from typing import Literal

from cukiln._settings import RUN_LOG_VARIABLE
from cukiln_compilers.framework import Served, Work
from cukiln_core import log
from cukiln_core.mode import mode_name
from cukiln_core.replies import HITS
from cukiln_core.values import Json, canonical_json

SWEEPS_SUFFIX = ".sweeps"  # makes the name of the sweeps' log from that of the run log
UNSHARED_SUFFIX = ".unshared"  # likewise, for the seconds that shared graphs would save
NO_REPLY = "no reply"  # a line of the run log

# Whether a sweep took a shared result, made one, could not, or was not asked to.
SweepOutcome = Literal["shared", "recorded", "not_recorded", "off"]


def append_compile(served: Served, work: Work) -> None:
    (cached, outcome, reason, second_key, _), assembly = served, served.cached.final.assembly
    # The server knows the second key in any case, and explains a miss under it.
    line: Json = {"outcome": outcome, "reason": reason, "key": second_key or cached.key or None}
    line |= {"kernel": work.kernel[:200], "route": work.route, "target": assembly.target}
    line |= {"noun": work.noun}
    line |= {"mode": mode_name(assembly.mode) if assembly.target else ""}
    line |= {"at": work.began_at, "waited": max(0, time.time() - work.began_at)}
    _append(line | {"saved": cached.seconds if outcome in HITS else 0})


def append_sweep(sweep_id: str, outcome: SweepOutcome, seconds: float, reason: str | None) -> None:
    line = {"id": sweep_id, "outcome": outcome, "seconds": seconds, "reason": reason}
    _append(line, SWEEPS_SUFFIX)


def append_unshared(seconds: float) -> None:
    _append({"pid": os.getpid(), "seconds": seconds}, UNSHARED_SUFFIX)


def note_no_reply() -> None:
    """Keeps `cukiln run` from waiting for the same server again."""
    _append(NO_REPLY)


def _append(line: Json, suffix: str = "") -> None:
    """Writes at once, so that a process that is killed has still been counted."""
    if path := os.environ.get(RUN_LOG_VARIABLE):
        with log.swallowing("writing the run's log"), open(path + suffix, "ab", 0) as file:
            file.write(canonical_json(line) + b"\n")

"""The files in which every process under one `cukiln run` notes its compiles and sweeps."""

import os
from typing import Literal

from cukiln import _log
from cukiln_core.keys import Key
from cukiln_core.reasons import Reason
from cukiln_core.replies import Outcome
from cukiln_core.values import Json, canonical_json

RUN_LOG_VARIABLE = "_CUKILN_RUN_LOG"
SWEEP_LOG_VARIABLE = "_CUKILN_SWEEP_LOG"
RECORDING_VARIABLE = "_CUKILN_RECORDING"  # a folder, under `cukiln run --export`

# Whether a sweep took a shared result, made one, could not, or was not asked to.
SweepOutcome = Literal["shared", "recorded", "not_recorded", "off"]


def append_to_run_log(outcome: Outcome, reason: Reason | None, key: Key | None) -> None:
    _append(RUN_LOG_VARIABLE, [outcome, reason, key])


def count_sweep(outcome: SweepOutcome, timing_seconds: float) -> None:
    with _log.swallowing("counting a sweep"):
        _append(SWEEP_LOG_VARIABLE, [outcome, timing_seconds])


def _append(variable: str, line: Json) -> None:
    """At once, so that a process that is killed has still been counted."""
    if path := os.environ.get(variable):
        with open(path, "ab", buffering=0) as file:
            file.write(canonical_json(line) + b"\n")

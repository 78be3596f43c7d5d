"""The file in which every process under one `cukiln run` notes its compiles, one a line."""

import os

from cukiln_core.keys import Key
from cukiln_core.reasons import Reason
from cukiln_core.replies import Outcome
from cukiln_core.values import canonical_json

RUN_LOG_VARIABLE = "_CUKILN_RUN_LOG"
RECORDING_VARIABLE = "_CUKILN_RECORDING"  # a folder, under `cukiln run --export`


def append_to_run_log(outcome: Outcome, reason: Reason | None, key: Key | None) -> None:
    """At once, so that a process that is killed has still been counted."""
    if path := os.environ.get(RUN_LOG_VARIABLE):
        with open(path, "ab", buffering=0) as file:
            file.write(canonical_json([outcome, reason, key]) + b"\n")

"""The runs of compilers on workers, and the requests that failed."""

import uuid

from cukiln_core.jobs import JobEvent
from cukiln_core.limits import MAX_FAILURE_CHARACTERS
from cukiln_server.db.tables import FACETS, Row, storable


def run_row(run: JobEvent, now: float) -> Row:
    return {
        "id": run.run,
        "key": run.key,
        "stage": run.stage,
        "worker": run.worker,
        "seconds": run.seconds,
        "failure": run.failure and storable(run.failure.log[:MAX_FAILURE_CHARACTERS]),
        "ended_at": now,
    }


def failure_row(about: Row, job_label: str, log: str, now: float) -> Row:
    """`about` has those of the other columns that are known."""
    unknown = dict.fromkeys((*FACETS, "key", "stage", "worker"), "")
    row = unknown | about | {"job": job_label, "log": log[:MAX_FAILURE_CHARACTERS]}
    texts = {name: storable(text) for name, text in row.items()}
    return texts | {"id": uuid.uuid4().hex, "created_at": now}

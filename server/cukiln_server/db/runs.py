"""The runs of compilers on workers, and the requests that failed."""

import uuid

from cukiln_core.jobs import JobEvent
from cukiln_core.limits import MAX_FAILURE_CHARACTERS
from cukiln_core.replies import Failure
from cukiln_server.db.tables import Facets, Row, storable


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


def failure_row(
    facets: Facets, job_label: str, key: str, failure: Failure, worker: str, now: float
) -> Row:
    row = facets._asdict() | {"job": job_label, "key": key, "stage": failure.kind, "worker": worker}
    row["log"] = failure.log[:MAX_FAILURE_CHARACTERS]
    texts = {name: storable(text) for name, text in row.items()}
    return texts | {"id": uuid.uuid4().hex, "created_at": now}

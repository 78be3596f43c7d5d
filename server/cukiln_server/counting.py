"""Counts an answered request under its job."""

import time
from urllib.parse import unquote

from starlette.types import Scope

from cukiln_core.limits import MAX_JOB_LENGTH
from cukiln_core.protocol import JOB_HEADER
from cukiln_core.replies import Outcome
from cukiln_server.farm import Farm
from cukiln_server.headers import headers_of
from cukiln_server.request_ids import ARRIVAL


def count_answer(farm: Farm, scope: Scope, key: str, outcome: Outcome) -> None:
    farm.ledger.count_answer(outcome, job_of(scope), key, time.monotonic() - scope[ARRIVAL])


def job_of(scope: Scope) -> str:
    sent = headers_of(scope).get(JOB_HEADER.lower(), "")
    return unquote(sent)[:MAX_JOB_LENGTH].replace("\0", "?")

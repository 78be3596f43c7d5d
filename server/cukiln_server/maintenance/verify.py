"""Builds a request's stored entries again, apart from the cache, and names what differs."""

import asyncio
import secrets
from collections.abc import AsyncIterator

from cukiln_compilers.registry import compiler_of
from cukiln_core.entries import Entry
from cukiln_core.keys import Key
from cukiln_core.limits import HEARTBEAT_SECONDS
from cukiln_core.replies import Failure, frame
from cukiln_core.requests import Request
from cukiln_core.values import canonical_json
from cukiln_server.scheduler.jobs import Jobs, Priority, Watch

Stage = tuple[Request, list[Entry]]  # with its entry as each tier has it


async def verify(jobs: Jobs, stages: list[Stage]) -> AsyncIterator[bytes]:
    """The lines of a compile's reply, and then a JSON list of the parts that differ."""
    task = asyncio.create_task(_differences(jobs, stages))
    try:
        while not (await asyncio.wait([task], timeout=HEARTBEAT_SECONDS))[0]:
            yield frame({"state": "running"})
        verdict = canonical_json(task.result())
        yield frame({"outcome": "compiled", "size": len(verdict)}, verdict)
    except Failure as failure:
        yield frame({"failure": failure.to_json()})
    finally:
        task.cancel()


async def _differences(jobs: Jobs, stages: list[Stage]) -> list[str]:
    differences = []
    for request, copies in stages:
        # Under a key of its own, so that no launch joins it and no stored entry answers it.
        job = Key(secrets.token_hex(32))
        built = (await jobs.run(request, job, Watch(Priority.PREWARM, is_trial=True))).entry
        compared = compiler_of(request).verified_fields(request)
        differences += [
            name
            for name in compared
            if any(getattr(built, name) != getattr(each, name, None) for each in copies)
        ]
    return differences

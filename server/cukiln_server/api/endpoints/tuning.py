"""The endpoints on tuning records."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator
from typing import Any

import fastapi
from fastapi import APIRouter, HTTPException

from cukiln_core.limits import HEARTBEAT_SECONDS
from cukiln_core.requests import Key
from cukiln_server import schemas
from cukiln_server.api.bodies import documented, read_body
from cukiln_server.api.components import KeyInPath, TextInQuery, components_of
from cukiln_server.auth.token_cache import require_operator, require_trusted
from cukiln_server.db.threads import in_sql_thread
from cukiln_server.db.tuning import add_record, find_records, used_records

router = APIRouter()


@router.get("/v1/tuning")
async def list_tuning(http: fastapi.Request, job: TextInQuery = None) -> dict[Key, dict[str, Any]]:
    """The newest records by their keys: those that one CUKILN_JOB used, or all."""
    require_operator(http)
    return await components_of(http).write_buffer.read(used_records, job)


@router.get("/v1/tuning/{key}")
async def get_tuning(http: fastapi.Request, key: KeyInPath) -> schemas.Tuning:
    """The record with this key, if there is one."""
    async with _in_time():
        found = await in_sql_thread(components_of(http).database.run, find_records, [key])
    return schemas.Tuning(record=found.get(key))


@router.post("/v1/tuning/{key}", openapi_extra=documented(schemas.TuningBody))
async def add_tuning(http: fastapi.Request, key: KeyInPath) -> schemas.Tuning:
    """Offers a record, and gives the one that stands."""
    require_trusted(http, "compile")
    body, components = await read_body(http, schemas.TuningBody), components_of(http)
    age = body.replaces_older_than
    record, before = body.record.record(), 0 if age is None else time.time() - age
    async with _in_time():
        standing, has_replaced = await in_sql_thread(
            components.database.run, add_record, key, record, before
        )
        if has_replaced:
            await components.purges.announce({key})
    return schemas.Tuning(record=standing)


@contextlib.asynccontextmanager
async def _in_time() -> AsyncIterator[None]:
    """Turns a slow answer from SQL into a 503.

    A program is waiting, and would take a long silence for an outage of the whole server.
    """
    try:
        async with asyncio.timeout(HEARTBEAT_SECONDS):
            yield
    except TimeoutError:
        raise HTTPException(503, "the database does not answer") from None

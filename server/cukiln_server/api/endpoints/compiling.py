"""The endpoints that give entries: from the cache, or by a job."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from functools import partial
from typing import Annotated, Any, Literal

import fastapi
from fastapi import APIRouter, HTTPException, Query, Response

from cukiln_compilers.all_compilers import COMPILERS, compiler_of, queue_for
from cukiln_compilers.compiler import Compiler
from cukiln_compilers.schema import DIGEST_PATTERN
from cukiln_core.errors import Reason
from cukiln_core.limits import HEARTBEAT_SECONDS
from cukiln_core.mode import mode_name
from cukiln_core.replies import Failure, Outcome, frame
from cukiln_core.requests import Request
from cukiln_server.api.bodies import documented, read_request
from cukiln_server.api.components import GIVES_BYTES, KeyInPath, components_of, streamed
from cukiln_server.api.hits import ENTRIES_PATH, count_result, owner_of
from cukiln_server.auth.token_cache import require_role
from cukiln_server.db.latency import bound_of
from cukiln_server.db.misses import Miss
from cukiln_server.db.write_buffer import WriteBuffer
from cukiln_server.headers import BINARY, job_label_of
from cukiln_server.large_request import LargeRequest, key_for
from cukiln_server.scheduler.jobs import Priority
from cukiln_server.scheduler.single_flight import Flight, Quota, Waiter
from cukiln_store.shared_cache import read_result

_Timeout = Annotated[
    float | None,
    Query(gt=0, allow_inf_nan=False, description="Stop waiting after this much assembler time"),
]
_Priority = Annotated[
    Literal["launch", "prewarm"], Query(description="Prewarming takes only idle workers")
]
_Program = Annotated[
    str | None,
    Query(pattern=DIGEST_PATTERN, description="On a miss, compile the rest of this program ahead"),
]
_Position = Annotated[int, Query(ge=0, description="How many keys the program has used so far")]
_Variables = Annotated[
    str, Query(pattern="^[A-Z_,]{0,200}$", description="The variables that set the mode, if any")
]
_RETRY_SECONDS = 1
_TIMEOUT_STEP_SECONDS = 0.05  # how closely a waiter's own limit is kept
_STORES_NOTHING = Reason.SHARED_CACHE, "the server cannot reach its cache, so it stores nothing"
_RAN_AGAIN = Reason.WORKER_FAILED, "it was lost in the middle of a job, which had to run again"

router = APIRouter()


@router.get(ENTRIES_PATH + "{key}", **GIVES_BYTES)
async def get_entries(key: KeyInPath) -> Response:
    """The entries that answer the request with this key."""
    raise HTTPException(404, "no entry has this key")  # ServeHits has answered if one has


def _add_endpoint(compiler: Compiler[Any]) -> None:
    async def compile(
        http: fastapi.Request,
        timeout: _Timeout = None,
        priority: _Priority = "launch",
        program: _Program = None,
        position: _Position = 0,
        mode_set_by: _Variables = "",
    ) -> Response:
        request = await read_request(http, compiler)
        return await serve_compile(http, request, timeout, priority, program, position, mode_set_by)

    async def without_timeout(
        http: fastapi.Request,
        priority: _Priority = "launch",
        program: _Program = None,
        position: _Position = 0,
        mode_set_by: _Variables = "",
    ) -> Response:
        return await compile(http, None, priority, program, position, mode_set_by)

    router.post(
        f"/v1/compile/{compiler.route}",
        name=f"compile_{compiler.route}",
        description=f"Compiles with {compiler.program}. The reply is lines of JSON, then entries.",
        openapi_extra=documented(compiler.body()),
        **GIVES_BYTES,
    )(compile if compiler.takes_timeout else without_timeout)


for _compiler in COMPILERS.values():
    _add_endpoint(_compiler)


async def serve_compile(
    http: fastapi.Request,
    request: Request,
    timeout: float | None,
    priority: _Priority,
    program: str | None = None,
    position: int = 0,
    mode_set_by: str = "",
) -> Response:
    components, key, is_prewarm = components_of(http), key_for(request), priority == "prewarm"
    registry, asked_at, token = components.registry, time.time(), http.user
    write_buffer, job = components.write_buffer, job_label_of(http.scope)
    waiter: Waiter | None = None

    def finish(cached: bytes, outcome: Outcome) -> bytes:
        if not is_prewarm:
            count_result(components, http.scope, key, outcome)
            if outcome == "compiled":
                miss = Miss(key, asked_at, job, token.job_prefix, mode_set_by)
                write_buffer.record_miss(miss, registry.toolchains)
            if waiter and outcome == "compiled":
                write_buffer.count_for(
                    "queue", f":{bound_of(waiter.flight.queued_seconds)}", job, key
                )
        last_line: dict[str, object] = {"outcome": outcome, "size": len(cached)}
        if outcome != "hit" and not components.cache.can_store:
            last_line["warning"] = _STORES_NOTHING
        elif waiter and waiter.flight.has_lost_a_worker:
            last_line["warning"] = _RAN_AGAIN
        return frame(last_line, cached)

    if cached := await read_result(components.cache, key):
        return Response(finish(cached, "hit"), media_type=BINARY)
    require_role(http, "compile")
    if not registry.slots(queue_for(request)):
        await registry.refresh()
    compiler_of(request).require_workers(request, registry.toolchains)
    quota = Quota(token.sha256, token.max_jobs) if token.max_jobs else None
    if not components.flights.has_room(key, is_prewarm, quota):
        raise HTTPException(429, "the queue is full", {"Retry-After": str(_RETRY_SECONDS)})
    urgency = Priority.UNTRUSTED if quota else Priority[priority.upper()]
    waiter = components.flights.join(request, key, urgency, quota)
    if waiter.is_first:  # whether or not this client is still there by then
        waiter.flight.task.add_done_callback(
            partial(_record_failure, write_buffer, waiter.flight, job)
        )
    if program and waiter.is_first and not (quota or isinstance(request, LargeRequest)):
        components.speculation.follow(owner_of(http, program), request, position)
    return streamed(_wait(waiter, timeout, finish))


def _record_failure(write_buffer: WriteBuffer, flight: Flight, job: str, _: object) -> None:
    task, request = flight.task, flight.request
    if not (task.cancelled() or task.exception()) and isinstance(failure := task.result(), Failure):
        toolchain, target, mode = request.assembly[:3]
        about = {"kernel": request.kernel[:200], "route": request.route, "key": key_for(request)}
        about |= {"target": target, "mode": mode_name(mode), "toolchain": toolchain}
        about |= {"stage": failure.kind, "worker": flight.worker or "no worker"}
        write_buffer.record_failure(about, job, failure.log)


async def _wait(
    waiter: Waiter, timeout: float | None, finish: Callable[[bytes, Outcome], bytes]
) -> AsyncIterator[bytes]:
    """`timeout` counts the last stage's time only. Passing it ends this wait, and not the job."""
    flight, last_spoke = waiter.flight, time.monotonic()
    step = _TIMEOUT_STEP_SECONDS if timeout else HEARTBEAT_SECONDS
    while not (await asyncio.wait([flight.task], timeout=step))[0]:
        if timeout and flight.last_stage_seconds > timeout:
            yield frame({"failure": Failure("timeout", f"over {timeout} s").to_json()})
            return
        if time.monotonic() - last_spoke >= HEARTBEAT_SECONDS - step:
            last_spoke = time.monotonic()
            yield frame({"state": flight.state})
    result = flight.task.result()
    if isinstance(result, Failure):
        yield frame({"failure": result.to_json()})
    else:
        yield finish(result.cached, waiter.outcome(result))

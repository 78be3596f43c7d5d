"""One client's wait on a flight, as the lines of its reply."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable

from cukiln_core.limits import HEARTBEAT_SECONDS
from cukiln_core.replies import Failure, Outcome, frame
from cukiln_server.flights import Seat

# How closely a waiter's own limit on assembler time is kept.
_TIMEOUT_STEP_SECONDS = 0.05


# Counts an answer, and gives the end of its reply.
Finish = Callable[[bytes, Outcome], bytes]


async def wait_on(seat: Seat, timeout: float | None, finish: Finish) -> AsyncIterator[bytes]:
    """`timeout` counts assembler time only. Passing it ends this wait, and not the job."""
    flight, last_spoke = seat.flight, time.monotonic()
    step = _TIMEOUT_STEP_SECONDS if timeout else HEARTBEAT_SECONDS
    while not (await asyncio.wait([flight.task], timeout=step))[0]:
        if timeout and flight.assembler_seconds > timeout:
            yield frame({"failure": Failure("timeout", f"over {timeout} s").to_json()})
            return
        if time.monotonic() - last_spoke >= HEARTBEAT_SECONDS - step:
            last_spoke = time.monotonic()
            yield frame({"state": flight.state})
    landing = flight.task.result()
    if isinstance(landing, Failure):
        yield frame({"failure": landing.to_json()})
    else:
        yield finish(landing.answer, seat.outcome(landing))

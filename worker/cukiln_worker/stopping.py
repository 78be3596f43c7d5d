"""How a worker is told to stop, and how a task is made to obey."""

import asyncio
import signal
from collections.abc import Awaitable
from dataclasses import dataclass, field
from typing import TypeVar

from cukiln_core.deadline import CLOSING_SECONDS, end_within

_Result = TypeVar("_Result")
# Long enough for a cancelled job to be handed back to a Redis that answers.
_CANCEL_AGAIN_SECONDS = 0.3


@dataclass(frozen=True)
class Stop:
    draining: asyncio.Event = field(default_factory=asyncio.Event)  # take no more jobs
    halting: asyncio.Event = field(default_factory=asyncio.Event)  # end those that run

    def follow_signals(self, drain_seconds: float) -> None:
        loop = asyncio.get_running_loop()

        def stop_within(seconds: float) -> None:
            self.draining.set()
            loop.call_later(seconds, self.halting.set)

        def follow(stop: signal.Signals, seconds: float) -> None:
            loop.add_signal_handler(stop, stop_within, seconds)
            # The loop still hears of the signal. This handler runs even while the loop is stuck.
            signal.signal(stop, lambda *_: end_within(seconds + CLOSING_SECONDS))

        follow(signal.SIGTERM, drain_seconds)
        follow(signal.SIGINT, 0)


async def run_until(event: asyncio.Event, work: Awaitable[_Result]) -> _Result | None:
    """Gives the result of `work`, or None if `event` came first and it was cancelled."""
    task, waiting = asyncio.ensure_future(work), asyncio.ensure_future(event.wait())
    try:
        await asyncio.wait([task, waiting], return_when=asyncio.FIRST_COMPLETED)
    finally:
        waiting.cancel()
        # Docket takes a first cancellation as a request to drain, and redis-py can lose one.
        while task.cancel():
            await asyncio.wait([task], timeout=_CANCEL_AGAIN_SECONDS)
    return None if task.cancelled() else task.result()

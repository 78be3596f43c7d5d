"""Background work, which logs what goes wrong and never ends the server."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from types import TracebackType

logger = logging.getLogger("cukiln.server")

_RESTART_SECONDS = 1.0


async def keep_running(work: Callable[[], Awaitable[object]]) -> None:
    """Runs `work` until it returns, and starts it again whenever it raises."""
    while True:
        try:
            await work()
            return
        except Exception:
            logger.exception("background work failed, and starts again")
        await asyncio.sleep(_RESTART_SECONDS)


class Outage:
    """Suppresses these errors in each block that it is used for, and logs the first of a series."""

    def __init__(self, loss: str, *errors: type[Exception]) -> None:
        self._loss, self._errors = loss, errors
        self._is_on = False

    def __enter__(self) -> None:
        pass

    def __exit__(
        self, kind: type[BaseException] | None, error: object, _: TracebackType | None
    ) -> bool:
        was_on, self._is_on = self._is_on, isinstance(error, self._errors)
        if self._is_on and not was_on:
            logger.warning("%s: %s", self._loss, getattr(error, "orig", error))
        return self._is_on

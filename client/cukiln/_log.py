"""The client's log, and the one way in which it swallows an exception."""

import contextlib
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING

from cukiln_core.interrupts import pass_on_interrupt

if TYPE_CHECKING:
    from logging import Logger


def warn(message: str) -> None:
    # Not `warnings`, which `-W error` would turn into a failure of the program.
    _logger().warning("cuKiln: %s", message)


def debug(message: str, *arguments: object, error: BaseException | None = None) -> None:
    if os.environ.get("CUKILN_LOG_LEVEL", "").strip().lower() == "debug":
        import logging

        (logger := _logger()).setLevel(logging.DEBUG)
        if not logger.hasHandlers():
            logger.addHandler(logging.StreamHandler())
        logger.debug(f"cuKiln: {message}", *arguments, exc_info=error)


def swallow(error: Exception, activity: str) -> None:
    """Logs the traceback. If the program itself raised the error, it is raised again instead."""
    pass_on_interrupt(error)
    debug("%s failed", activity, error=error)


@contextlib.contextmanager
def swallowing(activity: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        swallow(error, activity)


def _logger() -> "Logger":
    import logging  # only now, since its import would add a tenth to a hit

    return logging.getLogger("cukiln")

"""Ends a server or a worker that is stopping, whatever it is stuck in.

The kernel keeps the time, so a blocked event loop or a thread that never returns cannot delay it.
Call these from the main thread.
"""

import logging
import os
import signal

logger = logging.getLogger("cukiln")

# The time for closing connections and writing what is buffered, once the work has drained.
CLOSING_SECONDS = 10
_LOG_SECONDS = 1


def end_within(seconds: float, status: int = 0) -> None:
    """Has the process exit with `status` in this time, unless an earlier deadline stands."""

    def give_up(*_: object) -> None:
        # The log may be the very thing that is stuck, and then the next alarm kills us.
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(_LOG_SECONDS)
        try:
            logger.warning("stopping without waiting any longer for a part that does not answer")
        finally:
            os._exit(status)

    remaining, _ = signal.getitimer(signal.ITIMER_REAL)
    if not 0 < remaining < seconds:
        signal.signal(signal.SIGALRM, give_up)
        signal.setitimer(signal.ITIMER_REAL, seconds)


def lift_deadline() -> None:
    signal.setitimer(signal.ITIMER_REAL, 0)

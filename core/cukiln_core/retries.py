"""The one way in which the client tries something again."""

import math
import os
import time
from collections.abc import Callable
from typing import TypeVar

from cukiln_core.log import pass_on_interrupt

_Made = TypeVar("_Made")


def retry(
    attempt: Callable[[], _Made],
    is_transient: Callable[[Exception], object],
    *,
    tries: float = math.inf,
    seconds: float = math.inf,
    pause: float = 0,
    sleep: Callable[[float], object] = time.sleep,
) -> _Made:
    """Raises the last error if it will not pass, or when the tries or the seconds have run out.

    An error's own `retry_after` lengthens the pause. If `sleep` gives True, no try follows.
    """
    deadline = time.monotonic() + seconds
    while True:
        try:
            return attempt()
        except Exception as error:
            tries -= 1
            if not is_transient(error) or not tries or time.monotonic() >= deadline:
                raise
            pass_on_interrupt(error)
            wanted = max(pause, getattr(error, "retry_after", 0))
            # Clients that failed together must not come back together.
            if wanted and sleep(wanted + min(wanted, 1) * os.urandom(1)[0] / 512):
                raise

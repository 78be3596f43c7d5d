"""Bounds the time that a program with its own compiler can lose by waiting for the cache."""

import time
from collections.abc import Callable

from cukiln_core import limits
from cukiln_core.entries import CachedResult

# Threads that wait at once share the budget, so each looks at it again this often.
_SLICE_SECONDS = 0.25


class WaitBudget:
    """Every wait is charged, and every result pays back what compiling it here would have taken."""

    def __init__(self) -> None:
        self.lost = 0.0
        self._charged_until = 0.0
        self.has_lost_a_race = False

    @property
    def left(self) -> float:
        return max(0, limits.WAIT_BUDGET_SECONDS - self.lost)

    def wait(self, wait_up_to: Callable[[float], bool]) -> bool:
        """Calls it with seconds until it gives True. False if the budget runs out first."""
        while True:
            started, seconds = time.monotonic(), min(self.left, _SLICE_SECONDS)
            is_done = wait_up_to(seconds)
            # No more than the slice, or a program that was stopped would pay for that too.
            self.charge(max(started, time.monotonic() - seconds))
            if is_done or not seconds:
                return is_done

    def charge(self, since: float) -> None:
        """The time from `since` until now, less any that another thread has been charged for."""
        now = time.monotonic()
        self.lost += max(0, now - max(since, self._charged_until))
        self._charged_until = now

    def pay_back(self, cached: CachedResult) -> None:
        first, final = cached.intermediate, cached.final
        seconds = final.seconds + (first.seconds if first else 0)
        if final.cpu_seconds is not None and final.cpu_seconds < final.seconds:
            seconds *= final.cpu_seconds / final.seconds  # the worker was slower than we would be
        self.lost = max(0, self.lost - as_good_as(seconds))

    def restore(self) -> None:
        self.lost, self.has_lost_a_race = 0, False


def as_good_as(local_seconds: float) -> float:
    """How long the server may take, and not be clearly the slower way."""
    return 1.25 * local_seconds + 0.05

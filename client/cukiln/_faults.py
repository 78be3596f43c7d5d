"""What a fault of the cache may cost a program: a bounded wait and one warning, or an error."""

import math
import time
from collections.abc import Callable
from enum import Enum, StrEnum, auto

from cukiln_core import log
from cukiln_core.entries import CachedResult
from cukiln_core.errors import Fault, Reason

# One outage can show as several of these.
_OUTAGE = frozenset(
    {
        Reason.SERVER_AWAY,
        Reason.SERVER_SLOW,
        Reason.BAD_REPLY,
        Reason.QUEUE_TOO_LONG,
        Reason.NO_WORKER,
    }
)
# Each may be the kernel's own mistake or the user's choice, until a compile here has succeeded.
_UNCONFIRMED = (Reason.REFUSED, Reason.WORKER_FAILED, Reason.NOT_INSTALLED, Reason.NO_SERVER)
# Threads that wait at once share the budget, so each looks at it again this often.
_SLICE_SECONDS = 0.25
# A worker's result costs this beyond the wait: its new process is cold, and we pack and unpack.
_HANDLING_SECONDS = 0.02
# All the waits for near misses may overdraw the budget by this much.
_OVERDRAFT_SECONDS = 1.5
# The server must win this many more races than it loses, since one win may be luck.
_CONVINCING_LEAD = 3
_HOPELESS_LEAD = -8


class Waiting(Enum):
    """How long a caller waits for the server."""

    # It can do without: it waits while the budget lasts, and not at all during an outage.
    WITHIN_BUDGET = auto()
    # It has no compiler or may not use one, so it waits even while a worker installs one.
    UNTIL_ANSWERED = auto()

    @classmethod
    def of(cls, can_do_without: bool) -> "Waiting":
        return cls.WITHIN_BUDGET if can_do_without else cls.UNTIL_ANSWERED


class Faults:
    def __init__(self, strict: bool, warns: bool = True) -> None:
        self.strict = strict
        self._warns = warns
        self._warned: dict[StrEnum, object] = {}
        self._uncounted: StrEnum | None = None

    def report(self, fault: Fault, action: str = "compiling locally") -> None:
        """Raises the fault in strict mode, and otherwise warns."""
        if self.strict:
            raise fault.as_error()
        self.warn(fault, action)

    def raise_if_strict(self, fault: Fault) -> None:
        """Spares strict mode the local compile, unless that could show the fault to be none."""
        if self.strict and is_confirmed(fault):
            raise fault.as_error()

    def warn(self, fault: Fault, action: str) -> None:
        """Warns once for each kind of fault, in strict mode too."""
        self._uncounted = fault.reason
        kind = Reason.SERVER_AWAY if fault.reason in _OUTAGE else fault.reason
        if (
            self._warns
            and kind is not Reason.NO_SERVER
            and self._warned.setdefault(kind, first := object()) is first
        ):
            log.warn(f"{fault}; {action}")

    def take_uncounted(self) -> StrEnum | None:
        """Gives the latest fault's reason, for the compile that met it."""
        reason, self._uncounted = self._uncounted, None
        return reason


def is_confirmed(fault: Fault) -> bool:
    return fault.reason not in _UNCONFIRMED


class WaitBudget:
    """Counts the time that a program has lost to the cache, and never forgives any of it.

    Every wait is charged, and every result pays back what compiling it here would have taken.
    That is taken to be the worker's CPU time, until races show that this machine is slower.
    """

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self.lost = 0.0
        self._charged_until = 0.0
        self.has_lost_a_race = False
        self._hopeless_races = 0
        self._paid = self._corrections = 0.0
        # These two count from the last correction.
        self._lead = 0  # the races that the server has won, less those that it has lost
        self._slowness = math.inf  # in each that it won, we were at least this many times slower

    @property
    def left(self) -> float:
        return max(0, self.seconds - self.lost)

    def wait(self, wait_up_to: Callable[[float], bool]) -> bool:
        """Calls it with seconds until it gives True. Gives False if the budget runs out first."""
        had_some = self.left > 0
        while True:
            started, seconds = time.monotonic(), min(self.left, _SLICE_SECONDS)
            is_done = wait_up_to(seconds)
            # No more than the slice, or a program that was stopped would pay for that too.
            self.charge(max(started, time.monotonic() - seconds))
            if is_done:
                return True
            if not seconds:
                log.debug("the wait budget %s", "has run out" if had_some else "is still empty")
                return False

    def charge(self, since: float) -> float:
        """Charges and gives the time since then, less any that another thread has paid for."""
        now = time.monotonic()
        self.lost += (seconds := max(0, now - max(since, self._charged_until)))
        self._charged_until = now
        return seconds

    def pay_back(self, cached: CachedResult) -> None:
        self._paid += (saved := _seconds_saved(cached))
        self._refund(saved)

    def win_race(self, cached: CachedResult, began_at: float) -> None:
        """The server has answered before the compile that began here at that time could end."""
        saved, ran = _seconds_saved(cached), time.monotonic() - began_at
        self._refund(max(saved, self.charge(began_at)))  # the race itself has lost nothing
        if saved >= ran:
            self._paid += saved
        if not 0 < saved < ran:  # which says nothing of who is quicker
            return
        self._lead, self._slowness = self._lead + 1, min(self._slowness, ran / saved)
        if self._lead >= _CONVINCING_LEAD:  # so the earlier results saved more than they paid
            due = max(0, self._paid * (self._slowness - 1) - self._corrections)
            self._refund(due)
            self._corrections += due
            self._lead, self._slowness = 0, math.inf

    def lose_race(self, wait_up_to: Callable[[float], bool], seconds: float) -> None:
        """Waits up to that long for the server, since a near miss is no fault."""
        self._lead -= 1
        if not self.has_lost_a_race:
            started = time.monotonic()
            seconds = max(0, min(seconds, self.seconds + _OVERDRAFT_SECONDS - self.lost))
            wait_up_to(seconds)
            self.charge(max(started, time.monotonic() - seconds))

    def skips_race(self) -> bool:
        """Says yes ever more often once the budget is gone and the server keeps losing."""
        if self.left or self._lead > _HOPELESS_LEAD:
            return False
        self._hopeless_races += 1
        return self._hopeless_races.bit_count() > 1  # only the 1st, 2nd, 4th and so on are run

    def _refund(self, seconds: float) -> None:
        self.lost = max(0, self.lost - seconds)

    def fault(self) -> Fault:
        return Fault(Reason.SERVER_SLOW, f"this program has waited {self.seconds:g} s for it")


def _seconds_saved(cached: CachedResult) -> float:
    seconds, final = cached.seconds, cached.final
    if final.cpu_seconds is None:  # it was not made by a worker
        return seconds
    if final.cpu_seconds < final.seconds:
        seconds *= final.cpu_seconds / final.seconds  # the worker was slower than we would be
    return max(seconds / 2, seconds - _HANDLING_SECONDS)


def as_good_as(local_seconds: float) -> float:
    """Gives how long the server may take, and not be clearly the slower way."""
    return 1.25 * local_seconds + 0.05

"""What a fault of the cache may cost a program: a bounded wait and one warning, or an error."""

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
    """Turns a program's faults into warnings, counted reasons or errors."""

    def __init__(self, strict: bool, warns: bool = True) -> None:
        self.strict = strict
        self._warns = warns
        self._warned: dict[StrEnum, object] = {}
        self._logged: set[StrEnum] = set()
        self._uncounted: StrEnum | None = None

    def report(self, fault: Fault, action: str = "compiling locally") -> None:
        """Raises the fault in strict mode, and otherwise warns."""
        if self.strict:
            self._log(fault)
            raise fault.as_error()
        self.warn(fault, action)

    def raise_if_strict(self, fault: Fault) -> None:
        """Spares strict mode the local compile, unless that could show the fault to be none."""
        if self.strict and is_confirmed(fault):
            self.report(fault)

    def warn(self, fault: Fault, action: str) -> None:
        """Warns once for each kind of fault, in strict mode too."""
        self._log(fault)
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

    def _log(self, fault: Fault) -> None:
        """Notes each reason once in the run's log, even where a warning would disturb a build."""
        if fault.reason not in self._logged:
            self._logged.add(fault.reason)
            with log.swallowing("noting a fault"):
                from cukiln._run_log import append_fault

                append_fault(fault)


def is_confirmed(fault: Fault) -> bool:
    """Says whether it is surely the cache's fault, even before a compile here has succeeded."""
    return fault.reason not in _UNCONFIRMED


class WaitBudget:
    """The seconds that a program may still lose by waiting for the cache.

    Every wait is charged, and every result pays back what compiling it here would have taken.
    """

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self.lost = 0.0
        self._charged_until = 0.0
        self.has_lost_a_race = False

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

    def charge(self, since: float) -> None:
        """Charges the time from `since` until now, less any that another thread has paid for."""
        now = time.monotonic()
        self.lost += max(0, now - max(since, self._charged_until))
        self._charged_until = now

    def pay_back(self, cached: CachedResult) -> None:
        self.lost = max(0, self.lost - tolerable_server_seconds(cached.seconds_unhindered))

    def allow_for(self, made: CachedResult) -> None:
        """Pays back the wait for a lease, up to what a worker may add to a compile's time."""
        self.lost = max(0, self.lost - (tolerable_server_seconds(made.seconds) - made.seconds))

    def restore(self) -> None:
        self.lost, self.has_lost_a_race = 0, False

    def fault(self) -> Fault:
        return Fault(Reason.SERVER_SLOW, f"this program has waited {self.seconds:g} s for it")


def tolerable_server_seconds(local_seconds: float) -> float:
    """Gives how long the server may take, and not be clearly the slower way.

    It has no fixed part, which would hide a loss of any share on many small kernels.
    """
    return 1.25 * local_seconds

"""What a fault of the cache does to the program: one warning, or an error in strict mode."""

from cukiln import _log
from cukiln._lookups import Fault
from cukiln_core.reasons import Reason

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


class Faults:
    def __init__(self, strict: bool, warns: bool = True) -> None:
        self.strict = strict
        self._warns = warns
        self._warned: dict[Reason, object] = {}
        self._uncounted: Reason | None = None

    def report(self, fault: Fault, action: str = "compiling locally") -> None:
        if self.strict:
            raise fault.as_error()
        self.warn(fault, action)

    def warn(self, fault: Fault, action: str) -> None:
        """Once for each kind of fault. It is for those that strict mode allows, too."""
        self._uncounted = fault.reason
        kind = Reason.SERVER_AWAY if fault.reason in _OUTAGE else fault.reason
        if (
            self._warns
            and kind is not Reason.NO_SERVER
            and self._warned.setdefault(kind, first := object()) is first
        ):
            _log.warn(f"{fault}; {action}")

    def take_uncounted(self) -> Reason | None:
        """The latest fault's reason, for the compile that met it."""
        reason, self._uncounted = self._uncounted, None
        return reason

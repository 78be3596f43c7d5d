"""What a fault of the cache does to the program: one warning, or an error in strict mode."""

from cukiln_core.errors import CacheError
from cukiln_core.reasons import Reason

# One outage can show as several of these.
_OUTAGE = frozenset({Reason.SERVER_AWAY, Reason.BAD_REPLY, Reason.QUEUE_TOO_LONG, Reason.NO_WORKER})


class Faults:
    def __init__(self, strict: bool, warns: bool = True) -> None:
        self.strict = strict
        self._warns = warns
        self._warned: dict[Reason, CacheError] = {}

    def report(self, fault: CacheError) -> None:
        if self.strict:
            raise fault
        kind = Reason.SERVER_AWAY if fault.reason in _OUTAGE else fault.reason
        if self._warns and self._warned.setdefault(kind, first := CacheError(kind, "")) is first:
            # Not `warnings`, which `-W error` would turn into a failure of the program.
            import logging

            action = "going on without it" if kind is Reason.LOCAL_CACHE else "compiling locally"
            logging.getLogger("cukiln").warning("cuKiln: %s; %s", fault, action)

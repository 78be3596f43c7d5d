"""What a fault of the cache does to the program: one warning, or an error in strict mode."""

import logging

from cukiln_core.errors import CacheError
from cukiln_core.reasons import Reason

# Not `warnings`, which `-W error` would turn into the very failure that we promise not to cause.
logger = logging.getLogger("cukiln")

# One outage can show as several of these.
_OUTAGE = frozenset({Reason.SERVER_AWAY, Reason.BAD_REPLY, Reason.QUEUE_TOO_LONG, Reason.NO_WORKER})


class Faults:
    def __init__(self, strict: bool) -> None:
        self.strict = strict
        self._warned: dict[Reason, CacheError] = {}

    def report(self, fault: CacheError) -> None:
        if self.strict:
            raise fault
        kind = Reason.SERVER_AWAY if fault.reason in _OUTAGE else fault.reason
        if self._warned.setdefault(kind, first := CacheError(kind, "")) is first:
            action = "going on without it" if kind is Reason.LOCAL_CACHE else "compiling locally"
            logger.warning("cuKiln: %s; %s", fault, action)

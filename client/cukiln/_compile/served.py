"""A compile's output, and how it came about."""

from typing import NamedTuple, Self

from cukiln_core.entries import CachedResult, OutputEntry
from cukiln_core.mode import Optimized
from cukiln_core.reasons import Reason
from cukiln_core.replies import Outcome
from cukiln_core.requests import Assembly, FinalKey, Key


class Served(NamedTuple):
    cached: CachedResult
    outcome: Outcome
    reason: Reason | None = None  # why it left the fast path

    @classmethod
    def by_stock(
        cls, assembly: Assembly, reason: Reason, cubin: bytes, log: str = "", extras: bytes = b""
    ) -> Self:
        """It has no key, since nothing is known of what went into it."""
        entry = OutputEntry(
            FinalKey(Key("")), assembly, [], log, 0, {"cubin": cubin, "extras": extras}
        )
        return cls(CachedResult(None, entry, {}), "fallback", reason)

    @classmethod
    def uncached(cls, reason: Reason) -> Self:
        """For counting a compile that another program does."""
        return cls.by_stock(Assembly("", "", Optimized(3, False), False), reason, b"")

    def because(self, reason: Reason | None) -> Self:
        """Gives it this reason, unless a later stage has given it one."""
        return self._replace(reason=self.reason or reason)

"""What asking a cache can give."""

from typing import NamedTuple, Self

from cukiln_core.entries import CachedResult
from cukiln_core.errors import CacheError
from cukiln_core.reasons import Reason
from cukiln_core.replies import Failure, Outcome


class Hit(NamedTuple):
    cached: CachedResult
    outcome: Outcome
    warning: "Fault | None" = None  # what the server had to work around


class Miss(NamedTuple):
    """The cache works, and does not have the entry."""

    key: str


class Fault(NamedTuple):
    """The cache could not say. Strict mode raises this; otherwise it costs one warning."""

    reason: Reason
    detail: str
    failure: Failure | None = None  # if a stage failed on a worker

    @classmethod
    def of(cls, error: Exception) -> Self:
        if isinstance(error, CacheError):
            return cls(error.reason, error.detail)
        if isinstance(error, Failure):
            detail = f"its {error.kind} gave no result: {error.first_line}"
            return cls(Reason.WORKER_FAILED, detail, error)
        return cls(Reason.INTERNAL_ERROR, f"{error!r} (CUKILN_LOG_LEVEL=debug shows where)")

    def as_error(self) -> CacheError:
        return CacheError(self.reason, self.detail)

    def __str__(self) -> str:
        return f"{self.reason}: {self.detail}"

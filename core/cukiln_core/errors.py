"""Every error of cuKiln's own, and the reasons that it gives. Frameworks raise their own too."""

from enum import StrEnum
from typing import NamedTuple, Self

from cukiln_core.replies import Failure


class Reason(StrEnum):
    """Says why a compile left the fast path.

    A framework's folder adds reasons of its own.

    Statistics count by reason, so the set is small and fixed.
    """

    # These are no faults. This machine compiled, and nothing was shared.
    COMPILER_VARIABLE = "compiler variable set"
    PRELOADED_LIBRARY = "library preloaded"
    COMPILER_CHANGED = "compiler changed while it ran"
    NOT_INSTALLED = "cuKiln not installed"
    HOLDER_SLOW = "another client took too long"
    # These are faults of the cache, which strict mode raises.
    NO_SERVER = "no server"
    SERVER_AWAY = "server away"
    SERVER_SLOW = "server too slow"
    BAD_REPLY = "bad reply"
    QUEUE_TOO_LONG = "queue too long"
    NO_WORKER = "no worker"
    REFUSED = "request refused"
    OTHER_USERS_SERVER = "another user's server"
    WORKER_FAILED = "worker failed"
    OTHER_PROTOCOL = "another protocol version"
    LOCAL_CACHE = "local cache unusable"
    INTERNAL_ERROR = "error in cuKiln"
    # The server works around this fault, so strict mode only warns.
    SHARED_CACHE = "shared cache unusable"


class Error(Exception):
    """The base of cuKiln's errors."""


class ConfigurationError(Error, ValueError):
    """A setting, option or argument is wrong. The user's mistake, so it never falls back."""


class CacheError(Error):
    """The cache could not serve, and strict mode or a missing compiler forbids compiling here."""

    def __init__(self, reason: StrEnum, detail: str) -> None:
        super().__init__(reason, detail)
        self.reason = reason
        self.detail = detail

    def __str__(self) -> str:
        return f"{self.reason}: {self.detail}"


class BoundsError(Error):
    """A bounds check or a precondition failed at launch, or a checked kernel cannot be compiled."""


class NvrtcError(Error):
    """NVRTC did not compile the source. `log` is what it said."""

    @property
    def log(self) -> str:
        return str(self.args[0])


class DamagedEntry(Error):
    """Stored or received bytes are not the entry that they claim to be. Readers take a miss."""


class CannotCache(Exception):
    """No key could hold all that decides a result. This is no fault, and users never see it."""

    def __init__(self, reason: StrEnum, detail: str = "") -> None:
        super().__init__(f"{reason}: {detail}" if detail else reason)
        self.reason = reason
        self.detail = detail


class Fault(NamedTuple):
    """The cache could not answer. Strict mode raises this; otherwise it costs one warning."""

    reason: StrEnum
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

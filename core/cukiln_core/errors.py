"""Every error of cuKiln's own. A mistake in a kernel raises cuda-tile's classes instead."""

from cukiln_core.reasons import Reason


class Error(Exception):
    """The base of cuKiln's errors."""


class ConfigurationError(Error, ValueError):
    """A setting, option or argument is wrong. The user's mistake, so it never falls back."""


class CacheError(Error):
    """The cache could not serve, and strict mode or a missing assembler forbids compiling here."""

    def __init__(self, reason: Reason, detail: str) -> None:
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

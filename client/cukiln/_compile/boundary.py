"""The one boundary between a program and cuKiln's own code.

Whatever goes wrong inside ends in the stock compiler, one warning and a counted reason. So all
that is needed then is imported beforehand, and the rest only inside.
"""

import sys
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

from cukiln import _log
from cukiln._compile.served import Served
from cukiln._faults import Faults
from cukiln._lookups import Fault
from cukiln._run_log import Work, append_to_run_log
from cukiln._settings import Settings
from cukiln_core.errors import Error
from cukiln_core.interrupts import pass_on_interrupt
from cukiln_core.replies import Failure

if TYPE_CHECKING:
    from cukiln._compile.hashing import Hashing
    from cukiln._compile.session import Session
    from cukiln_compilers.toolkit import Toolkit

_Made = TypeVar("_Made")


class Boundary:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._faults = Faults(settings.strict, settings.warns)
        self._starting = threading.Lock()
        self._session: Session | None = None
        self._hashings: dict[str, Hashing] = {}

    def hash_ahead(self, find: "Callable[[], Toolkit | None]") -> None:
        """A new machine then has the compiler's hash by its first launch."""
        with _log.swallowing("beginning to hash a compiler"):
            from cukiln._compile.hashing import hash_ahead

            if hashing := hash_ahead(find(), self._settings):
                self._hashings[hashing.fingerprint] = hashing

    def run(self, ours: Callable[["Session"], _Made], stock: Callable[[], _Made] | None) -> _Made:
        """`stock` is None where nothing else may compile, as for a checked kernel."""
        try:
            return ours(self._open_session())
        except Exception as error:
            pass_on_interrupt(error)
            if not stock or _is_a_verdict(error):
                raise
            _log.swallow(error, "a compile through the cache")
            fault = Fault.of(error)
        try:
            # If the kernel is at fault after all, this raises what cuda-tile raises.
            made = stock()
        except FileNotFoundError as missing:
            pass_on_interrupt(missing)
            raise fault._replace(detail=f"{fault.detail}; and {missing}").as_error() from missing
        self._faults.report(fault, "using the stock compiler")
        return made

    def count(self, served: Served, work: Work) -> Served:
        """Also gives it the reason of any fault that it met along the way."""
        served = served.because(self._faults.take_uncounted())
        use = served.outcome, served.reason, served.cached.key or None
        with _log.swallowing("counting a compile"):
            if self._session:
                self._session.usage.count(*use)
            append_to_run_log(served, work)
        return served

    def close(self) -> None:
        with _log.swallowing("closing the client"):
            for hashing in [*self._hashings.values()]:
                hashing.close()
            if self._session:
                self._session.close()

    def _open_session(self) -> "Session":
        if not self._session:
            from cukiln._compile.session import Session

            with self._starting:
                self._session = self._session or Session(
                    self._settings, self._faults, self._hashings
                )
        return self._session


def _is_a_verdict(error: Exception) -> bool:
    """Whether a compiler or a rule has refused the compile, as opposed to something breaking."""
    if (ct := sys.modules.get("cuda.tile")) and isinstance(error, ct.TileError):
        # In this class the frontend wraps whatever it did not expect, which may be our own fault.
        return type(error) is not ct.TileInternalError
    return isinstance(error, Error | Failure)

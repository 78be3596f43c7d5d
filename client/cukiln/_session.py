"""The long-lived parts that every kind of compile goes through."""

import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

from cukiln._attempt import Attempt, Parts, RunHere
from cukiln._disk import Disk
from cukiln._faults import Faults
from cukiln._local_cache import LocalCache
from cukiln._remote import Remote
from cukiln._settings import Settings
from cukiln._tally import Tally
from cukiln._toolchains import Toolchains, Wish
from cukiln_core.errors import CacheError
from cukiln_core.reasons import Reason
from cukiln_core.requests import BytecodeRequest
from cukiln_worker.compilers.toolkit import Toolkit

if TYPE_CHECKING:
    from cukiln_worker.compilers.tileiras import Assembled

_Made = TypeVar("_Made")


class Session:
    def __init__(self, settings: Settings) -> None:
        self.path_map = settings.path_map
        remote = Remote(settings.url, settings.token, settings.job)
        faults = Faults(settings.strict, settings.warns)
        disk = Disk(settings.cache_dir, settings.cache_bytes) if settings.cache_dir else None
        cache = LocalCache(disk, faults)
        self.parts = Parts(remote, cache, Toolchains(remote, cache), faults, Tally(remote))
        # Also runs at exit, for a client that nobody closes.
        self.close = weakref.finalize(self, _close, self.parts.tally, remote)

    def attempt(self, wish: Wish, timeout: float | None = None) -> Attempt:
        return Attempt(self.parts, wish, timeout)


def following_the_farm(first: Callable[[], _Made], again: Callable[[], _Made]) -> _Made:
    """The toolchain that we remembered may have been replaced. The second try asks the server."""
    try:
        return first()
    except CacheError as fault:
        if fault.reason is not Reason.NO_WORKER:
            raise
    return again()


def assembling(request: BytecodeRequest, timeout: float | None, *link_flags: str) -> RunHere:
    def run(toolkit: Toolkit) -> "Assembled":
        from cukiln_worker.compilers.tileiras import assemble

        return assemble(toolkit, request.bytecode, [*request.flags, *link_flags], timeout)

    return run


def _close(tally: Tally, remote: Remote) -> None:
    tally.send()
    remote.close()

"""The long-lived parts that a client's compiles share. Those for the server are made on demand."""

import os
import weakref
from typing import TYPE_CHECKING

from cukiln._faults import Faults, WaitBudget
from cukiln._local_cache import LocalCache
from cukiln._settings import Settings
from cukiln._tasks import fork_lock
from cukiln._toolchains import Toolchains
from cukiln._usage import UsageReporter, WorkingSet
from cukiln_core import log

if TYPE_CHECKING:
    from cukiln._bundles.recording import Recorder
    from cukiln._farm_toolchains import FarmToolchains
    from cukiln._prefetch import Prefetch
    from cukiln._transport.link import Link
    from cukiln._uploads import Uploads

_sessions: "weakref.WeakSet[Session]" = weakref.WeakSet()


class Session:
    def __init__(self, settings: Settings, faults: Faults) -> None:
        self.settings, self.faults = settings, faults
        self.budget = WaitBudget(settings.wait_seconds)
        self.cache = cache = LocalCache(settings, faults, self.budget)
        self.working_set = used = WorkingSet(settings)
        self.usage = UsageReporter(settings, lambda: self.link, faults, used, cache)
        self.toolchains = Toolchains(settings, lambda: self.farm, cache, faults)
        self.recorder: Recorder | None = None
        if settings.recording_dir:
            from cukiln._bundles import recording

            self.recorder = recording.Recorder(settings.recording_dir)
        self.refused: set[str] = set()  # the kinds of request that are not worth sending again
        self.has_just_missed = False  # if so, the next kernel will probably miss too
        self._link: Link | None = None
        self._prefetch: Prefetch | None = None
        self._farm: FarmToolchains | None = None
        self._uploads: Uploads | None = None
        _sessions.add(self)

    @property
    def link(self) -> "Link":
        with fork_lock:
            if not self._link:
                from cukiln._transport.link import Link

                self._link = Link(self.settings, self.budget)
            return self._link

    @property
    def prefetch(self) -> "Prefetch":
        with fork_lock:
            if not self._prefetch:
                from cukiln._prefetch import Prefetch

                self._prefetch = Prefetch(self.link, self.cache, self.working_set)
            return self._prefetch

    @property
    def farm(self) -> "FarmToolchains":
        with fork_lock:
            if not self._farm:
                from cukiln._farm_toolchains import FarmToolchains

                parts = self.link, self.prefetch, self.cache, self.faults
                self._farm = FarmToolchains(self.settings.url, *parts)
            return self._farm

    @property
    def uploads(self) -> "Uploads":
        with fork_lock:
            if not self._uploads:
                from cukiln._uploads import Uploads

                self._uploads = Uploads(self.link, self.faults, self.budget)
            return self._uploads

    def close(self) -> None:
        """Ends what runs in the background, sends the last statistics, and hangs up."""
        with log.swallowing("closing the client"):
            hashings = self.toolchains.hashings.values()
            for running in filter(None, [*hashings, self._prefetch, self._uploads]):
                running.close()
            try:
                self.usage.close()
            finally:
                if self._link:
                    self._link.close()


def _reset_after_fork() -> None:
    """Makes each session usable in a forked child.

    A child has none of its parent's threads, and must not use its connections or its counts.
    """
    for session in _sessions:
        session.usage.reset()
        session.toolchains.hashings.clear()
        session._uploads = None
        if session._link:
            session._link.reset()


os.register_at_fork(after_in_child=_reset_after_fork)

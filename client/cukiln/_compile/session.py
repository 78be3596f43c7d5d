"""The long-lived parts that every kind of compile goes through."""

import functools
import os
import weakref
from typing import TYPE_CHECKING

from cukiln import _log
from cukiln._budget import WaitBudget
from cukiln._cache.disk import Disk
from cukiln._cache.local_cache import LocalCache
from cukiln._compile.hashing import Hashing
from cukiln._compile.pipeline import Pipeline
from cukiln._compile.prefetch import Prefetch
from cukiln._compile.toolchains import Toolchains
from cukiln._compile.usage import UsageReporter
from cukiln._compile.working_set import WorkingSet
from cukiln._faults import Faults
from cukiln._lookups import Fault
from cukiln._run_log import RECORDING_VARIABLE
from cukiln._settings import Settings
from cukiln._transport.remote import Remote
from cukiln_compilers.files import DeferredMemo
from cukiln_core.reasons import Reason
from cukiln_core.setting_formats import PathMap

if TYPE_CHECKING:
    from cukiln._compile.tuning import TuningRecords
    from cukiln_compilers.paths import FileNames


class Session:
    def __init__(
        self, settings: Settings, faults: Faults, hashings: dict[str, Hashing] | None = None
    ) -> None:
        if settings.cache_dir_problem:
            faults.warn(
                Fault(Reason.LOCAL_CACHE, settings.cache_dir_problem), "going on without it"
            )
        self.budget = budget = WaitBudget()
        self.remote = remote = Remote(settings, budget)
        disk = None
        if settings.cache_dir:
            disk = Disk(settings.cache_dir, settings.cache_bytes, settings.is_cache_private)
        self._settings = settings
        self.faults = faults
        self.cache = LocalCache(disk, faults, budget, settings.bundles)
        self.memo = DeferredMemo(self.cache)
        self.has_bundles = has_bundles = bool(self.cache.bundled_toolchains())
        self.working_set = used = WorkingSet(settings)
        self.usage = UsageReporter(remote, faults, used, bool(settings.job_label), has_bundles)
        self.prefetch = prefetch = Prefetch(remote, self.cache, used, self.usage)
        hashings = {} if hashings is None else hashings
        self.toolchains = Toolchains(remote, self.cache, faults, prefetch.start, hashings)
        recorder = None
        if folder := os.environ.get(RECORDING_VARIABLE):
            from cukiln._compile.recording import Recorder

            recorder = Recorder(folder, self.toolchains)
        parts = remote, self.cache, self.toolchains, faults, budget, prefetch, used
        self.pipeline = Pipeline(*parts, settings.stages_from_server, recorder)
        # Also runs at exit, for a client that nobody closes.
        self.close = weakref.finalize(self, _close, self.memo, prefetch, self.usage, remote)

    @functools.cached_property
    def tuning(self) -> "TuningRecords":
        from cukiln._compile.tuning import TuningRecords

        return TuningRecords(self, self._settings.tuning == "refresh", self._settings.started_at)

    def file_names(self) -> "FileNames":
        """For one compile."""
        from cukiln_compilers.paths import FileNames, is_under_a_debugger

        path_map = self._settings.path_map
        if path_map == PathMap(True) and not self.has_bundles and is_under_a_debugger():
            path_map = PathMap(False)
        return FileNames(path_map)


def _close(memo: DeferredMemo, prefetch: Prefetch, usage: UsageReporter, remote: Remote) -> None:
    prefetch.close()
    try:
        with _log.swallowing("writing the memo"):
            memo.flush()
        usage.close()
    finally:
        remote.close()

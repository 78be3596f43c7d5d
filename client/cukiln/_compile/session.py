"""The long-lived parts that every kind of compile goes through."""

import weakref

from cukiln._budget import WaitBudget
from cukiln._cache.disk import Disk
from cukiln._cache.local_cache import LocalCache
from cukiln._compile.pipeline import Pipeline
from cukiln._compile.toolchains import Toolchains
from cukiln._compile.usage import UsageReporter
from cukiln._faults import Faults
from cukiln._lookups import Fault
from cukiln._settings import Settings
from cukiln._transport.remote import Remote
from cukiln_core.reasons import Reason


class Session:
    def __init__(self, settings: Settings, faults: Faults) -> None:
        if settings.cache_dir_problem:
            faults.warn(
                Fault(Reason.LOCAL_CACHE, settings.cache_dir_problem), "going on without it"
            )
        self.budget = budget = WaitBudget()
        self.remote = remote = Remote(settings.url, settings.token, settings.job_label, budget)
        disk = Disk(settings.cache_dir, settings.cache_bytes) if settings.cache_dir else None
        self.path_map = settings.path_map
        self.faults = faults
        self.cache = LocalCache(disk, faults, budget)
        self.toolchains = Toolchains(remote, self.cache, faults)
        self.pipeline = Pipeline(remote, self.cache, self.toolchains, faults, budget)
        self.usage = UsageReporter(remote, faults, has_job_label=bool(settings.job_label))
        # Also runs at exit, for a client that nobody closes.
        self.close = weakref.finalize(self, _close, self.usage, remote)


def _close(usage: UsageReporter, remote: Remote) -> None:
    try:
        usage.close()
    finally:
        remote.close()

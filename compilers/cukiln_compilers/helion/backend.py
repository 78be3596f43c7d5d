"""The class that HELION_REMOTE_CACHE_BACKEND names. Without cuKiln's hook it does nothing."""

import time

from helion.autotuner.remote_cache import RemoteCacheBackend

from cukiln_compilers.helion import hook
from cukiln_compilers.inductor.entries import Entries, result_of, tuning_result
from cukiln_compilers.inductor.request import InductorRequest

_NAME = "Helion kernel"  # the plug-in is told no name


class Backend(RemoteCacheBackend):  # type: ignore[misc]
    """Answers Helion's lookups and stores its results. Helion makes one for each search."""

    def __init__(self) -> None:
        self._began_at = time.time()

    def get(self, key: str) -> str | None:
        if not (entries := next(iter(hook.attached), None)):
            return None
        return entries.guarded(lambda: _find(entries, key))

    def put(self, key: str, data: str) -> None:
        if entries := next(iter(hook.attached), None):
            made = tuning_result(data, max(0, time.time() - self._began_at))
            entries.guarded(lambda: entries.add(_request(entries, key), made, self._began_at))


def _find(entries: Entries, key: str) -> str | None:
    work = entries.begin(request := _request(entries, key))
    served = entries.find(request)
    return str(result_of(entries.cache.count(served, work))) if served else None


def _request(entries: Entries, key: str) -> InductorRequest:
    return entries.request("tuning result", _NAME, "", key, {})

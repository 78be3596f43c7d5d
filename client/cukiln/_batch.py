"""Has the server work on many compiles at once, for a sweep or for `compile_many`.

Only the requests to the server go to other threads. A miss may have to run the frontend, which is
the program's code, so `serve` itself stays on the program's thread.
"""

from cukiln._serve import Attempt, Lookup, begin, serve
from cukiln._session import Session
from cukiln._tasks import TaskPool
from cukiln_compilers.framework import Compilation, Served
from cukiln_core import log
from cukiln_core.requests import Key


class Batch:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._pool = TaskPool()
        self._attempts: dict[Compilation, Attempt] = {}
        self._lookups: dict[Key, Lookup] = {}
        self._unsent: list[Lookup] = []

    def add(self, compilation: Compilation) -> None:
        attempt = begin(self._session, compilation, is_early=True)
        if not (lookup := attempt.lookup):
            compilation.uncached_request(attempt.selection)  # it reads the program as it is now
        elif self._lookups.setdefault(lookup.key, lookup) is lookup:
            self._unsent.append(lookup)
        self._attempts[compilation] = attempt

    def send(self) -> None:
        unsent, self._unsent = self._unsent, []
        for lookup in unsent:
            with log.swallowing("looking for an entry early"):  # `serve` will meet the same fault
                lookup.look()
            if lookup.fetch:
                self._pool.submit(lookup.fetch.task)

    def serve(self, compilation: Compilation) -> Served:
        attempt = self._attempts.pop(compilation, None) or begin(self._session, compilation)
        if attempt.lookup:
            attempt.lookup = self._lookups.pop(attempt.lookup.key, attempt.lookup)
        return serve(self._session, compilation, attempt)

    def close(self) -> None:
        self._pool.close()
        self._attempts, self._lookups, self._unsent = {}, {}, []

"""Lets a program skip a frontend that no worker can run, through an entry that a program made.

The framework looks for the entry before its frontend runs. After a miss it has the frontend's
output served as usual, and then adds the entry that leads there.
"""

from cukiln._serve import Lookup
from cukiln._session import Session
from cukiln._toolchains import require_shareable
from cukiln_compilers.framework import Query, Selection, Served
from cukiln_core.entries import CachedResult, IntermediateEntry, encode_entry
from cukiln_core.requests import IntermediateKey, Request, key_of
from cukiln_core.values import Json


class FrontendEntry:
    """Implements `FrontendEntry`, whose contract is in cukiln_compilers/framework.py."""

    def __init__(self, session: Session, query: Query) -> None:
        self._session, self._query = session, query
        session.working_set.recognize(query.label)

    def find(self) -> Served | None:
        for selection in self._session.toolchains.selections(self._query.selector):
            require_shareable(selection)
            request = self._query.request(selection)
            lookup = Lookup(self._session, self._query, selection, request)
            lookup.look()
            # It is listed even after a miss, since the next run will find it.
            self._session.working_set.add(lookup.key, "hit")
            # In a cold run each question would only add a round trip. The first hit ends that.
            fetch = None if self._session.has_just_missed else lookup.fetch
            if found := fetch.stored() if fetch else lookup.found:
                return self._recorded(selection, request, found)
        return None

    def add(self, content: bytes, details: Json, seconds: float, served: Served) -> Served:
        session, final = self._session, served.cached.final
        selection = next(session.toolchains.selections(self._query.selector))
        if selection.identity != final.assembly.compiler:
            return served
        request = self._query.request(selection)
        key = IntermediateKey(key_of(request))
        entry = IntermediateEntry(key, request.assembly, final.key, seconds, content, details)
        encoded = encode_entry(entry)
        session.cache.store(CachedResult(entry, final, {key: encoded}))
        is_on_server = served.outcome != "fallback" and not selection.is_bundled
        if session.settings.uploads and selection.has_server and is_on_server:
            session.uploads.add_frontend_entry(request, encoded, seconds)
        cached = CachedResult(entry, final, {key: encoded, **served.cached.encoded})
        return self._recorded(selection, request, served._replace(cached=cached))

    def _recorded(self, selection: Selection, request: Request, served: Served) -> Served:
        if recorder := self._session.recorder:
            recorder.add(self._query, selection, request, request, served.cached)
        return served._replace(second_key=served.cached.final.key)

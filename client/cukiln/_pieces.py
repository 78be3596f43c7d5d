"""Stores and finds the pieces of a large output. Each is an entry, and none is a compile."""

from cukiln._serve import find
from cukiln._session import Session
from cukiln_compilers.framework import Query
from cukiln_core.entries import CachedResult, OutputEntry, encode_entry
from cukiln_core.requests import FinalKey, key_of


class Pieces:
    """Implements `Pieces`, whose contract is in cukiln_compilers/framework.py."""

    def __init__(self, session: Session) -> None:
        self._session = session

    def find(self, query: Query) -> bytes | None:
        if not (found := find(self._session, query)):
            return None
        self._session.usage.count_also_used(found.cached.key)
        return found.cached.final.main_output

    def add(self, query: Query, content: bytes, seconds: float) -> None:
        session, selection = self._session, self._session.toolchains.select(query.selector)
        key = FinalKey(key_of(request := query.request(selection)))
        entry = OutputEntry(key, request.assembly, [], "", round(seconds, 3), {"output": content})
        cached = CachedResult(None, entry, {key: encode_entry(entry)})
        session.cache.store(cached)
        if session.recorder:
            session.recorder.add(query, selection, None, request, cached)
        if session.settings.uploads and selection.has_server:
            session.uploads.add_piece(request, cached.to_bytes())
            session.usage.count_also_used(key)

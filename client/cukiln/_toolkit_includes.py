"""Finds what each of a compiler's own headers includes, even on a machine that lacks them."""

from cukiln._faults import Waiting
from cukiln._session import Session
from cukiln_compilers.framework import Selection
from cukiln_core.errors import Fault, Reason
from cukiln_core.values import Json


def toolkit_includes(session: Session, selection: Selection) -> Json:
    """Gives the index of a compiler's own headers.

    Gives None if neither this machine, a bundle nor the server knows. May raise CacheError.
    """
    identity, cache = selection.identity, session.cache
    index = cache.metadata("toolkit includes", identity)
    if index is None and not selection.own:
        index = cache.bundled_toolkit_includes(identity)
    if index is None and (index := _find(session, selection)) is not None:
        cache.set_metadata(index, "toolkit includes", identity)
    if index is not None and session.recorder:
        session.recorder.add_toolkit_includes(identity, index)
    return index


def _find(session: Session, selection: Selection) -> Json:
    if selection.own:
        return selection.selector.compiler.toolkit_includes(selection.own.toolkit)
    if selection.is_bundled:
        return None
    path, link = f"/v1/toolkit-includes/{selection.identity}", session.link
    said = link.ask(lambda api: dict(api.call(path)), Waiting.of(bool(link.outage)))
    if not isinstance(said, Fault):
        return said
    if said.reason is not Reason.REFUSED:  # as it is if no worker has published them
        selection.require_own(said)
    return None

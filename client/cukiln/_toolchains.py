"""Picks the assembler for a compile: this machine's if it has one, else the farm's newest."""

import os
import time
from typing import NamedTuple

from cukiln._local_cache import LocalCache
from cukiln._remote import Remote
from cukiln_core.errors import CacheError
from cukiln_core.toolchains import Toolchain
from cukiln_worker.compilers.toolkit import PATH_VARIABLE, Toolkit, find_toolkit

# How long the server's answer is used without asking again, unless the server is away.
ANSWER_SECONDS = 300
# In each note's name, so that releases which describe a toolchain differently can share a folder.
_LAYOUT = ",".join(Toolchain._fields)


class OwnAssembler(NamedTuple):
    toolkit: Toolkit
    stamp: str
    identity: str


class Toolchains:
    def __init__(self, remote: Remote, cache: LocalCache) -> None:
        self._remote = remote
        self._cache = cache
        self._found: dict[str | None, OwnAssembler] = {}

    def own_assembler(self) -> OwnAssembler | None:
        """Looks at the files every time, so a swapped assembler is never taken for the old one."""
        named = os.environ.get(PATH_VARIABLE)
        if (own := self._found.get(named)) and own.toolkit.stamp() == own.stamp:
            return own
        if not (toolkit := find_toolkit()):
            return None
        stamp = toolkit.stamp()
        if not (identity := self._cache.note("identity", stamp)):
            self._cache.remember(identity := toolkit.identity(), "identity", stamp)
        self._found[named] = OwnAssembler(toolkit, stamp, identity)
        return self._found[named]

    def of_farm(self, frontend: str | None, own: OwnAssembler | None, insist: bool) -> Toolchain:
        """Raises CacheError if the server has never named a fitting one, and cannot now."""
        topic = "farm", _LAYOUT, self._remote.url, frontend, own and own.identity
        asked_at, known = self._cache.note(*topic) or (0, None)
        if known and 0 <= time.time() - asked_at < ANSWER_SECONDS:
            return Toolchain(*known)
        try:
            with self._remote.reach(insist and not known) as api:
                toolchain = api.toolchain(frontend, own and own.identity)
        except CacheError:
            if known:
                return Toolchain(*known)
            raise
        self._cache.remember([time.time(), toolchain], *topic)
        return toolchain

    def forget_farm(self, frontend: str | None, own: OwnAssembler | None) -> None:
        """Makes the next compile ask again, though the old answer still serves in an outage."""
        topic = "farm", _LAYOUT, self._remote.url, frontend, own and own.identity
        if note := self._cache.note(*topic):
            self._cache.remember([0, note[1]], *topic)

    def of_this_machine(self, frontend: str, own: OwnAssembler) -> Toolchain:
        """Raises Failure if the assembler does not work."""
        from cukiln_worker.compilers.tileiras import describe_toolchain

        if not (known := self._cache.note("own", _LAYOUT, frontend, own.identity)):
            known = describe_toolchain(own.toolkit, own.identity)
            self._cache.remember(known, "own", _LAYOUT, frontend, own.identity)
        return Toolchain(*known)

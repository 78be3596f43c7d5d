"""Picks the compiler for a request: this machine's if it has one, else the farm's newest."""

import contextlib
import os
import time
from typing import Literal, NamedTuple

from cukiln._api import Api
from cukiln._local_cache import LocalCache
from cukiln._remote import Remote
from cukiln_core.errors import CacheError
from cukiln_core.toolchains import ANY, Toolchain, choose_toolchain
from cukiln_core.values import from_members
from cukiln_worker.compilers.toolkit import PATH_VARIABLE, Toolkit, find_toolkit

# How long the server's answer is used without asking again, unless the server is away.
# A purge takes as long to arrive.
ANSWER_SECONDS = 300


class Wish(NamedTuple):
    compiler: Literal["assembler", "nvrtc"] = "assembler"
    frontend: str | None = None

    @property
    def program(self) -> str:
        return "NVRTC" if self.compiler == "nvrtc" else "tileiras"


class OwnCompiler(NamedTuple):
    toolkit: Toolkit
    stamp: str
    identity: str


class Toolchains:
    def __init__(self, remote: Remote, cache: LocalCache) -> None:
        self._remote = remote
        self._cache = cache
        self._found: dict[tuple[str, str | None], OwnCompiler] = {}

    def own(self, wish: Wish) -> OwnCompiler | None:
        """Looks at the files every time, so a swapped compiler is never taken for the old one."""
        which = wish.compiler, os.environ.get(PATH_VARIABLE)
        if (own := self._found.get(which)) and own.toolkit.stamp() == own.stamp:
            return own
        if not (toolkit := _find(wish)):
            return None
        stamp = toolkit.stamp()
        identity = self._cache.note("identity", stamp) or self._identify(toolkit, stamp)
        self._found[which] = OwnCompiler(toolkit, stamp, identity)
        return self._found[which]

    def of_farm(self, wish: Wish, own: OwnCompiler | None, insist: bool) -> Toolchain:
        """Raises CacheError if the server has never named a fitting one, and cannot now."""
        asked_at, noted = self._cache.note(*self._topic(wish, own)) or (0, None)
        known = from_members(Toolchain, noted) if noted else None
        if known and 0 <= time.time() - asked_at < ANSWER_SECONDS:
            return known
        known = self._imported(wish, own, after=asked_at) or known
        try:
            with self._remote.reach(insist and not known) as api:
                wished = {"frontend": wish.frontend, wish.compiler: own.identity if own else ANY}
                toolchain, epoch = api.toolchain(wished, wish.program)
                is_current = self._follow_purges(api, epoch)
        except CacheError:
            if known:
                return known
            raise
        # While a purged entry is still on disk, the next process must ask too.
        asked_at = time.time() if is_current else 0
        self._cache.remember([asked_at, toolchain._asdict()], *self._topic(wish, own))
        return toolchain

    def forget_farm(self, wish: Wish, own: OwnCompiler | None) -> None:
        """Makes the next compile ask again, though the old answer still serves in an outage."""
        if note := self._cache.note(*self._topic(wish, own)):
            self._cache.remember([0, note[1]], *self._topic(wish, own))

    def of_this_machine(self, frontend: str, own: OwnCompiler) -> Toolchain:
        """Raises Failure if the assembler does not work."""
        from cukiln_worker.compilers.cutile.probing import describe_toolchain

        if not (known := self._cache.note("own", frontend, own.identity)):
            known = describe_toolchain(own.toolkit, own.identity)._asdict()
            self._cache.remember(known, "own", frontend, own.identity)
        return from_members(Toolchain, known)

    def _identify(self, toolkit: Toolkit, stamp: str) -> str:
        # A server's word counts only for that server.
        topic = "identity", stamp, self._remote.url
        if not (identity := self._cache.note(*topic)) and self._remote.url:
            with contextlib.suppress(CacheError), self._remote.reach() as api:
                if identity := api.identity(stamp):
                    self._cache.remember(identity, *topic)
        if identity:
            return str(identity)
        from cukiln._ahead import map_ahead

        with self._cache.turn_to_make(stamp):
            if not (identity := self._cache.note("identity", stamp)):
                self._cache.remember(identity := toolkit.identity(map_ahead), "identity", stamp)
        return str(identity)

    def _imported(self, wish: Wish, own: OwnCompiler | None, after: float) -> Toolchain | None:
        """From the latest bundle that has a fitting one, if that came after the given time."""
        identity = own.identity if own else ANY
        compilers = (ANY, identity) if wish.compiler == "nvrtc" else (identity, None)
        for imported_at, offered in self._cache.imported_toolchains():
            if imported_at > after and (
                fit := choose_toolchain(offered, wish.frontend, *compilers)
            ):
                return fit
        return None

    def _follow_purges(self, api: Api, epoch: str) -> bool:
        seen = self._cache.note("purges", self._remote.url) or ""
        if epoch and epoch != seen:
            keys, epoch = api.purged_since(seen)
            if not self._cache.purge(keys):
                return False
            self._cache.remember(epoch, "purges", self._remote.url)
        return True

    def _topic(self, wish: Wish, own: OwnCompiler | None) -> tuple[str | None, ...]:
        return "farm", self._remote.url, *wish, own and own.identity


def _find(wish: Wish) -> Toolkit | None:
    if wish.compiler == "assembler":
        return find_toolkit()
    from cukiln_worker.compilers.nvrtc.install import find_nvrtc

    return find_nvrtc()

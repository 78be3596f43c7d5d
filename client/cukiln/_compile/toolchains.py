"""Picks the compiler for a request: this machine's if it has one, else the farm's newest."""

import os
import time
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from cukiln._cache.local_cache import LocalCache
from cukiln._faults import Faults
from cukiln._lookups import Fault
from cukiln._tasks import map_ahead
from cukiln._transport.api import Api
from cukiln._transport.remote import Remote
from cukiln_compilers.compiler import Compiler
from cukiln_compilers.toolkit import Toolkit
from cukiln_core.mode import CodegenMode
from cukiln_core.reasons import Reason
from cukiln_core.requests import Assembly
from cukiln_core.toolchains import ANY, Toolchain, choose_toolchain

# How long the server's toolchain is used without asking again, unless the server is away.
# A purge takes as long to arrive.
TOOLCHAIN_TTL_SECONDS = 300
# A fault that took this long is told to the program, even if no kernel needs the server.
_NOTICEABLE_SECONDS = 1.0

_Said = TypeVar("_Said")


class Selector(NamedTuple):
    compiler: Compiler[Any]  # the one that makes the machine code
    frontend: str | None = None


class OwnCompiler(NamedTuple):
    toolkit: Toolkit
    fingerprint: str
    identity: str

    def is_unchanged(self) -> bool:
        return self.toolkit.fingerprint() == self.fingerprint


class Selection(NamedTuple):
    """The compilers for one compile. At least one of the two is there."""

    selector: Selector
    own: OwnCompiler | None
    server: Toolchain | Fault

    @property
    def identity(self) -> str:
        if self.own:
            return self.own.identity
        assert isinstance(self.server, Toolchain)
        return self.server.compilers[self.selector.compiler.stage]

    def assembly(self, target: str, mode: CodegenMode, memcheck: bool = False) -> Assembly:
        return Assembly(self.identity, target, mode, memcheck, self._host())

    def _host(self) -> str:
        """A compiler that puts code for a CPU in the cubin takes its own, unless it is told."""
        if self.own or isinstance(self.server, Fault) or not self.selector.compiler.targets_a_cpu:
            return ""
        import platform

        return "" if platform.machine() == (self.server.host or "x86_64") else platform.machine()


class Toolchains:
    def __init__(self, remote: Remote, cache: LocalCache, faults: Faults) -> None:
        self._remote = remote
        self._cache = cache
        self._faults = faults
        self._found: dict[tuple[str | None, ...], OwnCompiler] = {}

    def own(self, selector: Selector) -> OwnCompiler | None:
        """Looks at the files every time, so a swapped compiler is never taken for the old one."""
        which = selector.compiler.stage, *map(os.environ.get, selector.compiler.chosen_by)
        if (own := self._found.get(which)) and own.is_unchanged():
            return own
        if not (toolkit := selector.compiler.find()):
            return None
        fingerprint = toolkit.fingerprint()
        identity = self._cache.metadata("identity", fingerprint) or self._identify(
            toolkit, fingerprint
        )
        self._found[which] = OwnCompiler(toolkit, fingerprint, identity)
        return self._found[which]

    def of_server(
        self, selector: Selector, own: OwnCompiler | None, bypass_breaker: bool
    ) -> Toolchain | Fault:
        """A Fault if the server has never named a fitting one, and cannot now."""
        topic = self._topic(selector, own)
        asked_at, kept = self._cache.metadata(*topic) or (0, None)
        known = Toolchain.from_json(kept) if kept else None
        if known and 0 <= time.time() - asked_at < TOOLCHAIN_TTL_SECONDS:
            return known
        if self._remote.url:
            known = self._imported(selector, own, after=asked_at) or known

        def ask(api: Api) -> Toolchain:
            wanted = {"frontend": selector.frontend, **_required(selector, own)}
            toolchain, epoch = api.toolchain(wanted, selector.compiler.program)
            # While a purged entry is still on disk, the next process must ask too.
            asked_at = time.time() if self._follow_purges(api, epoch) else 0
            self._cache.set_metadata([asked_at, toolchain.to_json()], *topic)
            return toolchain

        said = self._ask(ask, bypass_breaker and not known)
        if isinstance(said, Fault) and known and said.reason is not Reason.LOCAL_CACHE:
            return known
        return said

    def forget_servers(self, selector: Selector, own: OwnCompiler | None) -> None:
        """Makes the next compile ask again, though the old toolchain still serves in an outage."""
        if kept := self._cache.metadata(*self._topic(selector, own)):
            self._cache.set_metadata([0, kept[1]], *self._topic(selector, own))

    def of_this_machine(self, frontend: str, own: OwnCompiler) -> Toolchain:
        """Raises Failure if the assembler does not work."""
        from cukiln_compilers.cutile.adapter.probing import describe_toolchain

        if not (known := self._cache.metadata("own", frontend, own.identity)):
            known = describe_toolchain(own.toolkit, own.identity).to_json()
            self._cache.set_metadata(known, "own", frontend, own.identity)
        return Toolchain.from_json(known)

    def _ask(self, question: Callable[[Api], _Said], bypass_breaker: bool = False) -> _Said | Fault:
        started = time.monotonic()
        said = self._remote.ask(question, bypass_breaker)
        is_noticeable = time.monotonic() - started > _NOTICEABLE_SECONDS
        if isinstance(said, Fault) and is_noticeable and not bypass_breaker:
            self._faults.warn(said, "going on without it")
        return said

    def _identify(self, toolkit: Toolkit, fingerprint: str) -> str:
        # A server's word counts only for that server.
        topic = "identity", fingerprint, self._remote.url
        if identity := self._cache.metadata(*topic):
            return str(identity)
        if isinstance(identity := self._ask(lambda api: api.identity(fingerprint)), str):
            self._cache.set_metadata(identity, *topic)
            return identity
        with self._cache.lock(fingerprint):
            if not (identity := self._cache.metadata("identity", fingerprint)):
                self._cache.set_metadata(
                    identity := toolkit.identity(map_ahead), "identity", fingerprint
                )
        return str(identity)

    def _imported(
        self, selector: Selector, own: OwnCompiler | None, after: float
    ) -> Toolchain | None:
        """From the latest bundle that has a fitting one, if that came after the given time."""
        for imported_at, offered in self._cache.imported_toolchains():
            fit = choose_toolchain(offered, selector.frontend, _required(selector, own))
            if fit and imported_at > after:
                return fit
        return None

    def _follow_purges(self, api: Api, epoch: str) -> bool:
        seen = self._cache.metadata("purges", self._remote.url) or ""
        if epoch and epoch != seen:
            keys, epoch = api.purged_since(seen)
            if not self._cache.purge(keys):
                return False
            self._cache.set_metadata(epoch, "purges", self._remote.url)
        return True

    def _topic(self, selector: Selector, own: OwnCompiler | None) -> tuple[str | None, ...]:
        stage = selector.compiler.stage
        return "farm", self._remote.url, stage, selector.frontend, own and own.identity


def _required(selector: Selector, own: OwnCompiler | None) -> dict[str, str]:
    return {selector.compiler.stage: own.identity if own else ANY}

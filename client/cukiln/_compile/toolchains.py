"""Picks the compiler for a request: this machine's if it has one, else the farm's newest."""

import os
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Literal, NamedTuple, TypeVar

from cukiln._cache.local_cache import LocalCache
from cukiln._faults import Faults
from cukiln._lookups import Fault
from cukiln._tasks import map_ahead
from cukiln._transport.api import Api
from cukiln._transport.remote import Remote
from cukiln_core.mode import CodegenMode
from cukiln_core.reasons import Reason
from cukiln_core.requests import Assembly
from cukiln_core.toolchains import ANY, Toolchain, choose_toolchain
from cukiln_core.values import from_members
from cukiln_worker.compilers.toolkit import PATH_VARIABLE, Toolkit, find_toolkit

if TYPE_CHECKING:
    from cukiln_worker.compilers.nvrtc.toolkit_includes import Index

# How long the server's answer is used without asking again, unless the server is away.
# A purge takes as long to arrive.
ANSWER_SECONDS = 300
# A fault that took this long is told to the program, even if no kernel needs the server.
_NOTICEABLE_SECONDS = 1.0

_Said = TypeVar("_Said")


class Selector(NamedTuple):
    compiler: Literal["assembler", "nvrtc"] = "assembler"
    frontend: str | None = None

    @property
    def program(self) -> str:
        return "NVRTC" if self.compiler == "nvrtc" else "tileiras"


class OwnCompiler(NamedTuple):
    toolkit: Toolkit
    stamp: str
    identity: str

    def is_unchanged(self) -> bool:
        return self.toolkit.stamp() == self.stamp


class Selection(NamedTuple):
    """The compilers for one compile. At least one of the two is there."""

    selector: Selector
    own: OwnCompiler | None
    farm: Toolchain | Fault

    @property
    def identity(self) -> str:
        return self.own.identity if self.own else str(getattr(self.farm, self.selector.compiler))

    def assembly(self, target: str, mode: CodegenMode, memcheck: bool = False) -> Assembly:
        return Assembly(self.identity, target, mode, memcheck, self._host())

    def _host(self) -> str:
        """tileiras puts code for a CPU in the cubin, and takes its own unless it is told."""
        if self.own or isinstance(self.farm, Fault) or self.selector.compiler != "assembler":
            return ""
        import platform

        return "" if platform.machine() == (self.farm.host or "x86_64") else platform.machine()


class Toolchains:
    def __init__(self, remote: Remote, cache: LocalCache, faults: Faults) -> None:
        self._remote = remote
        self._cache = cache
        self._faults = faults
        self._found: dict[tuple[str, str | None], OwnCompiler] = {}

    def own(self, selector: Selector) -> OwnCompiler | None:
        """Looks at the files every time, so a swapped compiler is never taken for the old one."""
        which = selector.compiler, os.environ.get(PATH_VARIABLE)
        if (own := self._found.get(which)) and own.is_unchanged():
            return own
        if not (toolkit := _find(selector)):
            return None
        stamp = toolkit.stamp()
        identity = self._cache.note("identity", stamp) or self._identify(toolkit, stamp)
        self._found[which] = OwnCompiler(toolkit, stamp, identity)
        return self._found[which]

    def of_farm(
        self, selector: Selector, own: OwnCompiler | None, patient: bool
    ) -> Toolchain | Fault:
        """A Fault if the server has never named a fitting one, and cannot now."""
        topic = self._topic(selector, own)
        asked_at, noted = self._cache.note(*topic) or (0, None)
        known = from_members(Toolchain, noted) if noted else None
        if known and 0 <= time.time() - asked_at < ANSWER_SECONDS:
            return known
        if self._remote.url:
            known = self._imported(selector, own, after=asked_at) or known

        def ask(api: Api) -> Toolchain:
            wanted = {
                "frontend": selector.frontend,
                selector.compiler: own.identity if own else ANY,
            }
            toolchain, epoch = api.toolchain(wanted, selector.program)
            # While a purged entry is still on disk, the next process must ask too.
            asked_at = time.time() if self._follow_purges(api, epoch) else 0
            self._cache.remember([asked_at, toolchain._asdict()], *topic)
            return toolchain

        said = self._ask(ask, patient and not known)
        if isinstance(said, Fault) and known and said.reason is not Reason.LOCAL_CACHE:
            return known
        return said

    def forget_farm(self, selector: Selector, own: OwnCompiler | None) -> None:
        """Makes the next compile ask again, though the old answer still serves in an outage."""
        if note := self._cache.note(*self._topic(selector, own)):
            self._cache.remember([0, note[1]], *self._topic(selector, own))

    def of_this_machine(self, frontend: str, own: OwnCompiler) -> Toolchain:
        """Raises Failure if the assembler does not work."""
        from cukiln_worker.compilers.cutile.probing import describe_toolchain

        if not (known := self._cache.note("own", frontend, own.identity)):
            known = describe_toolchain(own.toolkit, own.identity)._asdict()
            self._cache.remember(known, "own", frontend, own.identity)
        return from_members(Toolchain, known)

    def toolkit_includes(self, selection: Selection) -> "Index":
        """Of NVRTC's headers. Empty if this machine has none, and no server tells."""
        from cukiln_worker.compilers.nvrtc.toolkit_includes import index_toolkit

        topic = "toolkit includes", selection.identity
        if (index := self._cache.note(*topic)) is None:
            if selection.own:
                index = index_toolkit(selection.own.toolkit)
            else:
                patient = not self._remote.outage  # a bundle serves without it
                index = self._ask(lambda api: api.toolkit_includes(selection.identity), patient)
            if isinstance(index, Fault):
                return {}
            self._cache.remember(index, *topic)
        return dict(index)

    def _ask(self, question: Callable[[Api], _Said], patient: bool = False) -> _Said | Fault:
        started = time.monotonic()
        said = self._remote.ask(question, patient)
        is_noticeable = time.monotonic() - started > _NOTICEABLE_SECONDS
        if isinstance(said, Fault) and is_noticeable and not patient:
            self._faults.warn(said, "going on without it")
        return said

    def _identify(self, toolkit: Toolkit, stamp: str) -> str:
        # A server's word counts only for that server.
        topic = "identity", stamp, self._remote.url
        if identity := self._cache.note(*topic):
            return str(identity)
        if isinstance(identity := self._ask(lambda api: api.identity(stamp)), str):
            self._cache.remember(identity, *topic)
            return identity
        with self._cache.lock(stamp):
            if not (identity := self._cache.note("identity", stamp)):
                self._cache.remember(identity := toolkit.identity(map_ahead), "identity", stamp)
        return str(identity)

    def _imported(
        self, selector: Selector, own: OwnCompiler | None, after: float
    ) -> Toolchain | None:
        """From the latest bundle that has a fitting one, if that came after the given time."""
        identity = own.identity if own else ANY
        compilers = (ANY, identity) if selector.compiler == "nvrtc" else (identity, None)
        for imported_at, offered in self._cache.imported_toolchains():
            if imported_at > after and (
                fit := choose_toolchain(offered, selector.frontend, *compilers)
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

    def _topic(self, selector: Selector, own: OwnCompiler | None) -> tuple[str | None, ...]:
        return "farm", self._remote.url, *selector, own and own.identity


def _find(selector: Selector) -> Toolkit | None:
    if selector.compiler == "assembler":
        return find_toolkit()
    from cukiln_worker.compilers.nvrtc.install import find_nvrtc

    return find_nvrtc()

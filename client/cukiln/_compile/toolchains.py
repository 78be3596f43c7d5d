"""Picks the compiler for a request: this machine's if it has one, else the farm's newest."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from cukiln._cache.local_cache import LocalCache
from cukiln._compile.hashing import Hashing
from cukiln._compile.installing import choose_on_server
from cukiln._compile.selection import OwnCompiler, Selector
from cukiln._faults import Faults
from cukiln._lookups import Fault
from cukiln._transport.api import Api, Offer
from cukiln._transport.remote import Remote
from cukiln_compilers.toolkit import Toolkit
from cukiln_compilers.variables import is_named_in, unknown_variables
from cukiln_core.reasons import Reason
from cukiln_core.toolchains import Toolchain, choose_toolchain

# How long the server's toolchain is used without asking again, unless the server is away.
# A purge takes as long to arrive.
TOOLCHAIN_TTL_SECONDS = 300
# A fault that took this long is told to the program, even if no kernel needs the server.
_NOTICEABLE_SECONDS = 1.0
_EARLY_OFFER_SECONDS = 5
_REFUSED = -1  # in place of the time of asking, once a compile has found no worker
_NOT_HIDDEN = (Reason.LOCAL_CACHE, Reason.NOT_INSTALLED)  # by a toolchain that is known

_Said = TypeVar("_Said")


class Toolchains:
    def __init__(
        self,
        remote: Remote,
        cache: LocalCache,
        faults: Faults,
        before_asking: Callable[[], None],
        hashings: dict[str, Hashing],
    ) -> None:
        """`hashings` are those begun ahead of need, by fingerprint."""
        self._before_asking = before_asking
        self._hashings = hashings
        self._early_offer: tuple[float, Offer] | None = None
        self._remote = remote
        self._cache = cache
        self._faults = faults
        self._found: dict[tuple[str | None, ...], OwnCompiler] = {}
        self._asked_for: set[str] = set()  # the identities that workers were asked to install

    def own(self, selector: Selector) -> OwnCompiler | None:
        """Looks at the files every time, so a swapped compiler is never taken for the old one."""
        which = selector.compiler.stage, *map(os.environ.get, selector.compiler.chosen_by)
        which += tuple(selector.toolkit.files) if selector.toolkit else ()
        unknown = unknown_variables() if selector.compiler.unkeyed_variables else []
        which += tuple(unknown)
        if (own := self._found.get(which)) and own.is_unchanged():
            return own
        if not (toolkit := selector.toolkit or selector.compiler.find()):
            return None
        fingerprint = toolkit.fingerprint()
        identity = self._identify(selector, toolkit, fingerprint)
        read = [name for name in unknown if self._may_read(toolkit, identity, name)]
        self._found[which] = OwnCompiler(toolkit, fingerprint, identity, read)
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
        known = known or next(self.of_bundles(selector, own), None)
        # Entries outlive their workers, so a compiler is asked for only once a compile needs it.
        is_needed = asked_at == _REFUSED

        offered_at, offer = self._early_offer or (0, None)
        self._early_offer = None
        is_fresh = 0 <= time.time() - offered_at < _EARLY_OFFER_SECONDS

        def ask(api: Api) -> Toolchain:
            wanted = selector.frontend, selector.required(own)
            if own and offer and is_fresh and (toolchain := choose_toolchain(offer.live, *wanted)):
                asked_at, epoch = offered_at, offer.purge_epoch
            else:
                toolchain, epoch = choose_on_server(api, selector, own, is_needed, bypass_breaker)
                asked_at = time.time()
            # While a purged entry is still on disk, the next process must ask too.
            asked_at = asked_at if self._follow_purges(api, epoch) else 0
            self._cache.set_metadata([asked_at, toolchain.to_json()], *topic)
            return toolchain

        said = self._ask(ask, bypass_breaker and (is_needed or not known))
        if isinstance(said, Fault) and known and said.reason not in _NOT_HIDDEN:
            return known
        return said

    def of_bundles(self, selector: Selector, own: OwnCompiler | None) -> Iterator[Toolchain]:
        """Every one that fits, bundle by bundle, the best first."""
        fits: list[Toolchain] = []
        wanted = selector.frontend, selector.required(own)
        for offered in self._cache.bundled_toolchains():
            while fit := choose_toolchain((each for each in offered if each not in fits), *wanted):
                fits.append(fit)
        return iter(fits)

    def without_own(self, selector: Selector, bypass_breaker: bool) -> Toolchain | Fault:
        """The one that a frontend should write for, when this machine's compiler is not used."""
        if self._cache.has_bundles_in_place and (
            fit := next(self.of_bundles(selector, None), None)
        ):
            return fit
        return self.of_server(selector, None, bypass_breaker)

    def forget_servers(self, selector: Selector, own: OwnCompiler | None) -> None:
        """Makes the next compile ask again, though the old toolchain still serves in an outage."""
        if kept := self._cache.metadata(*self._topic(selector, own)):
            self._cache.set_metadata([_REFUSED, kept[1]], *self._topic(selector, own))
        # There may be no next compile, and a compiler that was evicted must still come back.
        if own and own.identity not in self._asked_for:
            self._asked_for.add(own.identity)
            self._ask(lambda api: choose_on_server(api, selector, own, True, waits=False))

    def of_this_machine(self, frontend: str, own: OwnCompiler) -> Toolchain:
        """Raises Failure if the assembler does not work."""
        from cukiln_compilers.cutile.adapter.probing import describe_toolchain

        if own.toolkit.picker:
            return describe_toolchain(own.toolkit, own.identity)
        if not (known := self._cache.metadata("own", frontend, own.identity)):
            known = describe_toolchain(own.toolkit, own.identity).to_json()
            self._cache.set_metadata(known, "own", frontend, own.identity)
        return Toolchain.from_json(known)

    def _may_read(self, toolkit: Toolkit, identity: str, variable: str) -> bool:
        if (known := self._cache.metadata("reads", identity, variable)) is None:
            known = is_named_in(variable, toolkit.files)
            self._cache.set_metadata(known, "reads", identity, variable)
        return bool(known)

    def _ask(self, question: Callable[[Api], _Said], bypass_breaker: bool = False) -> _Said | Fault:
        self._before_asking()
        started = time.monotonic()
        said = self._remote.ask(question, bypass_breaker)
        is_noticeable = time.monotonic() - started > _NOTICEABLE_SECONDS
        if isinstance(said, Fault) and is_noticeable and not bypass_breaker:
            self._faults.warn(said, "going on without it")
        return said

    def _identify(self, selector: Selector, toolkit: Toolkit, fingerprint: str) -> str:
        hashing = self._hashings.pop(fingerprint, None)
        if identity := self._cache.identity(fingerprint, self._remote.url):
            return identity
        if not (hashing and hashing.process == os.getpid()):
            hashing = Hashing(toolkit, fingerprint)
        with contextlib.closing(hashing):
            if identity := self._ask_while_hashing(selector, fingerprint):
                # A server's word counts only for that server.
                self._cache.set_metadata(identity, "identity", fingerprint, self._remote.url)
                return identity
            self._cache.set_metadata(identity := hashing.result(), "identity", fingerprint)
        return identity

    def _ask_while_hashing(self, selector: Selector, fingerprint: str) -> str | None:
        """Gives the identity if a worker has these very files. Keeps the offer for `of_server`."""
        if self._cache.bundled_toolchains():  # what a bundle holds waits for no server
            return None
        query = {"frontend": selector.frontend, "fingerprint": fingerprint}
        if isinstance(offer := self._ask(lambda api: api.toolchains(query)), Fault):
            return None
        self._early_offer = time.time(), offer
        return offer.identity

    def _follow_purges(self, api: Api, epoch: str) -> bool:
        seen = self._cache.metadata("purges", self._remote.url) or ""
        if epoch and epoch != seen:
            if seen or not self._cache.is_empty():  # which spares a new machine a round trip
                keys, epoch = api.purged_since(seen, self._cache.keys)
                if not self._cache.purge(keys):
                    return False
            self._cache.set_metadata(epoch, "purges", self._remote.url)
        return True

    def _topic(self, selector: Selector, own: OwnCompiler | None) -> tuple[str | None, ...]:
        stage = selector.compiler.stage
        return "farm", self._remote.url, stage, selector.frontend, own and own.identity

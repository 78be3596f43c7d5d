"""Asks the server for a toolchain, and has a worker install this machine's if none has it."""

import time
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from cukiln._faults import Faults, Waiting
from cukiln._local_cache import LocalCache
from cukiln._prefetch import Prefetch
from cukiln._transport.api import Api, Offer
from cukiln._transport.link import Link
from cukiln_compilers.framework import OwnCompiler, Selector
from cukiln_core.errors import CacheError, Fault, Reason
from cukiln_core.retries import retry
from cukiln_core.toolchains import Toolchain, choose_toolchain

_INSTALL_SECONDS = 300
# A fault that took this long is told to the program, even if no kernel needs the server.
_NOTICEABLE_SECONDS = 1.0
_EARLY_OFFER_SECONDS = 5

_Said = TypeVar("_Said")


class MissingCompiler(NamedTuple):
    """The server's answer that no worker has had the compiler."""

    detail: str
    is_coming: bool = False  # one is installing it


class _Installing(CacheError):
    pass


class FarmToolchains:
    def __init__(
        self, url: str | None, link: Link, prefetch: Prefetch, cache: LocalCache, faults: Faults
    ) -> None:
        self._url, self._link, self._prefetch = url, link, prefetch
        self._cache, self._faults = cache, faults
        self._early_offer: tuple[float, Offer] | None = None
        self._asked_for: set[str] = set()  # the identities that workers were asked to install
        self._packages: dict[str, dict[str, str] | None] = {}  # by fingerprint; slow to find

    def identity_of(self, selector: Selector, fingerprint: str) -> str | None:
        """Gives the identity if a worker has these very files. The reply serves `choose` too."""
        query = {"frontend": selector.frontend, "fingerprint": fingerprint}
        if isinstance(offer := self._ask(lambda api: api.toolchains(query)), Fault):
            return None
        self._early_offer = time.time(), offer
        return offer.identity

    def choose(
        self,
        selector: Selector,
        own: OwnCompiler | None,
        needs_worker: bool,
        waiting: Waiting,
        remember: Callable[[Toolchain | MissingCompiler, float], None],
    ) -> Toolchain | Fault:
        """Asks the server for a toolchain, and applies its purges.

        `remember` gets even an answer that comes too late.
        """
        offered_at, offer = self._early_offer or (0, None)
        self._early_offer = None
        is_fresh = 0 <= time.time() - offered_at < _EARLY_OFFER_SECONDS

        def ask(api: Api) -> Toolchain:
            wanted = selector.frontend, selector.required(own)
            toolchain: Toolchain | MissingCompiler | None
            if own and offer and is_fresh and (toolchain := choose_toolchain(offer.live, *wanted)):
                asked_at, epoch = offered_at, offer.purge_epoch
            else:
                toolchain, epoch = retry(
                    lambda: self._choose(api, selector, own, needs_worker, waiting),
                    lambda error: isinstance(error, _Installing),
                    seconds=_INSTALL_SECONDS,
                    pause=1,
                )
                asked_at = time.time()
            # While a purged entry is still on disk, the next process must ask too.
            remember(toolchain, asked_at if self._follow_purges(api, epoch) else 0)
            if isinstance(toolchain, MissingCompiler):
                if own:
                    self._asked_for.add(own.identity)
                raise CacheError(Reason.NO_WORKER, toolchain.detail)
            return toolchain

        return self._ask(ask, waiting)

    def ask_to_install(self, selector: Selector, own: OwnCompiler) -> None:
        if own.identity not in self._asked_for:
            self._asked_for.add(own.identity)
            self._ask(lambda api: self._choose(api, selector, own, True, Waiting.WITHIN_BUDGET))

    def _ask(
        self, question: Callable[[Api], _Said], waiting: Waiting = Waiting.WITHIN_BUDGET
    ) -> _Said | Fault:
        self._prefetch.start()
        started = time.monotonic()
        said = self._link.ask(question, waiting)
        is_noticeable = time.monotonic() - started > _NOTICEABLE_SECONDS
        if isinstance(said, Fault) and is_noticeable and waiting is Waiting.WITHIN_BUDGET:
            self._faults.warn(said, "going on without it")
        return said

    def _choose(
        self,
        api: Api,
        selector: Selector,
        own: OwnCompiler | None,
        needs_worker: bool,
        waiting: Waiting,
    ) -> tuple[Toolchain | MissingCompiler, str]:
        """Gives the server's choice and its purge epoch, and may ask for an install."""
        compiler, required = selector.compiler, selector.required(own)
        offer = api.toolchains({"frontend": selector.frontend, **required})
        if not compiler.has_workers:  # it has asked only to learn of purges
            return MissingCompiler(compiler.client_only_error().detail), offer.purge_epoch
        chosen, live = offer.chosen, offer.live
        whose = "this machine's " if own else ""
        missing = f"none has {whose}{compiler.program}" if live else "none has joined the server"
        is_wanted = (needs_worker or not chosen) and not choose_toolchain(live, None, required)
        if own and offer.installs and is_wanted and (packages := self._packages_of(selector, own)):
            from cukiln_compilers.packages import wheel_tags_of
            from cukiln_core.jobs import Install

            tags = wheel_tags_of(own.toolkit, compiler.packages)
            state, detail = api.install(Install(compiler.stage, own.identity, packages, tags))
            if state == "installing":
                coming = MissingCompiler(f"{missing} yet; one is installing it", is_coming=True)
                if waiting is Waiting.UNTIL_ANSWERED:
                    raise _Installing(Reason.NO_WORKER, coming.detail)
                return chosen or coming, offer.purge_epoch
            if state == "failed":
                missing += f", and installing it failed: {detail}"
            if state == "unsuitable":
                missing += f", and none can install it: {detail}"
        return chosen or MissingCompiler(missing), offer.purge_epoch

    def _packages_of(self, selector: Selector, own: OwnCompiler) -> dict[str, str] | None:
        from cukiln_compilers.packages import packages_of

        if own.fingerprint not in self._packages:
            self._packages[own.fingerprint] = packages_of(own.toolkit, selector.compiler.packages)
        return self._packages[own.fingerprint]

    def _follow_purges(self, api: Api, epoch: str) -> bool:
        """Applies the server's new purges to the local cache. Gives False if an entry stays."""
        seen = self._cache.metadata("purges", self._url) or ""
        if epoch and epoch != seen:
            if seen or not self._cache.is_empty():  # which spares a new machine a round trip
                keys, epoch = api.purged_since(seen, self._cache.keys)
                if not self._cache.purge(keys):
                    return False
            self._cache.set_metadata(epoch, "purges", self._url)
        return True

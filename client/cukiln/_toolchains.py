"""Picks the compiler for a request: this machine's if it has one, else the farm's newest."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from cukiln._faults import Faults, Waiting
from cukiln._local_cache import LocalCache
from cukiln._settings import Settings
from cukiln_compilers.files import stamp_of
from cukiln_compilers.framework import OwnCompiler, Selection, Selector
from cukiln_compilers.toolkit import Toolkit
from cukiln_compilers.variables import is_named_in, preloaded_obstacle, unknown_variables
from cukiln_core.errors import CannotCache, Fault, Reason
from cukiln_core.limits import TOOLCHAIN_TTL_SECONDS
from cukiln_core.toolchains import Toolchain, choose_toolchain

if TYPE_CHECKING:
    from cukiln._farm_toolchains import FarmToolchains, MissingCompiler
    from cukiln._hashing import Hashing

_NO_WORKER = -1  # in place of the time of asking, once a compile has found no worker
_MISSING = "no worker"  # begins the topic under which that answer is remembered
# A remembered toolchain makes up for any fault of the server, but not for these.
_ALWAYS_REPORTED = (Reason.LOCAL_CACHE, Reason.NOT_INSTALLED)


class Toolchains:
    def __init__(
        self,
        settings: Settings,
        farm: "Callable[[], FarmToolchains]",
        cache: LocalCache,
        faults: Faults,
    ) -> None:
        self._settings, self._farm, self._cache, self._faults = settings, farm, cache, faults
        self._found: dict[tuple[str | None, ...], OwnCompiler] = {}
        self.hashings: dict[str, Hashing] = {}  # those begun ahead of need, by fingerprint

    def select(self, selector: Selector, only_own: bool = False) -> Selection:
        """Picks the compilers. Raises CacheError unless the server or this machine has one."""
        own, strict = self.own(selector), self._faults.strict
        if own and self._prefers_server(selector) and not only_own:
            server = self._of_server(selector, None, Waiting.of(not strict))
            if isinstance(server, Toolchain) and own.identity not in server.compilers.values():
                return Selection(selector, None, server, can_retry_with_own=not strict)
        if own and (obstacle := selector.compiler.obstacle_to_sharing(own.toolkit)):
            return Selection(selector, own, obstacle)
        server = self._of_server(selector, own, Waiting.of(bool(own and not strict)))
        selection = Selection(selector, own, server)
        if isinstance(server, Fault):
            if strict and not (own and selection.has_server):
                self._faults.raise_if_strict(server)
            selection.require_own(server)
        return selection

    def select_in_bundles(self, selector: Selector) -> list[Selection]:
        """Gives every choice that a bundle offers, the best first."""
        if not self._cache.bundled_toolchains():
            return []
        own = None if self._prefers_server(selector) else self.own(selector)
        fits = self._of_bundles(selector, own)
        return [Selection(selector, own, each, is_bundled=True) for each in fits]

    def selections(self, selector: Selector) -> Iterator[Selection]:
        """Yields the bundles' selections, and asks the server only if one more is wanted."""
        yield from self.select_in_bundles(selector)
        yield self.select(selector)

    def offered(
        self, selector: Selector, waiting: Waiting = Waiting.UNTIL_ANSWERED
    ) -> Toolchain | Fault:
        """Gives the one that a frontend should write for if this machine's is not used."""
        fits = self._of_bundles(selector, None) if self._cache.has_bundles_in_place else iter(())
        return next(fits, None) or self._of_server(selector, None, waiting)

    def substitute(self, selector: Selector) -> Toolchain | None:
        if not self._prefers_server(selector):
            return None
        offered = self.offered(selector, Waiting.of(not self._faults.strict))
        return offered if isinstance(offered, Toolchain) else None

    def own(self, selector: Selector) -> OwnCompiler | None:
        """Identifies this machine's compiler. It looks at the files each time, to see a swap."""
        which = selector.compiler.stage, *map(os.environ.get, selector.compiler.search_variables)
        which += tuple(selector.toolkit.files) if selector.toolkit else ()
        unknown = unknown_variables() if selector.compiler.unkeyed_variables else []
        which += tuple(unknown)
        if (own := self._found.get(which)) and own.is_unchanged():
            return own
        if not (toolkit := selector.toolkit or selector.compiler.find()):
            return None
        stamps = {path: stamp_of(path) for path in selector.unloaded_files}
        fingerprint = toolkit.fingerprint()
        identity = self._known_identity(fingerprint, self._cache)
        identity = identity or self._identify(selector, toolkit, fingerprint)
        read = [name for name in unknown if self._may_read(toolkit, identity, name)]
        self._found[which] = OwnCompiler(toolkit, fingerprint, identity, read, stamps)
        return self._found[which]

    def hash_ahead(self, toolkit: Toolkit) -> None:
        if not self._known_identity(fingerprint := toolkit.fingerprint(), self._cache.quietly()):
            self._hashing_of(toolkit, fingerprint)

    def note_no_worker(self, selection: Selection) -> None:
        """Makes the next compile ask again, though the old toolchain still serves in an outage."""
        topic = self._topic(selection.selector, selection.own)
        if isinstance(selection.server, Toolchain) and (kept := self._cache.metadata(*topic)):
            self._cache.set_metadata([_NO_WORKER, kept[1]], *topic)
        # There may be no next compile, and a compiler that was evicted must still come back.
        if selection.own and selection.selector.compiler.has_workers:
            self._farm().ask_to_install(selection.selector, selection.own)

    def note_a_fallback(self, selection: Selection) -> None:
        """Makes the next compile ask again for the missing worker, which may be on its way."""
        topic = _MISSING, *self._topic(selection.selector, selection.own)
        if kept := self._cache.metadata(*topic):
            self._cache.set_metadata([0, *kept[1:]], *topic)

    def note_a_worker(self, selection: Selection) -> None:
        """Makes the next compile ask again, if the server had said that it has none."""
        if isinstance(selection.server, Fault):
            self._cache.set_metadata(
                None, _MISSING, *self._topic(selection.selector, selection.own)
            )

    def _prefers_server(self, selector: Selector) -> bool:
        return selector.compiler.stage in self._settings.stages_from_server

    def _of_server(
        self, selector: Selector, own: OwnCompiler | None, waiting: Waiting
    ) -> Toolchain | Fault:
        """Gives a Fault if the server has never named a fitting one, and cannot now."""
        topic = self._topic(selector, own)
        asked_at, kept = self._cache.metadata(*topic) or (0, None)
        known = Toolchain.from_json(kept) if kept else None
        if known and _is_fresh(asked_at):
            return known
        missing_at, missing, is_coming = self._cache.metadata(_MISSING, *topic) or (0, "", False)
        if _is_fresh(missing_at) and not (
            known or (is_coming and waiting is Waiting.UNTIL_ANSWERED)
        ):
            return Fault(Reason.NO_WORKER, missing)
        known = known or next(self._of_bundles(selector, own), None)

        def remember(said: "Toolchain | MissingCompiler", asked_at: float) -> None:
            if isinstance(said, Toolchain):
                self._cache.set_metadata([asked_at, said.to_json()], *topic)
            elif own:
                self._cache.set_metadata([asked_at, *said], _MISSING, *topic)

        # Entries outlive their workers, so a compiler is asked for only once a compile needs it.
        needs_worker = asked_at == _NO_WORKER
        waiting = Waiting.WITHIN_BUDGET if known and not needs_worker else waiting
        said = self._farm().choose(selector, own, needs_worker, waiting, remember)
        if not isinstance(said, Fault) or said.reason in _ALWAYS_REPORTED:
            return said
        # In an outage the local cache still serves what it served before.
        is_still_missing = missing and said.reason not in (Reason.NO_WORKER, Reason.REFUSED)
        return known or (Fault(Reason.NO_WORKER, missing) if is_still_missing else said)

    def _of_bundles(self, selector: Selector, own: OwnCompiler | None) -> Iterator[Toolchain]:
        fits: list[Toolchain] = []
        wanted = selector.frontend, selector.required(own)
        for offered in self._cache.bundled_toolchains():
            while fit := choose_toolchain((each for each in offered if each not in fits), *wanted):
                fits.append(fit)
        return iter(fits)

    def _topic(self, selector: Selector, own: OwnCompiler | None) -> tuple[str | None, ...]:
        # No worker has a compiler that only clients run, so one answer serves for all its builds.
        identity = own.identity if own and selector.compiler.has_workers else None
        return "farm", self._settings.url, selector.compiler.stage, selector.frontend, identity

    def _known_identity(self, fingerprint: str, cache: LocalCache) -> str | None:
        """Gives the identity as it was hashed here, or as this server has named it."""
        topic = "identity", fingerprint
        found = cache.metadata(*topic) or cache.metadata(*topic, self._settings.url)
        return str(found) if found else None

    def _identify(self, selector: Selector, toolkit: Toolkit, fingerprint: str) -> str:
        """Hashes the compiler, and asks meanwhile whether a worker has these very files."""
        with contextlib.closing(hashing := self._hashing_of(toolkit, fingerprint)):
            self.hashings.pop(fingerprint, None)
            # A bundle's hit waits for no server.
            may_ask = selector.compiler.has_workers and not self._cache.bundled_toolchains()
            if may_ask and (named := self._farm().identity_of(selector, fingerprint)):
                # A server's word counts only for that server.
                self._cache.set_metadata(named, "identity", fingerprint, self._settings.url)
                return named
            self._cache.set_metadata(identity := hashing.result(), "identity", fingerprint)
        return identity

    def _hashing_of(self, toolkit: Toolkit, fingerprint: str) -> "Hashing":
        from cukiln._hashing import Hashing

        cache = self._cache.quietly()

        def keep(identity: str) -> None:
            cache.set_metadata(identity, "identity", fingerprint)

        begun = self.hashings.get(fingerprint)
        return begun or self.hashings.setdefault(fingerprint, Hashing(toolkit, keep))

    def _may_read(self, toolkit: Toolkit, identity: str, variable: str) -> bool:
        if (known := self._cache.metadata("reads", identity, variable)) is None:
            known = is_named_in(variable, toolkit.files)
            self._cache.set_metadata(known, "reads", identity, variable)
        return bool(known)


def _is_fresh(asked_at: float) -> bool:
    return 0 <= time.time() - asked_at < TOOLCHAIN_TTL_SECONDS


def require_shareable(selection: Selection) -> None:
    """Raises CannotCache if the compiler would obey something that no key can hold."""
    compiler, own = selection.selector.compiler, selection.own
    names = (*compiler.unkeyed_variables, *(own.variables if own else ()))
    if name := next(filter(os.environ.__contains__, names), None):
        raise CannotCache(Reason.COMPILER_VARIABLE, f"{name} may change the output")
    if own and (obstacle := compiler.obstacle_to_sharing(own.toolkit)):
        raise CannotCache(obstacle.reason, obstacle.detail)
    if own and (library := preloaded_obstacle(compiler.library_symbols)):
        raise CannotCache(Reason.PRELOADED_LIBRARY, library)

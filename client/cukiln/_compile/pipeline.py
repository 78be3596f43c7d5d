"""The way from a request to its result: the local cache, the server, and last this machine."""

import os
import time
from collections.abc import Callable, Collection, Iterable
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from cukiln import _log
from cukiln._budget import WaitBudget
from cukiln._cache.local_cache import LocalCache
from cukiln._compile.fetching import Fetch, abandoning
from cukiln._compile.prefetch import Prefetch
from cukiln._compile.selection import OwnCompiler, Selection, Selector
from cukiln._compile.served import Served
from cukiln._compile.toolchains import Toolchains
from cukiln._compile.working_set import WorkingSet
from cukiln._faults import Faults
from cukiln._lookups import Fault, Hit
from cukiln._retries import retry
from cukiln._tasks import TaskPool
from cukiln._transport.remote import Remote, too_slow
from cukiln_compilers.toolkit import Toolkit
from cukiln_compilers.variables import preloaded_obstacle
from cukiln_core.entries import CachedResult, CubinEntry, encode_entry
from cukiln_core.errors import CacheError
from cukiln_core.keys import bytecode_key, key_of
from cukiln_core.reasons import Reason
from cukiln_core.requests import FinalRequest, Request, is_shared
from cukiln_core.toolchains import Toolchain
from cukiln_core.values import Json

if TYPE_CHECKING:
    from cukiln._compile.recording import Recorder
    from cukiln_compilers.processes import Assembled, IsCancelled

# Each may be the kernel's own mistake or the user's choice, until a compile here has succeeded.
_NOT_YET_FAULTS = (Reason.REFUSED, Reason.WORKER_FAILED, Reason.NOT_INSTALLED, Reason.NO_SERVER)

# A Fetch is a request that the server has not answered within the wait budget.
Lookup = Hit | Fault | Fetch
RunHere = Callable[[Toolkit, "IsCancelled | None"], "Assembled"]

_Made = TypeVar("_Made")


class _SpareWanted(Exception):
    """The server's compiler gave nothing, and this machine has another."""


class SlowPath(NamedTuple):
    """Why a compile cannot take the quickest way. It is no fault of the cache."""

    reason: Reason
    detail: str


class Pipeline:
    def __init__(
        self,
        remote: Remote,
        cache: LocalCache,
        toolchains: Toolchains,
        faults: Faults,
        budget: WaitBudget,
        prefetch: Prefetch,
        working_set: WorkingSet,
        stages_from_server: Collection[str],
        recorder: "Recorder | None",
    ) -> None:
        self.stages_from_server = stages_from_server
        self.recorder = recorder
        self._remote = remote
        self._cache = cache
        self._toolchains = toolchains
        self._faults = faults
        self._budget = budget
        self._prefetch = prefetch
        self._working_set = working_set

    def from_bundles(
        self, selector: Selector, requests_for: Callable[[Selection], Iterable[Request | None]]
    ) -> Hit | None:
        """Comes before `select`, since that may wait for a server. Any second request is older."""
        for selection in self.select_in_bundles(selector):
            if obstacle_to_sharing(selection):
                break
            requests = [*filter(None, requests_for(selection))]
            for request in requests[:1] if self.recorder else requests:
                if cached := self._cache.look_up_in_bundles(key_of(request)):
                    _log.debug("%s: found in a bundle", cached.key)
                    self.record(request, selection, cached)
                    return Hit(cached, "local_hit")
        return None

    def select_in_bundles(self, selector: Selector) -> list[Selection]:
        if not self._cache.bundled_toolchains():
            return []
        takes_another = selector.compiler.stage in self.stages_from_server
        own = None if takes_another else self._toolchains.own(selector)
        return [
            Selection(selector, own, each) for each in self._toolchains.of_bundles(selector, own)
        ]

    def select(self, selector: Selector, only_own: bool = False) -> Selection:
        """Raises CacheError unless the server or this machine has a fitting compiler."""
        own = self._toolchains.own(selector)
        strict = self._faults.strict and not selector.is_optional
        if own and selector.compiler.stage in self.stages_from_server and not only_own:
            server = self._toolchains.of_server(selector, None, strict)
            if isinstance(server, Toolchain) and own.identity not in server.compilers.values():
                return Selection(selector, None, server, has_spare=not strict)
        if own and own.toolkit.picker:  # no worker can have it
            return Selection(selector, own, Fault(Reason.PICKING_SCRIPT, own.toolkit.picker))
        server = self._toolchains.of_server(selector, own, strict or not own)
        selection = Selection(selector, own, server)
        if isinstance(server, Fault):
            if strict:
                self._raise_if_strict(server)
            _require_own(selection, server)
        return selection

    def serve(
        self,
        request: FinalRequest,
        selection: Selection,
        run_here: RunHere,
        timeout: float | None = None,
        older: Request | None = None,
    ) -> Served:
        """Gets the output one way or another, or raises the compiler's Failure."""
        if obstacle := obstacle_to_sharing(selection):
            return self.compile_unshared(request, selection, run_here, obstacle)
        lookup = self.look_up(request, selection, timeout, older=older)()
        return self.complete(request, selection, lookup, run_here)

    def record(self, request: Request, selection: Selection, cached: CachedResult) -> None:
        if self.recorder:
            self.recorder.add(request, selection, cached)

    def look_up(
        self,
        request: Request,
        selection: Selection,
        timeout: float | None = None,
        pool: TaskPool | None = None,
        older: Request | None = None,
        meanwhile: Callable[[], None] | None = None,
    ) -> Callable[[], Lookup]:
        """Gives a function that waits for the lookup. A `pool` asks the server at once.

        `older` is the request as release 1 made it. Its entry will do, except in a new bundle.
        `meanwhile` runs on the waiting thread if the server does not answer at once.
        """
        key = key_of(request)
        keys = [key, key_of(older)] if older and not self.recorder else [key]
        if local := next((x for x in map(self._cache.look_up, keys) if isinstance(x, Hit)), None):
            return lambda: local
        if isinstance(fault := selection.server, Fault):
            return lambda: fault
        prefetched = next(filter(None, map(self._prefetch.take, keys)), None)
        self._prefetch.start()
        if prefetched:
            self._keep(prefetched, request)
            return lambda: prefetched

        def query() -> Json:
            set_by = ",".join(filter(os.environ.get, selection.selector.mode_variables))
            given = {"timeout": timeout, "mode_set_by": set_by}
            return {k: v for k, v in given.items() if v} | self._working_set.query_for_a_miss()

        bypass_breaker = self._faults.strict or not (selection.own or selection.has_spare)
        fetch = Fetch(self._remote, self._budget, request, keys, query, bypass_breaker)
        if pool:
            pool.submit(fetch.task)

        def wait() -> Lookup:
            found = fetch.wait(meanwhile)
            if isinstance(found, Hit):
                _log.debug("%s: the server says %s", key, found.outcome)
                self._keep(found, request)
            elif isinstance(found, Fault):
                _log.debug("%s: %s", key, found)
                if found.reason is Reason.NO_WORKER:
                    self._toolchains.forget_servers(selection.selector, selection.own)
                if not (found.reason is Reason.NO_WORKER and selection.selector.is_optional):
                    self._raise_if_strict(found)
            else:
                _log.debug("%s: the wait for the server is over; compiling here as well", key)
            return found

        return wait

    def complete(
        self, request: FinalRequest, selection: Selection, lookup: Lookup, run_here: RunHere
    ) -> Served:
        """Compiles here unless `lookup` is a hit. Raises the compiler's Failure."""
        if isinstance(lookup, Hit):
            served = Served(lookup.cached, lookup.outcome)
        else:
            with abandoning(lookup):
                served = self._without_a_hit(request, selection, lookup, run_here)
        self.record(request, selection, served.cached)
        return served

    def _without_a_hit(
        self, request: FinalRequest, selection: Selection, lookup: Fault | Fetch, run_here: RunHere
    ) -> Served:
        fault = lookup if isinstance(lookup, Fault) else too_slow()
        if isinstance(local := self._cache.look_up(key := bytecode_key(request)), Hit):
            if fault.reason not in _NOT_YET_FAULTS:
                self._faults.warn(fault, "using the local cache")
            return Served(local.cached, local.outcome)
        if fault.failure and not (selection.own or selection.has_spare):
            raise fault.failure
        own = _require_own(selection, fault)
        if fault.reason is Reason.NO_SERVER:
            self._faults.report(fault)
        with self._cache.lock(key) as is_held:
            made = self._race(request, own, lookup, run_here, is_held)
            if isinstance(made, Hit):
                return Served(made.cached, made.outcome)
            cached, fault = made
            if not is_held and isinstance(lookup, Fault):
                self._cache.warn_of_stuck_lock()
            if fault.reason is not Reason.NOT_INSTALLED:
                self._faults.report(fault)
            if is_shared(request) and own.is_unchanged():
                self._cache.store(cached)
        return Served(cached, "fallback", fault.reason)

    def compile_unshared(
        self, request: FinalRequest, selection: Selection, run_here: RunHere, why: SlowPath
    ) -> Served:
        """For a compile that depends on something of this machine's that is not in the key."""
        _log.debug("compiling here, and storing nothing: %s: %s", *why)
        own = _require_own(selection, Fault(*why))
        return Served(_run(request, own, run_here, None), "fallback", why.reason)

    def _race(
        self,
        request: FinalRequest,
        own: OwnCompiler,
        lookup: Fault | Fetch,
        run_here: RunHere,
        has_the_lock: bool,
    ) -> Hit | tuple[CachedResult, Fault]:
        """Compiles here, unless the server or the lock's holder gets the result first."""
        from cukiln_compilers.processes import Cancelled

        key, fetch = bytecode_key(request), lookup if isinstance(lookup, Fetch) else None

        def is_made_elsewhere() -> bool:
            return bool((fetch and fetch.has_won()) or self._cache.holds(key))

        cached = None
        if not is_made_elsewhere():
            try:
                has_rival = fetch or not has_the_lock
                cached = _run(request, own, run_here, is_made_elsewhere if has_rival else None)
            except Cancelled:
                _log.debug("%s was made elsewhere first", key)
        if not cached and isinstance(local := self._cache.look_up(key), Hit):
            self._budget.pay_back(local.cached)
            return local
        found = fetch.end_race() if fetch else lookup
        if isinstance(found, Hit):
            self._keep(found, request)
            return found
        assert isinstance(found, Fault)
        return cached or _run(request, own, run_here, None), found

    def _keep(self, hit: Hit, request: Request) -> None:
        if hit.warning:
            self._faults.warn(hit.warning, "going on")
        if is_shared(request):
            self._cache.store(hit.cached)

    def _raise_if_strict(self, fault: Fault) -> None:
        if self._faults.strict and fault.reason not in _NOT_YET_FAULTS:
            raise fault.as_error()


def obstacle_to_sharing(selection: Selection) -> SlowPath | None:
    compiler, own = selection.selector.compiler, selection.own
    names = (*compiler.unkeyed_variables, *(own.variables if own else ()))
    if name := next(filter(os.environ.__contains__, names), None):
        return SlowPath(Reason.COMPILER_VARIABLE, f"{name} may change the output")
    if own and own.toolkit.picker:
        return SlowPath(Reason.PICKING_SCRIPT, own.toolkit.picker)
    library = own and preloaded_obstacle(compiler.stage)
    return SlowPath(Reason.PRELOADED_LIBRARY, library) if library else None


def following_the_server(attempt: Callable[[bool], _Made]) -> _Made:
    """The toolchain that we remembered may have been replaced, so a second try asks the server.

    `attempt` is told whether it must select this machine's compiler.
    """

    def had_no_worker(error: Exception) -> bool:
        return isinstance(error, CacheError) and error.reason is Reason.NO_WORKER

    try:
        return retry(lambda: attempt(False), had_no_worker, tries=2)
    except _SpareWanted:
        return attempt(True)


def _require_own(selection: Selection, fault: Fault) -> OwnCompiler:
    if selection.has_spare:
        raise _SpareWanted
    if not selection.own:
        detail = f"{fault.detail}; and this machine has no {selection.selector.compiler.program}"
        raise CacheError(fault.reason, detail)
    return selection.own


def _run(
    request: FinalRequest, own: OwnCompiler, run_here: RunHere, is_cancelled: "IsCancelled | None"
) -> CachedResult:
    started = time.monotonic()
    cubin, log, extras = run_here(own.toolkit, is_cancelled)
    seconds = round(time.monotonic() - started, 3)
    key = bytecode_key(request)
    entry = CubinEntry(key, request.assembly, request.flags, log, seconds, cubin, extras)
    return CachedResult(None, entry, {key: encode_entry(entry)})

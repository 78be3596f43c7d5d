"""The way from a compile to its result: bundles, the local cache, the server, and this machine.

Every framework, the drop-in and every sweep get their results from `serve`. What only a miss
needs is imported only then, since most of a hit's time goes to imports.
"""

from enum import StrEnum
from typing import TYPE_CHECKING, cast

from cukiln._session import Session
from cukiln._toolchains import require_shareable
from cukiln._usage import has_failed_on_a_worker
from cukiln_compilers.framework import Compilation, Query, Selection, Served
from cukiln_core import log
from cukiln_core.errors import CacheError, CannotCache, Fault, Reason
from cukiln_core.replies import LeaseWanted
from cukiln_core.requests import FinalRequest, Key, Request, is_shared, key_of

if TYPE_CHECKING:
    from cukiln._fetching import Fetch
    from cukiln._uploads import Lease


def serve(session: Session, compilation: Compilation, begun: "Attempt | None" = None) -> Served:
    """Gets the outputs from a cache, a worker or this machine. Raises CacheError or Failure."""
    attempt = begun or begin(session, compilation)
    with_own = attempt.selection.can_retry_with_own
    try:
        return _finish(attempt, compilation)
    except CacheError as error:
        # The farm may have changed its toolchain, or this machine's compiler was passed over.
        if not (error.reason is Reason.NO_WORKER or with_own):
            raise
    selection = session.toolchains.select(compilation.selector, only_own=with_own)
    if isinstance(selection.server, Fault) and isinstance(attempt.selection.server, Fault):
        raise selection.server.as_error()  # no worker has come, and no upload was found
    return _finish(Attempt(session, compilation, selection), compilation)


def _finish(attempt: "Attempt", compilation: Compilation) -> Served:
    """Finishes an attempt, and lets a run's progress show any wait."""
    if attempt.lookup and attempt.lookup.look():
        return attempt.finish()
    from cukiln._run_log import Span

    with Span(compilation.label.kernel, compilation.selector.compiler.route):
        return attempt.finish()


def begin(session: Session, compilation: Compilation, is_early: bool = False) -> "Attempt":
    """Chooses the compilers and makes the request. Bundles come first, as they need no server.

    A request that `is_early` takes no lease, since others would wait until its turn came.
    """
    session.working_set.recognize(compilation.label)
    for selection in session.toolchains.select_in_bundles(compilation.selector):
        attempt = Attempt(session, compilation, selection)
        found = attempt.lookup and attempt.lookup.look()
        if found and not compilation.objection_to(found.cached):
            return attempt
    return Attempt(session, compilation, session.toolchains.select(compilation.selector), is_early)


def find(session: Session, query: Query) -> Served | None:
    """Gives a stored entry, and compiles nothing."""
    session.working_set.recognize(query.label)
    for selection in session.toolchains.selections(query.selector):
        lookup = Lookup(session, query, selection, request := query.request(selection))
        if not lookup.look() and selection.is_bundled:
            continue
        try:
            found = lookup.wait()
        finally:
            lookup.close()
        if isinstance(found, Served):
            if session.recorder:
                session.recorder.add(query, selection, None, request, found.cached)
            return found
    return None


class Attempt:
    """One try at a compile, with one selection of compilers."""

    def __init__(
        self,
        session: Session,
        compilation: Compilation,
        selection: Selection,
        is_early: bool = False,
    ) -> None:
        if session.recorder:
            selection = session.recorder.with_toolchain(compilation, selection)
        self._session, self._compilation, self.selection = session, compilation, selection
        self._source: Request | None = None  # the request that lets a worker run the frontend
        self._reason: StrEnum | None = None  # why the frontend runs here instead
        self.lookup: Lookup | None = None  # None if the compile cannot be cached
        try:
            require_shareable(selection)
            self._source = self._source_request()
            request = self._source or compilation.request(selection)
            self.lookup = self._new_lookup(request, may_lease=not (self._source or is_early))
        except CannotCache as obstacle:
            # The exception itself would keep its callers' frames alive, and so their tensors.
            self._obstacle = Fault(obstacle.reason, obstacle.detail)

    def finish(self) -> Served:
        """Waits for the server, runs any frontend that must run here, and falls back."""
        if not self.lookup:
            return self._compile_uncached(self._obstacle)
        try:
            answer, request = self._wait(), self.lookup.request

            if self._source and not self._is_usable(answer):
                try:
                    request = self._compilation.request(self.selection)  # runs the frontend here
                except CannotCache as obstacle:
                    return self._compile_uncached(Fault(obstacle.reason, obstacle.detail))
                if self._is_worth_asking_again(answer):
                    self.lookup = self._new_lookup(request)
                    answer = self._wait()
            elif self._could_take_a_lease(answer):
                self.lookup = self._new_lookup(request)
                answer = self._wait()

            if not isinstance(answer, Served):
                answer = self._compile_here(cast(FinalRequest, request), answer, self.lookup.fetch)
        finally:
            self.lookup.close()

        if recorder := self._session.recorder:
            recorder.add(self._compilation, self.selection, self._source, request, answer.cached)
        return answer.because(self._reason)

    def _source_request(self) -> Request | None:
        try:
            return self._compilation.source_request(self.selection)
        except CannotCache as obstacle:
            log.debug("%s runs the frontend here: %s", self._compilation.label.kernel, obstacle)
            self._reason = obstacle.reason
            return None

    def _new_lookup(self, request: Request, may_lease: bool = True) -> "Lookup":
        wanted = self._lease_wanted(request) if may_lease else None
        return Lookup(self._session, self._compilation, self.selection, request, wanted)

    def _lease_wanted(self, request: Request) -> LeaseWanted | None:
        if not (self._session.settings.uploads and self.selection.own and is_shared(request)):
            return None
        return "always" if self._compilation.is_quick else "if_no_worker"

    def _could_take_a_lease(self, answer: "Served | Lease | Fault") -> bool:
        """Says whether an early request has found no worker, and now has its turn."""
        assert self.lookup
        was_early = self.lookup.fetch and not self.lookup.fetch.lease_wanted
        has_no_worker = isinstance(answer, Fault) and answer.reason is Reason.NO_WORKER
        return bool(was_early and has_no_worker and self._lease_wanted(self.lookup.request))

    def _wait(self) -> "Served | Lease | Fault":
        assert self.lookup
        self.lookup.look()
        fetch = self.lookup.fetch
        if fetch and fetch.lease_wanted == "always" and self._session.has_just_missed:
            fetch.task.start()
            self._compilation.start_early(fetch.has_heard)
        answer, selection = self.lookup.wait(), self.selection
        if isinstance(answer, Fault) and fetch and not fetch.is_racing:
            if answer.failure and answer.failure.kind != "timeout":
                has_failed_on_a_worker.set(True)
            # With a compiler of its own, this client may yet find an upload or make one.
            if not (answer.reason is Reason.NO_WORKER and selection.own):
                self._session.faults.raise_if_strict(answer)
        return answer

    def _is_usable(self, answer: "Served | Lease | Fault") -> bool:
        if not isinstance(answer, Served):
            return False
        self._reason = self._compilation.objection_to(answer.cached)
        return not self._reason

    def _is_worth_asking_again(self, answer: "Served | Lease | Fault") -> bool:
        """Says whether to ask for the last stage, after the source request was of no use.

        If only the source was in the way, the server may still have the last stage's entry.
        """
        if not isinstance(answer, Fault):
            return True
        if answer.reason is Reason.NO_WORKER:
            return bool(self.selection.own)
        last_stage = self.selection.selector.compiler.stage
        if answer.failure and answer.failure.kind not in (last_stage, "timeout"):
            self._session.faults.report(answer)  # the same frontend has just succeeded here
        elif answer.reason is not Reason.REFUSED:
            return False
        self._reason = answer.reason
        return True

    def _compile_here(
        self, request: FinalRequest, answer: "Lease | Fault", fetch: "Fetch | None"
    ) -> Served:
        from cukiln._fallback import compile_here

        return compile_here(
            self._session, self._compilation, self.selection, request, answer, fetch
        )

    def _compile_uncached(self, obstacle: Fault) -> Served:
        from cukiln._fallback import compile_uncached

        return compile_uncached(self._compilation, self.selection, obstacle)


class Lookup:
    """Looks for a request's entry on this machine first, and on the server when it must.

    It does nothing before `look`, since a tuning record may make a sweep's lookups needless.
    """

    def __init__(
        self,
        session: Session,
        query: Query,
        selection: Selection,
        request: Request,
        lease_wanted: LeaseWanted | None = None,
    ) -> None:
        self._session, self._query, self._selection = session, query, selection
        self.request, self.key = request, key_of(request)
        self._lease_wanted, self._has_looked = lease_wanted, False
        self.found: Served | None = None
        self.fetch: Fetch | None = None

    def look(self) -> Served | None:
        """Looks on this machine, once. After a miss, `fetch` is ready to be sent."""
        if not self._has_looked:
            self.found = self._on_disk(self.key) or self._look_further()
            self._has_looked = True
        return self.found

    def wait(self) -> "Served | Lease | Fault":
        if self.fetch:
            return self.fetch.wait(self._query.while_waiting)
        return self.found or cast(Fault, self._selection.server)

    def close(self) -> None:
        if self.fetch:
            self.fetch.abandon()

    def _look_further(self) -> Served | None:
        session, selection = self._session, self._selection
        keys = [self.key, *self._other_keys()]
        found = next(filter(None, map(self._on_disk, keys[1:])), None)
        if found or selection.is_bundled:
            return found
        log.debug("%s: not in the local cache", self.key)
        if not selection.has_server:
            return None
        from cukiln import _fetching

        is_checked_here = selection.selector.compiler.is_checked_by_client
        if not (found := _fetching.take_prefetched(session, keys, is_checked_here)):
            wanted = self.request, keys, self._query, self._lease_wanted
            self.fetch = _fetching.Fetch(session, selection, *wanted)
        return found

    def _on_disk(self, key: Key) -> Served | None:
        cache, is_bundled = self._session.cache, self._selection.is_bundled
        if not (cached := cache.look_up_in_bundles(key) if is_bundled else cache.look_up(key)):
            return None
        log.debug("%s: found in %s", key, "a bundle" if is_bundled else "the local cache")
        return Served(cached, "local_hit")

    def _other_keys(self) -> list[Key]:
        """Gives any other key under which a stored entry would do.

        A new bundle takes only the usual key, which fits the code wherever it is installed.
        """
        other = not self._session.recorder and self._query.project_request(self.request)
        return [key_of(other)] if other else []

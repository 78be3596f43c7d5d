"""Answers an `exhaustive_search` from a tuning record, or runs it and makes one."""

import contextlib
from typing import TYPE_CHECKING, Any

from cukiln import _log
from cukiln._compile.arguments import describe_argument
from cukiln._compile.boundary import Boundary
from cukiln._compile.gpu_model import describe_gpu
from cukiln._compile.kernel_calls import resolve
from cukiln._compile.selection import Selector
from cukiln._compile.tuning import TuningLookup, reason_for, require_shareable
from cukiln._compile.working_set import unlisted
from cukiln._hooks.sweeps import Candidate, Sweep
from cukiln._options import CompileOptions
from cukiln._run_log import SweepCount
from cukiln._tasks import TaskPool
from cukiln_compilers.cutile.adapter import tuning, versions
from cukiln_compilers.cutile.adapter.capture import Uncapturable
from cukiln_compilers.cutile.adapter.patches import find_patches
from cukiln_compilers.tileiras.compiler import ASSEMBLER
from cukiln_core.mode import mode_name
from cukiln_core.tuning import NotShared, SweepReason, TuningRecord
from cukiln_core.values import Json

if TYPE_CHECKING:
    from cukiln._compile.session import Session


class SharedSweep:
    def __init__(self, sweep: Sweep, boundary: Boundary, options: CompileOptions) -> None:
        self._sweep, self._given = sweep, sweep.given
        self._boundary, self._options = boundary, options
        self._reason: SweepReason | None = None
        self._described: list[Json] = []  # for each config
        # The configs that fail before any launch, by their `id`.
        self._ruled_out: dict[int, Exception | None] = {}

    def run(self, count: SweepCount) -> Any:
        count.report("not_recorded", SweepReason.UNFINISHED)
        # No config goes to the server until it is known that no record answers the sweep.
        with TaskPool(is_paused=True) as pool:
            self._sweep.prepare(pool, self._describe)
            lookup = self._look_up()
            if lookup and (record := lookup.record) and self._can_take(record):
                self._boundary.run(lambda s: s.tuning.count_use(lookup.key, record), lambda: None)
                count.report("shared", saved_seconds=record.seconds)
                return self._result_of(record)
            pool.resume()
            with unlisted() if lookup else contextlib.nullcontext():
                result = self._sweep.run()
        count.seconds = self._sweep.timing_seconds
        standing = lookup and self._boundary.run(
            lambda session: self._record(session, lookup, result), lambda: None
        )
        if standing:
            count.report("recorded")
        else:
            count.report("not_recorded", self._reason or SweepReason.CACHE_FAULT)
        return standing or result

    def _describe(self, candidate: Candidate, args: Any) -> None:
        try:
            if not self._reason:
                self._described.append(self._identity_of(candidate, args))
        except Exception as error:
            self._reason = reason_for(error)

    def _identity_of(self, candidate: Candidate, args: Any) -> Json:
        if not candidate.is_plain:
            raise NotShared(SweepReason.UNKNOWN_TUNER, "the kernel is of a subclass")
        if (error := candidate.argument_error) or not candidate.call:
            # Only a sweep that loses this config in the same way will get the same key.
            self._ruled_out[id(candidate.config)] = error
            return type(error).__qualname__ if error else "the launcher refuses its arguments"
        call, mode, memcheck = resolve(candidate.call, self._options)
        try:
            digest = tuning.digest_of_source(call)
        except Uncapturable:
            # Such a kernel's frontend has run here already, whether or not there is a server.
            error = candidate.compile_error
            is_refused = error and not tuning.is_transient(type(error), str(error))
            digest = type(error).__qualname__ if is_refused else tuning.digest_of_bytecode(call)
        return [
            digest,
            call.target,
            tuning.describe_hints(call),
            [mode_name(mode), memcheck, call.policy and call.policy.to_json()],
            describe_argument([candidate.grid, args]),
        ]

    def _look_up(self) -> TuningLookup | None:
        if self._reason or not self._sweep.is_whole:
            return None
        try:
            require_shareable(self._sweep.space)
            if not tuning.is_timed_by_stock():
                raise NotShared(SweepReason.UNKNOWN_TUNER)
            if patches := find_patches():
                raise NotShared(SweepReason.UNKNOWN_CODE, ", ".join(patches))
            gpu = describe_gpu(tuning.stream_handle(self._given["stream"]))
        except Exception as error:
            self._reason = reason_for(error)
            return None
        timer = [bool(self._given.get("flush_l2", True)), tuning.timer_settings()]
        selector = Selector(ASSEMBLER, versions.frontend_version())
        described = [*gpu, timer, self._described]
        found: TuningLookup | SweepReason = self._boundary.run(
            lambda session: session.tuning.look_up(selector, described),
            lambda: SweepReason.CACHE_FAULT,
        )
        if isinstance(found, SweepReason):
            self._reason = found
            return None
        return found

    def _can_take(self, record: TuningRecord) -> bool:
        """Launches the winner, which may be refused here, and makes every config's arguments.

        `args_fn` may wait for another rank that has found no record, so it is called as often as
        that rank's search calls it. If it raises, the search counts that against the config.
        """
        candidates = self._sweep.candidates
        if record.configs != len(candidates) or not (winner := candidates[record.best]).call:
            return False
        calls = {each.config: tuning.LEAST_LAUNCHES for each in record.timings}
        for position, candidate in enumerate(candidates):
            for call in range(0 if candidate.argument_error else calls.get(position, 1)):
                try:
                    args = self._given["args_fn"](candidate.config)
                except Exception as error:
                    candidate.argument_error = error.with_traceback(None)
                    return False
                if candidate is winner and not call and not self._runs(winner, args):
                    return False
                del args
        return True

    def _runs(self, winner: Candidate, args: Any) -> bool:
        with _log.swallowing("running a recorded winner"):  # the search will meet the same error
            timeout = self._given.get("single_run_timeout_sec")
            tuning.run_once(self._given["stream"], winner.grid, winner.kernel, args, timeout)
            return True
        return False

    def _record(self, session: "Session", lookup: TuningLookup, result: Any) -> Any:
        """Gives the result that stands, or None if this one may not be recorded."""
        for config, error, message in result.failures:
            if id(config) not in self._ruled_out and tuning.is_transient(error, message):
                _log.debug("the sweep lost a config to %s: %s", error.__name__, message)
                self._reason = SweepReason.TRANSIENT_FAILURE
                return None
        kernel = next(each.call.name for each in self._sweep.candidates if each.call)
        about = kernel, lookup.compiler, self._sweep.timing_seconds
        ours = tuning.record_of(result, self._sweep.space, *about)
        used = session.tuning.add(lookup, ours)
        return result if used == ours else self._result_of(used)

    def _result_of(self, record: TuningRecord) -> Any:
        result = tuning.result_of(record, self._sweep.space, self._ruled_out)
        if not self._given.get("quiet"):
            print(result)
        return result

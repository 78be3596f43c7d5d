"""Describes an `exhaustive_search` for shared tuning, and converts its results and records."""

from typing import Any

from cukiln_compilers.cutile.adapter import tuning
from cukiln_compilers.cutile.adapter.patches import find_patches
from cukiln_compilers.cutile.candidates import Candidate
from cukiln_compilers.cutile.kernel_compile import resolve
from cukiln_compilers.files import Memo
from cukiln_compilers.options import CompileOptions
from cukiln_compilers.sweeps import Sweep, SweepDescription, describe_argument
from cukiln_core import log
from cukiln_core.errors import CannotCache
from cukiln_core.mode import mode_name
from cukiln_core.tuning import SweepReason, TuningRecord
from cukiln_core.values import Json


class SearchRecords:
    def __init__(
        self,
        sweep: Sweep,
        given: dict[str, Any],
        candidates: list[Candidate],
        options: CompileOptions,
        memo: Memo,
    ) -> None:
        self._sweep, self._given, self._candidates = sweep, given, candidates
        self._options, self._memo = options, memo
        self._described: list[Json] = []  # for each config
        # The configs that fail before any launch, by their `id`.
        self._ruled_out: dict[int, Exception | None] = {}

    def add(self, candidate: Candidate, args: Any) -> None:
        """Describes a config with its arguments, before the next config's are made."""
        try:
            if self._sweep.reason is SweepReason.UNFINISHED:
                self._described.append(self._identity_of(candidate, args))
        except Exception as error:
            self._sweep.give_up(error)

    def describe(self) -> SweepDescription:
        if not tuning.is_timed_by_stock():
            raise CannotCache(SweepReason.UNKNOWN_TUNER)
        if patches := find_patches(self._memo):
            raise CannotCache(SweepReason.UNKNOWN_CODE, ", ".join(patches))
        timer = [bool(self._given.get("flush_l2", True)), tuning.timer_settings()]
        stream = tuning.stream_handle(self._given["stream"])
        return SweepDescription([timer, self._described], stream=stream)

    def can_take(self, record: TuningRecord) -> bool:
        """Launches the winner, which may be refused here, and makes every config's arguments.

        `args_fn` may wait for another rank that has found no record, so it is called as often as
        that rank's search calls it. If it raises, the search counts that against the config.
        """
        if not (winner := self._candidates[record.best]).call:
            return False
        calls = {each.config: tuning.LEAST_LAUNCHES for each in record.timings}
        for position, candidate in enumerate(self._candidates):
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

    def record_of(self, result: Any, compiler: str) -> TuningRecord:
        for config, error, message in result.failures:
            if id(config) not in self._ruled_out and tuning.is_transient(error, message):
                raise CannotCache(SweepReason.TRANSIENT_FAILURE, f"{error.__name__}: {message}")
        kernel = next(each.call.name for each in self._candidates if each.call)
        return tuning.record_of(result, self._space, kernel, compiler, self._sweep.seconds)

    def result_of(self, record: TuningRecord) -> Any:
        result = tuning.result_of(record, self._space, self._ruled_out)
        if not self._given.get("quiet"):
            print(result)
        return result

    @property
    def _space(self) -> list[Any]:
        return [candidate.config for candidate in self._candidates]

    def _identity_of(self, candidate: Candidate, args: Any) -> Json:
        if not candidate.is_plain:
            raise CannotCache(SweepReason.UNKNOWN_TUNER, "the kernel is of a subclass")
        if (error := candidate.argument_error) or not candidate.call:
            # Only a sweep that loses this config in the same way will get the same key.
            self._ruled_out[id(candidate.config)] = error
            return type(error).__qualname__ if error else "the launcher refuses its arguments"
        call, assembly = resolve(candidate.call, self._options)
        try:
            digest = tuning.digest_of_source(call, candidate.request)
        except CannotCache:
            # Such a kernel's frontend has run here already, whether or not there is a server.
            error = candidate.compile_error
            is_refused = error and not tuning.is_transient(type(error), str(error))
            digest = type(error).__qualname__ if is_refused else tuning.digest_of_bytecode(call)
        return [
            digest,
            call.target,
            tuning.describe_hints(call),
            [mode_name(assembly.mode), assembly.memcheck, call.policy and call.policy.to_json()],
            describe_argument([candidate.grid, args]),
        ]

    def _runs(self, winner: Candidate, args: Any) -> bool:
        with log.swallowing("running a recorded winner"):  # the search will meet the same error
            timeout = self._given.get("single_run_timeout_sec")
            tuning.run_once(self._given["stream"], winner.grid, winner.kernel, args, timeout)
            return True
        return False

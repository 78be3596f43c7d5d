"""Answers an `exhaustive_search` from a tuning record, or runs it and makes one."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from cukiln import _log
from cukiln._compile.arguments import Undescribable, describe_argument
from cukiln._compile.boundary import Boundary
from cukiln._compile.gpu_model import current_gpu
from cukiln._compile.kernel_calls import resolve
from cukiln._compile.selection import Selector
from cukiln._compile.tuning import Sought
from cukiln._compile.working_set import unlisted
from cukiln._hooks.sweeps import Sweep
from cukiln._options import CompileOptions
from cukiln._run_log import count_sweep
from cukiln_compilers.cutile.adapter import kernels, tuning, versions
from cukiln_compilers.cutile.adapter.calls import KernelCall
from cukiln_compilers.cutile.adapter.capture_values import Uncapturable
from cukiln_compilers.tileiras.compiler import ASSEMBLER
from cukiln_core.errors import CacheError
from cukiln_core.limits import MAX_LISTED
from cukiln_core.mode import CodegenMode, mode_name
from cukiln_core.tuning import TuningRecord
from cukiln_core.values import Json

if TYPE_CHECKING:
    from cukiln._compile.session import Session


def search_shared(sweep: Sweep, boundary: Boundary, options: CompileOptions) -> Any:
    shared = _SharedSweep(sweep, options)
    sought = shared.describe() and boundary.run(shared.look_up, lambda: None)
    if not sought:
        result = sweep.run()
        count_sweep("not_recorded", sweep.timing_seconds)
        return result
    if (record := sought.record) and shared.winner_runs(record):
        boundary.run(lambda session: session.tuning.count_use(sought.key, record), lambda: None)
        count_sweep("shared", record.seconds)
        return shared.result_of(record)
    with unlisted():
        result = sweep.run()
    standing = boundary.run(lambda session: shared.record(session, sought, result), lambda: None)
    count_sweep("recorded" if standing else "not_recorded", sweep.timing_seconds)
    return standing or result


class _SharedSweep:
    def __init__(self, sweep: Sweep, options: CompileOptions) -> None:
        self._sweep, self._given, self._options = sweep, sweep.given, options
        self._digests: dict[Any, str] = {}  # by function
        self._first: tuple[KernelCall, CodegenMode]
        self._described: Json = None

    def describe(self) -> bool:
        """False if it cannot be shared. If the program is at fault, the search will say so."""
        with _log.swallowing("describing a sweep, which is therefore not shared,"):
            if len(self._sweep.space) > MAX_LISTED:
                raise Undescribable(f"it has over {MAX_LISTED:,} configs")
            target, model = current_gpu()
            flushes = bool(self._given.get("flush_l2", True))
            self._described = [target, model, flushes, [*self._candidates(target)]]
        return bool(self._described)

    def look_up(self, session: "Session") -> Sought | None:
        call, mode = self._first
        session.working_set.recognize(call.name, call.target or "", mode)
        selector = Selector(ASSEMBLER, versions.frontend_version())
        try:
            return session.tuning.look_up(selector, self._described)
        except CacheError as error:  # a bundle may have its kernels all the same
            _log.swallow(error, "looking for a tuning record")
            return None

    def winner_runs(self, record: TuningRecord) -> bool:
        """A config that compiles may still be refused at launch."""
        given, space = self._given, self._sweep.space
        with _log.swallowing("running a recorded winner"):
            if record.configs == len(space):
                grid = given["grid_fn"](config := space[record.best])
                kernel, args = self._sweep.kernel_for(config), self._sweep.arguments_for(config)
                timeout = given.get("single_run_timeout_sec")
                tuning.run_once(given["stream"], grid, kernel, args, timeout)
                return True
        return False

    def record(self, session: "Session", sought: Sought, result: Any) -> Any:
        """Gives the result that stands, or None if this one may not be recorded."""
        if failure := tuning.passing_failure(result):
            _log.debug("the sweep is not recorded, since it lost a config to %s", failure)
            return None
        about = self._first[0].name, sought.compiler, self._sweep.timing_seconds
        ours = tuning.record_of(result, self._sweep.space, *about)
        standing = session.tuning.add(sought.key, ours, replaces=bool(sought.record))
        if standing == ours or not ours.can_adopt(standing):
            session.tuning.count_use(sought.key, ours)
            return result
        session.tuning.count_use(sought.key, standing)
        return self.result_of(standing)

    def result_of(self, record: TuningRecord) -> Any:
        result = tuning.result_of(record, self._sweep.space)
        if not self._given.get("quiet"):
            print(result)
        return result

    def _candidates(self, target: str) -> Iterator[Json]:
        for position, config in enumerate(self._sweep.space):
            grid, kernel = self._given["grid_fn"](config), self._sweep.kernel_for(config)
            args = self._sweep.arguments_for(config)
            call, mode, memcheck = resolve(
                tuning.call_without_signature(kernel, target), self._options
            )
            if not position:
                self._first = call, mode
            if not kernels.is_kernel(self._given["kernel"]):
                self._digests.clear()  # a factory may change what its kernel reads
            yield [
                self._digest(call, kernel, args),
                tuning.describe_hints(call),
                [mode_name(mode), memcheck, call.policy and call.policy.to_json()],
                describe_argument([grid, args]),
            ]
            del args  # or they would be alive while the next config's are made

    def _digest(self, call: KernelCall, kernel: Any, args: Any) -> str | None:
        if call.function not in self._digests:
            try:
                self._digests[call.function] = tuning.digest_of_source(call)
            except Uncapturable:
                with _log.swallowing("running the frontend to identify a kernel"):
                    launched = kernels.call_for_launch(self._given["stream"], kernel, args)
                    self._digests[call.function] = tuning.digest_of_bytecode(launched)
        return self._digests.get(call.function)

"""What sending a sweep ahead and sharing its result need of Triton's autotuner."""

import contextlib
import contextvars
import functools
import math
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import triton
from triton._C.libtriton import get_cache_invalidating_env_vars
from triton.runtime import _async_compile, driver
from triton.runtime.autotuner import Autotuner

from cukiln_core.tuning import FailedConfig, Timing, TuningRecord

_MAX_THREADS = 32
_STATE = "_cukiln_sweep"  # on an autotuner: the configs that are still to be timed, and by what

# In milliseconds: the median, and then any quantiles. Triton picks the least such list.
Times = list[float]
TimeNext = Callable[[], Any]


class Search(NamedTuple):
    """The timing of one autotuner's pruned configs, for one launch."""

    tuner: Any
    configs: Sequence[Any]
    args: tuple[Any, ...]
    meta: dict[str, Any]
    bench: Callable[..., Any]

    @property
    def name(self) -> str:
        return str(self.tuner.base_fn.__name__)

    @property
    def target(self) -> str:
        return f"sm_{driver.active.get_current_target().arch}"

    @property
    def _function(self) -> Any:
        function = self.tuner.fn
        while not isinstance(function, triton.JITFunction):
            function = function.fn
        return function

    def time(self, position: int) -> Any:
        return self.bench(self.tuner, *self.args, config=self.configs[position], **self.meta)

    def identity(self) -> list[Any]:
        """All that Triton's own cache of timings is keyed by, except for the compiler."""
        tuner = self.tuner
        named = dict(zip(tuner.arg_names, self.args, strict=False)) | self.meta
        return [
            self._function.cache_key,
            sorted(get_cache_invalidating_env_vars().items()),
            [named.get(name) for name in tuner.keys],
            [str(getattr(named.get(name), "dtype", "")) for name in tuner.arg_names],
            [sorted(config.all_kwargs().items()) for config in self.configs],
        ]

    def can_run(self, position: int) -> bool:
        """May raise, if it cannot."""
        config = self.configs[position]
        if self._has_hook(config):  # which may change what is compiled
            return math.isfinite(as_times(self.time(position))[0])
        self._compile(config)._init_handles()
        return True

    def compile_all(self) -> None:
        """At once, into the kernel's own cache. An error is left for the timing to meet."""
        if not _async_compile.active_mode.get():  # modes cannot nest
            contextvars.copy_context().run(self._compile_all)

    def _compile_all(self) -> None:
        device = driver.active.get_current_device()  # each thread has its own
        threads = _Threads(_MAX_THREADS, "cukiln", driver.active.set_current_device, (device,))
        try:
            mode = _async_compile.AsyncCompileMode(threads, ignore_errors=True)
            # Triton's frontend swaps the warning filters, which threads would leave swapped.
            with warnings.catch_warnings(), mode:
                for config in self.configs:
                    if not (self._has_hook(config) or self.meta.keys() & config.kwargs.keys()):
                        with contextlib.suppress(ValueError, KeyError):  # from its options
                            self._compile(config)
        finally:
            threads.shutdown(wait=False, cancel_futures=True)
            # Triton 3.7 and 3.8 keep a failed compile, and would never try it again.
            kernels = self._function.device_caches[device][0]
            for key, kernel in [*kernels.items()]:
                if isinstance(kernel, _async_compile.FutureKernel):
                    del kernels[key]

    def _has_hook(self, config: Any) -> bool:
        return bool(config.pre_hook or self.tuner.user_defined_pre_hook)

    def _compile(self, config: Any) -> Any:
        return self.tuner.fn.run(*self.args, **self.meta | config.all_kwargs() | {"warmup": True})


class _Threads(ThreadPoolExecutor):
    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        return super().submit(contextvars.copy_context().run, fn, *args, **kwargs)


def serve_sweeps(begin: Callable[[Search], TimeNext], undo: contextlib.ExitStack) -> None:
    """Only a launch that has to tune reaches these two methods, so warm ones pay nothing."""
    prune, bench = Autotuner.prune_configs, Autotuner._bench

    @functools.wraps(prune)
    def prune_configs(tuner: Any, /, *positional: Any, **named: Any) -> Any:
        configs = prune(tuner, *positional, **named)
        vars(tuner)[_STATE] = [*configs] if isinstance(configs, list | tuple) else [], None
        return configs

    @functools.wraps(bench)
    def _bench(tuner: Any, /, *args: Any, config: Any, **meta: Any) -> Any:
        waiting, time_next = vars(tuner).pop(_STATE, ([], None))
        # A subclass goes its own way, and the interpreter compiles nothing.
        if not (waiting and waiting[0] is config) or triton.knobs.runtime.interpret:
            return bench(tuner, *args, config=config, **meta)
        time_next = time_next or begin(Search(tuner, waiting, args, meta, bench))
        times = time_next()
        if waiting[1:]:
            vars(tuner)[_STATE] = waiting[1:], time_next
        return times

    for name, ours, theirs in (("prune_configs", prune_configs, prune), ("_bench", _bench, bench)):
        setattr(Autotuner, name, ours)
        undo.callback(setattr, Autotuner, name, theirs)


def bypass_stored_timings(undo: contextlib.ExitStack) -> None:
    """With `cache_results`, Triton would take them from its own disk cache."""

    def check_disk_cache(_tuner: Any, _key: Any, _configs: Any, time_all: TimeNext) -> bool:
        time_all()
        return False

    undo.callback(setattr, Autotuner, "check_disk_cache", Autotuner.check_disk_cache)
    Autotuner.check_disk_cache = check_disk_cache


def as_times(measured: Any) -> Times:
    """A program's own `do_bench` may give one number."""
    return [*map(float, measured)] if isinstance(measured, list | tuple) else [float(measured)]


def record_of(times: list[Times], kernel: str, compiler: str, seconds: float) -> TuningRecord:
    """Raises ValueError if no config ran."""
    timings = [
        Timing(at, 1000 * each[0], 1, 500 * (max(each) - min(each)))
        for at, each in enumerate(times)
        if math.isfinite(each[0])
    ]
    failures = [
        FailedConfig(at, "Exception", "")
        for at, each in enumerate(times)
        if not math.isfinite(each[0])
    ]
    best = min(range(len(times)), key=times.__getitem__)
    record = TuningRecord(kernel, compiler, len(times), best, timings, failures, round(seconds, 3))
    return TuningRecord.from_json(record.to_json())


def times_of(record: TuningRecord) -> list[Times]:
    """With the record's best as the only least."""
    times = [[math.inf] * 3 for _ in range(record.configs)]
    least = next(each.mean_us for each in record.timings if each.config == record.best) / 1000
    for at, mean_us, _, margin_us in record.timings:
        median = (
            least if at == record.best else max(mean_us / 1000, math.nextafter(least, math.inf))
        )
        times[at] = [median, median - margin_us / 1000, median + margin_us / 1000]
    return times

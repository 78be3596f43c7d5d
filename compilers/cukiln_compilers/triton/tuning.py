"""What sending a sweep ahead and sharing its result need of Triton's autotuner."""

import contextlib
import contextvars
import functools
import math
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

    def time(self, position: int) -> Any:
        return self.bench(self.tuner, *self.args, config=self.configs[position], **self.meta)

    def identity(self) -> list[Any]:
        """All that Triton's own cache of timings is keyed by, except for the compiler."""
        function, tuner = self.tuner.fn, self.tuner
        while not isinstance(function, triton.JITFunction):
            function = function.fn
        named = dict(zip(tuner.arg_names, self.args, strict=False)) | self.meta
        return [
            function.cache_key,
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
            with _async_compile.AsyncCompileMode(threads, ignore_errors=True):
                for config in self.configs:
                    if not (self._has_hook(config) or self.meta.keys() & config.kwargs.keys()):
                        with contextlib.suppress(ValueError, KeyError):  # from its options
                            self._compile(config)
        finally:
            threads.shutdown(wait=False)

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
        if not (waiting and waiting[0] is config):  # a subclass goes its own way
            return bench(tuner, *args, config=config, **meta)
        time_next = time_next or begin(Search(tuner, waiting, args, meta, bench))
        times = time_next()
        if waiting[1:]:
            vars(tuner)[_STATE] = waiting[1:], time_next
        return times

    for name, ours, theirs in (("prune_configs", prune_configs, prune), ("_bench", _bench, bench)):
        setattr(Autotuner, name, ours)
        undo.callback(setattr, Autotuner, name, theirs)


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

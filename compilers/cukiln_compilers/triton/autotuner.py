"""Follows the sweeps of Triton's autotuner, which itself still runs every step of them.

Only a launch that has to tune reaches the methods that are wrapped here, so warm ones pay nothing.
"""

import contextlib
import functools
import itertools
import sys
import weakref
from collections.abc import Callable, Collection, Iterator
from contextvars import ContextVar
from typing import Any, Protocol

import triton
from triton.runtime import driver
from triton.runtime.autotuner import Autotuner

from cukiln_compilers.replacing import replace
from cukiln_compilers.triton.launch import Launch, is_tritons
from cukiln_compilers.triton.tuning import Measurement
from cukiln_core.limits import MAX_LISTED

_TIMERS = ("do_bench", "do_bench_cudagraph")
# Later releases take the length of what a pruner gives.
_ACCEPTS_ITERATORS = triton.__version__.startswith(("3.6.", "3.7."))


class SweepListener(Protocol):
    """Hears of one pass of one thread over a tuner's configs."""

    @property
    def may_store_timings(self) -> bool:
        """Says whether Triton's own cache may keep them."""

    def bench(self, launch: Launch, config: Any, stock: Callable[[], Any]) -> Any:
        """Runs `stock`, which is Triton's `_bench` for the config."""

    def measure(self, measurement: Measurement) -> Any:
        """Answers the timer that `bench` has reached."""

    def end_config(self, config: Any, times: Any) -> None:
        """Ends a config. `times` is what the tuner gets for it, after all of the program's code."""

    def skip(self) -> None:
        """Ends a sweep whose timings were in Triton's own cache."""


# It is given the configs that a tuner will time, in order, or None if we cannot know them.
# It gives None to leave the sweep alone.
Begin = Callable[[list[Any] | None], SweepListener | None]

# This thread's latest sweep. After an error its tuner holds tensors, so the reference is weak.
_latest: ContextVar[tuple[weakref.ref[Any], SweepListener | None] | None] = ContextVar(
    "latest sweep", default=None
)
_benching: ContextVar[SweepListener | None] = ContextVar("sweep in _bench", default=None)


class _SkipWrite(Exception):
    """Leaves `check_disk_cache` before it writes the timings."""


def follow_sweeps(begin: Begin, shares: bool, undo: contextlib.ExitStack) -> None:
    prune, bench = Autotuner.prune_configs, Autotuner._bench

    @functools.wraps(prune)
    def prune_configs(tuner: Any, /, *positional: Any, **named: Any) -> Any:
        pruned, configs = prune(tuner, *positional, **named), None
        caller = sys._getframe(1).f_code
        if is_tritons(caller, "warmup") or triton.knobs.runtime.interpret:
            return pruned
        is_overridden = getattr(tuner._bench, "__func__", None) is not Autotuner._bench
        if is_tritons(caller, "run") and not is_overridden:
            if isinstance(pruned, Collection):
                configs = [*pruned]
            elif shares and isinstance(pruned, Iterator) and _ACCEPTS_ITERATORS:
                configs, pruned = _read_ahead(pruned)
            if shares and not _is_ours(Autotuner._bench):
                Autotuner._bench = _reporting_times(Autotuner._bench)
        _latest.set((weakref.ref(tuner), begin(configs)))
        return pruned

    @functools.wraps(bench)
    def _bench(tuner: Any, /, *args: Any, config: Any, **meta: Any) -> Any:
        stock = functools.partial(bench, tuner, *args, config=config, **meta)
        if triton.knobs.runtime.interpret or not (sweep := _sweep_of(tuner) or begin(None)):
            return stock()
        wrapper = getattr(Autotuner._bench, "__wrapped__", None)
        if wrapper is _bench:
            wrapper = None if is_tritons(bench) else bench
        if shares:
            _intercept_drivers_timer(undo)
        token = _benching.set(sweep)
        try:
            return sweep.bench(Launch(tuner, args, meta, wrapper), config, stock)
        finally:
            _benching.reset(token)
            _latest.set((weakref.ref(tuner), sweep))  # a hook may have tuned another kernel

    replace(Autotuner, "prune_configs", prune_configs, undo)
    replace(Autotuner, "_bench", _reporting_times(_bench), undo)
    for name in _TIMERS if shares else ():
        if is_tritons(timer := getattr(triton.testing, name)):
            replace(triton.testing, name, _intercepted(timer), undo)


def guard_stored_timings(is_bypassed: bool, undo: contextlib.ExitStack) -> None:
    """Keeps the timings of a record out of Triton's disk cache, where no purge would reach them.

    With `is_bypassed`, that cache is neither read nor written.
    """
    stock = Autotuner.check_disk_cache

    @functools.wraps(stock)
    def check_disk_cache(tuner: Any, key: Any, configs: Any, time_all: Callable[[], None]) -> bool:
        sweep = _sweep_of(tuner)

        def time_and_check() -> None:
            time_all()
            if sweep and not sweep.may_store_timings:
                raise _SkipWrite

        if is_bypassed:
            time_all()
            return False
        try:
            was_stored = bool(stock(tuner, key, configs, time_and_check))
        except _SkipWrite:
            return False
        if sweep and was_stored:
            sweep.skip()
        return was_stored

    replace(Autotuner, "check_disk_cache", check_disk_cache, undo)


def _sweep_of(tuner: Any) -> SweepListener | None:
    latest = _latest.get()
    return latest[1] if latest and latest[0]() is tuner else None


def _reporting_times(bench: Callable[..., Any]) -> Callable[..., Any]:
    """Tells a sweep what its tuner gets. It goes around any wrapper, which may reject a config."""

    @functools.wraps(bench)
    def _bench(tuner: Any, /, *args: Any, **named: Any) -> Any:
        times = bench(tuner, *args, **named)
        if Autotuner._bench is _bench and (sweep := _sweep_of(tuner)):
            sweep.end_config(named.get("config"), times)
        return times

    return _bench


def _is_ours(function: Any) -> bool:
    return getattr(function, "__globals__", None) is globals()


def _read_ahead(pruned: Iterator[Any]) -> tuple[list[Any] | None, Iterator[Any]]:
    """Gives all that a pruner yields, if it ends well, and an iterator that does as it would."""
    configs: list[Any] = []
    try:
        configs.extend(itertools.islice(pruned, MAX_LISTED + 1))
    except Exception as error:
        return None, _then_raise(configs, error)
    return configs if len(configs) <= MAX_LISTED else None, (
        config for part in (configs, pruned) for config in part
    )


def _then_raise(configs: list[Any], error: Exception) -> Iterator[Any]:
    yield from configs
    raise error


def _intercepted(timer: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a timer so that the running sweep can answer it.

    A record answers the timer alone, so a program's `do_bench` around it runs on every rank.
    """

    @functools.wraps(timer)
    def measure(*given: Any, **named: Any) -> Any:
        if (sweep := _benching.get()) and given and is_tritons(given[0], "kernel_call"):
            return sweep.measure(Measurement(timer, given, named))
        return timer(*given, **named)

    return timer if _is_ours(timer) else measure


def _intercept_drivers_timer(undo: contextlib.ExitStack) -> None:
    """Wraps the timer of a driver that is not Triton's.

    Triton's drivers use a timer of `triton.testing`, but one from elsewhere may have its own.
    """
    with contextlib.suppress(AttributeError, RuntimeError):  # there is no driver, or it is frozen
        active = driver.active
        stock = active.get_benchmarker
        if not (_is_ours(stock) or type(active).__module__.startswith("triton.")):
            replace(active, "get_benchmarker", lambda: _intercepted(stock()), undo)

"""What sharing a sweep needs of cuda-tile: a kernel's identity, one trial launch, and results."""

import builtins
import hashlib
from collections.abc import Sequence
from typing import Any

import cuda.tile as ct
from cuda.tile.tune import _tune, _tune_utils

from cukiln_compilers.cutile.adapter.calls import KernelCall, active_switches
from cukiln_compilers.cutile.adapter.capture_values import Describer
from cukiln_compilers.cutile.adapter.snapshot import Snapshots
from cukiln_compilers.cutile.adapter.versions import SUPPORTED, frontend_version
from cukiln_core.mode import Optimized
from cukiln_core.tuning import MAX_MESSAGE, FailedConfig, Timing, TuningRecord
from cukiln_core.values import Json, canonical_json

# Another run may not meet these.
_PASSING = (ct.TileCompilerTimeoutError, _tune_utils.TileLaunchTimeoutError, MemoryError, OSError)


def call_without_signature(kernel: Any, target: str) -> KernelCall:
    return KernelCall(kernel._annotated_function, [], kernel._compiler_options, target)


def describe_hints(call: KernelCall) -> Json:
    return Describer(call.function, Snapshots()).value(call.hints_for_key())


def digest_of_source(call: KernelCall) -> str:
    """All that the function reaches, wherever it lies. Raises Uncapturable."""
    describer = Describer(call.function, Snapshots())
    annotations = [[name, describer.value(node)] for name, node in call.named_parameters()]
    functions = [described for described, _ in describer.functions()]
    described = [annotations, functions, describer.enums, active_switches()]
    return hashlib.sha256(canonical_json(described)).hexdigest()


def digest_of_bytecode(call: KernelCall) -> str:
    """Raises what cuda-tile raises."""
    from cukiln_compilers.cutile.adapter.frontend import run_frontend

    newest = SUPPORTED[frontend_version()][0]
    return hashlib.sha256(run_frontend(call, Optimized(3, False), newest).bytecode).hexdigest()


def run_once(stream: Any, grid: Any, kernel: Any, args: Any, timeout: float | None) -> None:
    """As a sweep's first launch of a config does, but without flushing the GPU's cache."""
    if timeout is None:
        _tune._benchmark(stream, grid, kernel, args, False)
    else:
        _tune.benchmark_with_timeout(stream, grid, kernel, args, timeout, False)


def passing_failure(result: Any) -> str | None:
    """Describes the first failure that may not be the config's own fault."""
    for _, error, message in result.failures:
        is_known = _error_named(error.__name__) is error
        if not is_known or issubclass(error, _PASSING) or "out of memory" in message.lower():
            return f"{error.__name__}: {message}"
    return None


def record_of(
    result: Any, space: Sequence[Any], kernel: str, compiler: str, seconds: float
) -> TuningRecord:
    unclaimed: dict[int, list[int]] = {}  # an object may be in the space twice
    for position, config in enumerate(space):
        unclaimed.setdefault(id(config), []).append(position)
    timings = [
        Timing(unclaimed[id(m.config)].pop(0), m.mean_us, m.num_samples, m.error_margin_us)
        for m in result.successes
    ]
    failures = [
        FailedConfig(unclaimed[id(config)].pop(0), error.__name__, message[:MAX_MESSAGE])
        for config, error, message in result.failures
    ]
    best = min(timings, key=lambda timing: timing.mean_us).config
    return TuningRecord(kernel, compiler, len(space), best, timings, failures, round(seconds, 3))


def result_of(record: TuningRecord, space: Sequence[Any]) -> Any:
    measurements = {
        position: ct.tune.Measurement(
            config=space[position], mean_us=mean, num_samples=samples, error_margin_us=margin
        )
        for position, mean, samples, margin in record.timings
    }
    return ct.tune.TuningResult(
        best=measurements[record.best],
        successes=tuple(measurements.values()),
        failures=tuple((space[at], _error_named(name), text) for at, name, text in record.failures),
    )


def _error_named(name: str) -> type[Exception]:
    """One of cuda-tile's or Python's own, or else the base class."""
    found = getattr(ct._exception, name, None) or getattr(builtins, name, None)
    return found if isinstance(found, type) and issubclass(found, Exception) else Exception

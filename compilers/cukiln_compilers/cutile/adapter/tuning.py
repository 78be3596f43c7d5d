"""What sharing a sweep needs of cuda-tile: a kernel's identity, one trial launch, and results."""

import builtins
import dataclasses
import hashlib
import re
import reprlib
from collections.abc import Mapping, Sequence
from types import BuiltinFunctionType, FunctionType
from typing import Any

import cuda.tile as ct
from cuda.tile.tune import _tune, _tune_utils

from cukiln_compilers.cutile.adapter.calls import KernelCall, active_switches
from cukiln_compilers.cutile.adapter.capture import Describer
from cukiln_compilers.cutile.adapter.snapshot import Snapshots
from cukiln_compilers.cutile.adapter.versions import SUPPORTED, frontend_version
from cukiln_compilers.cutile.request import SourceRequest
from cukiln_core.mode import Optimized
from cukiln_core.tuning import MAX_MESSAGE, FailedConfig, Timing, TuningRecord
from cukiln_core.values import Json, canonical_json

# The driver's words for a launch that this model of GPU can never make.
_LAUNCH_REFUSALS = "too many resources|too many blocks|invalid cluster size|invalid argument"
_SHORTAGES = r"out of memory|bad_alloc|memory allocation|no space left|return code (-|1[3-9]\d)"
# Before it looks at a config's timings, a search launches it this many times.
LEAST_LAUNCHES: int = _tune._WARM_UP_REPEATS + _tune._BATCH_REPEATS


def is_timed_by_stock() -> bool:
    """False if the program has replaced a part of the search, as a test suite might."""
    timing = [_tune.benchmark_with_timeout, *vars(_tune._TimingCandidate).values()]
    files = {each.__code__.co_filename for each in timing if isinstance(each, FunctionType)}
    # A dataclass's methods come from no file, or from the standard library.
    stock = {
        _tune.__file__,
        _tune_utils.__file__,
        "<string>",
        dataclasses.__file__,
        reprlib.__file__,
    }
    return files <= stock and isinstance(_tune._benchmark, BuiltinFunctionType)


def timer_settings() -> Json:
    return {name: value for name, value in vars(_tune).items() if type(value) is int}


def stream_handle(stream: Any) -> int:
    """Gives the CUstream of any stream that a launch accepts."""
    for name in ("cuda_stream", "ptr", "handle", "value"):  # of torch, CuPy, Numba and ctypes
        stream = getattr(stream, name, stream)
    return int(stream or 0)


def describe_hints(call: KernelCall) -> Json:
    return Describer(call.function, Snapshots()).value(call.hints_for_key())


def digest_of_source(call: KernelCall, request: SourceRequest | None) -> str:
    """Covers all that the function reaches, wherever it lies. Raises CannotCache.

    The call's `request` spares a second reading, unless it has enums: those of its arguments are
    among them, and would change the digest.
    """
    if request and not request.enums:
        annotations, functions, enums = request.annotations, request.functions, request.enums
    else:
        describer = Describer(call.function, Snapshots())
        annotations = [[name, describer.value(node)] for name, node in call.named_parameters()]
        functions, enums = [described for described, _ in describer.functions()], describer.enums
    described = [annotations, functions, enums, active_switches()]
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


def is_transient(error: type[Exception], message: str) -> bool:
    """Whether a config's failure may be that of one machine or one moment."""
    if re.search(_SHORTAGES, message, re.IGNORECASE):
        return True
    if error is RuntimeError:  # the class of the driver's errors, and of the timing helper's too
        return not re.search(_LAUNCH_REFUSALS, message)
    if error is ValueError:
        return not message.startswith("Grid")
    is_internal = issubclass(error, ct.TileInternalError)
    is_verdict = error is ct.TileCompilerExecutionError or not is_internal
    return not (issubclass(error, ct.TileError) and is_verdict)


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


def result_of(
    record: TuningRecord, space: Sequence[Any], errors: Mapping[int, Exception | None]
) -> Any:
    """`errors` holds those that this process has met itself, by the `id` of the config."""
    failures = [
        (space[at], type(own), str(own))
        if (own := errors.get(id(space[at])))
        else (space[at], _error_named(name), text)
        for at, name, text in record.failures
    ]
    measurements = {
        position: ct.tune.Measurement(
            config=space[position], mean_us=mean, num_samples=samples, error_margin_us=margin
        )
        for position, mean, samples, margin in record.timings
    }
    return ct.tune.TuningResult(
        best=measurements[record.best],
        successes=tuple(measurements.values()),
        failures=tuple(failures),
    )


def _error_named(name: str) -> type[Exception]:
    """One of cuda-tile's or Python's own, or else the base class."""
    found = getattr(ct._exception, name, None) or getattr(builtins, name, None)
    return found if isinstance(found, type) and issubclass(found, Exception) else Exception

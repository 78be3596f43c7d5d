"""What sharing a sweep needs of Triton: the identity of its code, and its timings as a record."""

import functools
import hashlib
import inspect
import math
import os
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import triton
from triton.backends.nvidia.compiler import get_ptxas
from triton.compiler.errors import CompileTimeAssertionFailure
from triton.runtime.errors import OutOfResources, PTXASError

from cukiln_compilers.triton.capture import Unshareable, keyed_variables
from cukiln_compilers.triton.launch import Launch, Specialization
from cukiln_compilers.triton.locations import without_locations
from cukiln_compilers.triton.lowering import WARP_SIZE
from cukiln_compilers.triton.patches import find_patches
from cukiln_compilers.triton.preview import ir_of, previewing
from cukiln_core.tuning import (
    MAX_MESSAGE,
    FailedConfig,
    NotShared,
    SweepReason,
    Timing,
    TuningRecord,
)

# Triton passes over a config that raises one of these.
CONFIG_ERRORS = (OutOfResources, CompileTimeAssertionFailure, PTXASError)

_QUANTILES = (0.5, 0.2, 0.8)
# Any other failure of ptxas may be that machine's, such as a lack of memory.
_PTXAS_REFUSALS = "Register allocation failed|Insufficient registers|uses too much"

# In milliseconds: the median, and then two quantiles. Triton picks the least such list.
Times = list[float]


class Measurement(NamedTuple):
    """A call of a timer, whose first argument launches one config."""

    timer: Callable[..., Any]
    given: tuple[Any, ...]
    named: dict[str, Any]

    def run(self) -> Any:
        return self.timer(*self.given, **self.named)

    def identity(self) -> list[Any]:
        """Names the timer and its settings. Raises NotShared unless it gives Triton's `Times`."""
        if tuple(self.named.get("quantiles") or ()) != _QUANTILES:
            raise NotShared(SweepReason.OWN_TIMER)
        return [inspect.getsource(self.timer), self.given[1:], sorted(self.named.items())]


class Identity(NamedTuple):
    """All that decides the winner but the GPU and the timer."""

    compiler: list[Any]
    # Triton's hash of a kernel misses some of what it reads, such as a module's attributes.
    first_ir: str
    configs: list[list[str]]
    keys: list[Any]


def identity_of(launch: Launch, configs: Sequence[Any], hook: object) -> Identity:
    """Raises NotShared, or what the frontend raises. `hook` is our own `add_stages`."""
    runtime = triton.knobs.runtime
    launch_hooks = (runtime.launch_enter_hook, runtime.launch_exit_hook)
    if any(map(launch.has_hook, configs)) or any(getattr(x, "calls", x) for x in launch_hooks):
        raise NotShared(SweepReason.HOOK)
    with previewing():
        specializations = [launch.specialize(config) for config in configs]
        if launch.meta.get("warmup") or not all(launch.grid_of(specializations[0])):
            raise NotShared(SweepReason.NOT_LAUNCHED)
        hashes = [[each.source.hash(), each.options.hash()] for each in specializations]
        compiler, first_ir = _compiler_of(specializations, hook), _first_ir(specializations)
    named = dict(zip(launch.tuner.arg_names, launch.args, strict=False)) | launch.meta
    return Identity(compiler, first_ir, hashes, [named.get(name) for name in launch.tuner.keys])


def require_unchanged(launch: Launch, configs: Sequence[Any], identity: Identity) -> None:
    """Raises NotShared if the program has changed what its kernel reads during the sweep."""
    with previewing():
        if _first_ir(map(launch.specialize, configs)) != identity.first_ir:
            raise NotShared(SweepReason.UNKNOWN_CODE, "it changes from one config to the next")


def can_run_winner(launch: Launch, configs: Sequence[Any], record: TuningRecord) -> bool:
    """Compiles and loads the record's best config. Raises what would have ended stock's sweep."""
    if record.configs != len(configs):
        return False
    named = launch.meta | configs[record.best].all_kwargs() | {"warmup": True}
    try:
        kernel = launch.tuner.fn.run(*launch.args, **named)
        kernel = kernel.result() if hasattr(kernel, "result") else kernel
        kernel._init_handles()
    except CONFIG_ERRORS:
        return False
    # Triton checks this only the first time that it loads a kernel.
    return bool(kernel.metadata.num_warps * WARP_SIZE <= kernel.n_max_threads)


def may_not_recur(error: Exception) -> bool:
    """Whether a config's failure may be that of one machine or one moment."""
    return isinstance(error, PTXASError) and not re.search(_PTXAS_REFUSALS, str(error))


def failure_of(position: int, error: Exception) -> FailedConfig:
    name = next(kind.__name__ for kind in CONFIG_ERRORS if isinstance(error, kind))
    return FailedConfig(position, name, str(error)[-MAX_MESSAGE:])


def record_of(
    results: Sequence[Times | FailedConfig], kernel: str, compiler: str, seconds: float
) -> TuningRecord:
    """Raises ValueError unless a config ran, and every time is a finite number."""
    times = {at: each for at, each in enumerate(results) if isinstance(each, list)}
    timings = [
        Timing(at, 1000 * float(each[0]), 1, 500 * float(max(each) - min(each)))
        for at, each in times.items()
    ]
    failures = [each for each in results if isinstance(each, FailedConfig)]
    best = min(times, key=times.__getitem__)
    record = TuningRecord(
        kernel, compiler, len(results), best, timings, failures, round(seconds, 3)
    )
    return TuningRecord.from_json(record.to_json())


def times_of(record: TuningRecord) -> dict[int, Times]:
    """Gives the times of each config that ran, with the record's best as the only least."""
    least = next(each.mean_us for each in record.timings if each.config == record.best) / 1000
    times = {}
    for at, mean_us, _, margin_us in record.timings:
        slower = max(mean_us / 1000, math.nextafter(least, math.inf))
        median = least if at == record.best else slower
        times[at] = [median, median - margin_us / 1000, median + margin_us / 1000]
    return times


def error_of(failure: FailedConfig) -> Exception:
    """An error of the class that the config raised, for a `do_bench` that catches it."""
    error: Exception = OutOfResources(0, 0, failure.message)
    if failure.error == CompileTimeAssertionFailure.__name__:
        error = CompileTimeAssertionFailure(None, None, failure.message)
    elif failure.error == PTXASError.__name__:
        error = PTXASError(failure.message)
    return error


def _first_ir(specializations: Iterable[Specialization]) -> str:
    """Gives a digest of the IR of the first config that has any."""
    for each in specializations:
        if module := ir_of(each):
            text = without_locations(str(module))
            if each.kernel and without_locations(each.kernel.asm["source"]) != text:
                raise NotShared(SweepReason.UNKNOWN_CODE, "Triton's own cache has a stale kernel")
            return hashlib.sha256(text.encode()).hexdigest()
    return ""


def _compiler_of(specializations: Sequence[Specialization], hook: object) -> list[Any]:
    backend = specializations[0].backend
    if patch := next(find_patches(backend, hook), None):
        raise NotShared(SweepReason.UNKNOWN_CODE, patch)
    if any(each.options.ir_override for each in specializations):
        raise NotShared(SweepReason.UNKNOWN_CODE, "ir_override")
    try:
        variables = sorted(keyed_variables().items())
    except Unshareable as obstacle:
        raise NotShared(SweepReason.UNKNOWN_CODE, str(obstacle)) from obstacle
    ptxas = os.path.realpath(get_ptxas(backend.target.arch).path)
    package = os.path.realpath(os.path.dirname(triton.__file__)) + os.sep
    # The files of the wheel are in the compiler's identity already.
    return [variables, ptxas.removeprefix(package) if ptxas.startswith(package) else _digest(ptxas)]


@functools.cache
def _digest(path: str) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()

"""What sharing a sweep needs of Triton: the identity of its code, and its timings as a record."""

import contextlib
import functools
import hashlib
import math
import os
import re
from collections.abc import Callable, Sequence
from types import CodeType
from typing import Any, NamedTuple

import triton
from triton.backends.nvidia.compiler import get_ptxas
from triton.compiler.errors import CompileTimeAssertionFailure
from triton.runtime.errors import OutOfResources, PTXASError

from cukiln_compilers.toolkit import Toolkit
from cukiln_compilers.triton.capture import BackEnd, Hooked, keyed_variables
from cukiln_compilers.triton.launch import Launch, Specialization
from cukiln_compilers.triton.locations import without_locations
from cukiln_compilers.triton.lowering import WARP_SIZE
from cukiln_compilers.triton.patches import FOLDER, find_patches
from cukiln_compilers.triton.preview import ir_of, previewing
from cukiln_compilers.triton.purity import is_hashed_whole
from cukiln_compilers.triton.source import SourceQuery
from cukiln_core.errors import CannotCache
from cukiln_core.tuning import (
    MAX_MESSAGE,
    FailedConfig,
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
        """Names the timer and its settings. Raises CannotCache unless it gives Triton's `Times`."""
        if tuple(self.named.get("quantiles") or ()) != _QUANTILES:
            raise CannotCache(SweepReason.OWN_TIMER)
        return [_code_of(self.timer), self.given[1:], sorted(self.named.items())]


class Identity(NamedTuple):
    """All that decides the winner but the GPU and the timer."""

    compiler: list[Any]
    ir: list[tuple[int, str]]  # a digest for the config at each of these positions
    configs: list[Any]
    keys: list[Any]
    around_timer: list[Any]


def identity_of(launch: Launch, configs: Sequence[Any], hooked: Hooked) -> Identity:
    """Raises CannotCache, or what the frontend raises."""
    runtime = triton.knobs.runtime
    launch_hooks = (runtime.launch_enter_hook, runtime.launch_exit_hook)
    if any(map(launch.has_hook, configs)) or any(getattr(x, "calls", x) for x in launch_hooks):
        raise CannotCache(SweepReason.HOOK)
    if launch.meta.get("warmup"):
        raise CannotCache(SweepReason.NOT_LAUNCHED)
    with previewing():
        specializations = [launch.specialize(config) for config in configs]
        described = [*map(_describe_config, configs, specializations)]
        compiler = _compiler_of(specializations, hooked.add_stages)
        ir = _digests_of_ir(specializations, hooked)
    if not all(launch.grid_of(specializations[0])):
        raise CannotCache(SweepReason.NOT_LAUNCHED)
    named = launch.by_name(launch.meta)
    keys = [named.get(name) for name in launch.tuner.keys]
    return Identity(compiler, ir, described, keys, [*map(_code_of, launch.around_timer)])


def require_timed(launch: Launch, configs: Sequence[Any], identity: Identity) -> None:
    """Raises CannotCache unless the kernels that have run were made from the IR in the key.

    The program may change what a kernel reads as it sweeps, or after it has compiled a config.
    """
    for position, digest in identity.ir:
        with previewing():
            kernel = launch.specialize(configs[position]).kernel
        if kernel and _digest_of_ir(kernel.asm["source"]) != digest:
            raise CannotCache(SweepReason.OTHER_CODE_TIMED)


def can_run(launch: Launch, config: Any) -> bool:
    """Compiles and loads a config. Raises what would have ended stock's sweep."""
    named = launch.meta | config.all_kwargs() | {"warmup": True}
    try:
        kernel = launch.tuner.fn.run(*launch.args, **named)
        kernel = kernel.result() if hasattr(kernel, "result") else kernel
        kernel._init_handles()
    except CONFIG_ERRORS:
        return False
    # Triton checks this only the first time that it loads a kernel.
    return bool(kernel.metadata.num_warps * WARP_SIZE <= kernel.n_max_threads)


def is_transient(error: Exception) -> bool:
    """Says whether a config's failure may be that of one machine or one moment."""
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
    """Gives an error of the class that the config raised, for a `do_bench` that catches it."""
    error: Exception = OutOfResources(0, 0, failure.message)
    if failure.error == CompileTimeAssertionFailure.__name__:
        error = CompileTimeAssertionFailure(None, None, failure.message)
    elif failure.error == PTXASError.__name__:
        error = PTXASError(failure.message)
    return error


def _describe_config(config: Any, specialization: Specialization) -> list[Any]:
    source, parameters = specialization.source, specialization.source.fn.params
    at_run_time = [config.kwargs.get(each.name) for each in parameters if not each.is_constexpr]
    return [source.hash(), specialization.options.hash(), at_run_time]


def _digests_of_ir(
    specializations: Sequence[Specialization], hooked: Hooked
) -> list[tuple[int, str]]:
    """Gives the position and the digest of each config's IR.

    A frontend is slow, so it stops at the first config if Triton's hash covers the others.
    """
    digests, is_one_enough = [], is_hashed_whole(specializations[0].source.fn)
    for position, each in enumerate(specializations):
        if module := _stored_ir(each, hooked) or ir_of(each):
            digests.append((position, _digest_of_ir(str(module))))
            if is_one_enough:
                break
    return digests


def _stored_ir(specialization: Specialization, hooked: Hooked) -> str | None:
    """Gives what the frontend would make, if some run has compiled this config."""
    with contextlib.suppress(CannotCache):
        back_end = BackEnd(hooked, specialization.backend, specialization.options)
        if served := SourceQuery(hooked.cache, back_end, specialization.source).entry.find():
            assert served.cached.intermediate
            return served.cached.intermediate.content.decode()
    return None


def _digest_of_ir(text: str) -> str:
    return hashlib.sha256(without_locations(text).encode()).hexdigest()


def _code_of(function: Any) -> list[Any]:
    """Describes a timer, or a function around one, in the same way on every machine."""
    function = function.func if isinstance(function, functools.partial) else function
    if not isinstance(code := getattr(function, "__code__", function), CodeType):
        raise CannotCache(SweepReason.OWN_TIMER)
    constants = [
        _code_of(each) if isinstance(each, CodeType) else repr(each)
        for each in code.co_consts
        if not isinstance(each, frozenset)  # whose order differs between processes
    ]
    return [code.co_code.hex(), code.co_names, constants]


def _compiler_of(specializations: Sequence[Specialization], hook: object) -> list[Any]:
    backend = specializations[0].backend
    if patch := next(find_patches(backend, hook), None):
        raise CannotCache(SweepReason.UNKNOWN_CODE, patch)
    if any(each.options.ir_override for each in specializations):
        raise CannotCache(SweepReason.UNKNOWN_CODE, "ir_override")
    variables = sorted(keyed_variables().items())
    ptxas = os.path.realpath(get_ptxas(backend.target.arch).path)
    package = os.path.realpath(FOLDER) + os.sep
    # The files of the wheel are in the compiler's identity already.
    return [variables, ptxas.removeprefix(package) if ptxas.startswith(package) else _digest(ptxas)]


@functools.cache
def _digest(path: str) -> str:
    return Toolkit(path, [path]).identity()

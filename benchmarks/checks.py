"""What bounds checks cost on a GPU: `python -m benchmarks.checks`."""

import functools
import statistics
import time
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import cuda.tile as ct
import numpy as np
from cuda.bindings import driver

import cukiln
from cukiln_compilers.checks.policy import Policy
from cukiln_compilers.cutile.adapter.kernels import with_policy
from examples import EXAMPLES
from examples.device import DeviceArray, succeeded
from examples.example import Example

ROUNDS = 41
LAUNCHES = 200


def builds_of(kernel: Any) -> dict[str, tuple[Callable[..., None], Any]]:
    return {
        "unchecked": (ct.launch, kernel),
        "cukiln.launch": (cukiln.launch, cukiln.checked(kernel)),
        "ct.launch": (ct.launch, cukiln.checked(kernel)),
        "forced": (ct.launch, with_policy(kernel, Policy(force_device_checks=True))),
    }


def interleaved_medians(timers: dict[str, Callable[[], float]]) -> dict[str, float]:
    rounds = [{name: timer() for name, timer in timers.items()} for _ in range(ROUNDS)]
    return {name: statistics.median(times[name] for times in rounds) for name in timers}


def graph_timer(launch: Callable[[int], None]) -> Callable[[], float]:
    """Microseconds on the device for one launch. A graph keeps the host's time out of it."""
    stream = succeeded(driver.cuStreamCreate(0))
    launch(int(stream))
    succeeded(driver.cuStreamBeginCapture(stream, driver.CUstreamCaptureMode(0)))
    for _ in range(LAUNCHES):
        launch(int(stream))
    graph = succeeded(driver.cuGraphInstantiate(succeeded(driver.cuStreamEndCapture(stream)), 0))
    start, end = (succeeded(driver.cuEventCreate(0)) for _ in range(2))

    def timer() -> float:
        succeeded(driver.cuEventRecord(start, stream))
        succeeded(driver.cuGraphLaunch(graph, stream))
        succeeded(driver.cuEventRecord(end, stream))
        succeeded(driver.cuEventSynchronize(end))
        return float(succeeded(driver.cuEventElapsedTime(start, end)) * 1000 / LAUNCHES)

    return timer


def device_times(example: Example) -> dict[str, float]:
    case = example.case()
    args = tuple(DeviceArray(a) if isinstance(a, np.ndarray) else a for a in case.arguments)

    def launch(launcher: Callable[..., None], kernel: Any, stream: int) -> None:
        launcher(stream, case.grid, kernel, args)

    builds = builds_of(example.kernel).items()
    return interleaved_medians(
        {name: graph_timer(functools.partial(launch, *build)) for name, build in builds}
    )


def host_times(example: Example, to_device: Callable[[Any], Any]) -> dict[str, float]:
    case = example.case()
    args = tuple(to_device(a) if isinstance(a, np.ndarray) else a for a in case.arguments)

    def timer(launcher: Callable[..., None], kernel: Any, grid: Any = case.grid) -> float:
        succeeded(driver.cuCtxSynchronize())
        started = time.perf_counter()
        for _ in range(LAUNCHES):
            launcher(0, grid, kernel, args)
        return (time.perf_counter() - started) * 1e6 / LAUNCHES

    builds = list(builds_of(example.kernel).items())[:2]
    return interleaved_medians({name: functools.partial(timer, *build) for name, build in builds})


def main() -> None:
    arrays, to_device = "plain arrays", DeviceArray
    if find_spec("torch"):
        arrays = "torch tensors"
        to_device = functools.partial(import_module("torch").tensor, device="cuda")  # type: ignore[assignment]
    print(f"Device time as a ratio to the unchecked kernel's; host time with {arrays}.\n")
    print("| Kernel | Unchecked | `cukiln.launch` | `ct.launch` | Forced | Host time added |")
    print("|---|---|---|---|---|---|")
    for name, example in EXAMPLES.items():
        device, host = device_times(example), host_times(example, to_device)
        plain = device.pop("unchecked")
        ratios = " | ".join(f"{checked / plain:.3f}" for checked in device.values())
        added = host["cukiln.launch"] - host["unchecked"]
        print(f"| `{name}` | {plain:.1f} µs | {ratios} | {added:.2f} µs |", flush=True)


if __name__ == "__main__":
    main()

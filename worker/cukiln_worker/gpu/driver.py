"""Calls the CUDA driver in this process, which must be a child made for the purpose.

With one argument, its time limit for each step, it lists the GPUs. With a GPU's ordinal as well,
it loads each cubin on standard input, after its length in 8 bytes. It answers in lines of JSON.
"""

import resource
import signal
import sys
from typing import Any

from cuda.bindings import driver

from cukiln_core.replies import frame
from cukiln_core.values import Json

_MAX_NAME = 256
# A context takes most of a second to make, and some hundreds of megabytes of the GPU to keep.
_IDLE_SECONDS = 15
_LEAST_FREE_SHARE = 0.25


class _DriverError(Exception):
    """A call of the driver failed. Its text is the name of a CUresult."""


def _list_targets() -> list[str]:
    capability = (
        driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
        driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
    )
    targets = []
    for ordinal in range(_require_success(driver.cuDeviceGetCount())):
        device = _require_success(driver.cuDeviceGet(ordinal))
        major, minor = (
            _require_success(driver.cuDeviceGetAttribute(part, device)) for part in capability
        )
        targets.append(f"sm_{major}{minor}")
    return targets


def _keep_loading(ordinal: int, seconds: int) -> None:
    device = _require_success(driver.cuDeviceGet(ordinal))
    name = _require_success(driver.cuDeviceGetName(_MAX_NAME, device)).partition(b"\0")[0]
    about = {
        "gpu": name.decode(errors="replace"),
        "driver": _require_success(driver.cuDriverGetVersion()),
    }
    mode = driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_MODE
    # In an exclusive mode, a context that is kept would lock the user's program out.
    if is_shared := _require_success(driver.cuDeviceGetAttribute(mode, device)) == 0:
        _require_success(driver.cuDevicePrimaryCtxRetain(device))
    while True:
        signal.alarm(_IDLE_SECONDS)
        if not (size := int.from_bytes(sys.stdin.buffer.read(8))):
            return
        signal.alarm(seconds)
        cubin = sys.stdin.buffer.read(size)
        _require_success(
            driver.cuCtxSetCurrent(_require_success(driver.cuDevicePrimaryCtxRetain(device)))
        )
        _say({"loading": True})  # from here on, a crash may be the cubin's doing
        _say({"loaded": about | {"functions": _functions_in(cubin)}})
        _, free, total = driver.cuMemGetInfo()
        if not is_shared or free < total * _LEAST_FREE_SHARE:
            return


def _functions_in(cubin: bytes) -> Json:
    module = _require_success(driver.cuModuleLoadData(cubin))
    count = _require_success(driver.cuModuleGetFunctionCount(module))
    functions = _require_success(driver.cuModuleEnumerateFunctions(count, module)) if count else []
    described = dict(map(_describe, functions))
    _require_success(driver.cuModuleUnload(module))
    return described


def _describe(function: Any) -> tuple[str, Json]:
    _require_success(driver.cuFuncLoad(function))
    attributes = {
        "registers": driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_NUM_REGS,
        "shared_bytes": driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES,
    }
    return _require_success(driver.cuFuncGetName(function)).decode(errors="replace"), {
        name: _require_success(driver.cuFuncGetAttribute(attribute, function))
        for name, attribute in attributes.items()
    }


def _require_success(returned: tuple[Any, ...]) -> Any:
    status, *values = returned
    if status != driver.CUresult.CUDA_SUCCESS:
        raise _DriverError(status.name)
    return values[0] if values else None


def _say(members: Json) -> None:
    sys.stdout.buffer.write(frame(members))
    sys.stdout.buffer.flush()


def main(seconds: int, ordinal: int | None = None) -> None:
    signal.alarm(seconds)  # the worker has a deadline too, but may itself be killed
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    try:
        _require_success(driver.cuInit(0))
        _say({"targets": _list_targets()}) if ordinal is None else _keep_loading(ordinal, seconds)
    except Exception as error:  # the bindings raise when the library, or a function, is absent
        _say({"error": str(error)})


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))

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

_LONGEST_NAME = 256
# A context takes most of a second to make, and some hundreds of megabytes of the GPU to keep.
_IDLE_SECONDS = 15
_LEAST_FREE_SHARE = 0.25


class _DriverError(Exception):
    """Its text is the name of a CUresult."""


def _list_targets() -> list[str]:
    capability = (
        driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
        driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
    )
    targets = []
    for ordinal in range(_checked(driver.cuDeviceGetCount())):
        device = _checked(driver.cuDeviceGet(ordinal))
        major, minor = (_checked(driver.cuDeviceGetAttribute(part, device)) for part in capability)
        targets.append(f"sm_{major}{minor}")
    return targets


def _keep_loading(ordinal: int, seconds: int) -> None:
    device = _checked(driver.cuDeviceGet(ordinal))
    name = _checked(driver.cuDeviceGetName(_LONGEST_NAME, device)).partition(b"\0")[0]
    about = {"gpu": name.decode(errors="replace"), "driver": _checked(driver.cuDriverGetVersion())}
    mode = driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_MODE
    # In an exclusive mode, a context that is kept would lock the user's program out.
    if is_shared := _checked(driver.cuDeviceGetAttribute(mode, device)) == 0:
        _checked(driver.cuDevicePrimaryCtxRetain(device))
    while True:
        signal.alarm(_IDLE_SECONDS)
        if not (size := int.from_bytes(sys.stdin.buffer.read(8))):
            return
        signal.alarm(seconds)
        cubin = sys.stdin.buffer.read(size)
        _checked(driver.cuCtxSetCurrent(_checked(driver.cuDevicePrimaryCtxRetain(device))))
        _say({"loading": True})  # from here on, a crash may be the cubin's doing
        _say({"loaded": about | {"functions": _functions_in(cubin)}})
        _, free, total = driver.cuMemGetInfo()
        if not is_shared or free < total * _LEAST_FREE_SHARE:
            return


def _functions_in(cubin: bytes) -> Json:
    module = _checked(driver.cuModuleLoadData(cubin))
    count = _checked(driver.cuModuleGetFunctionCount(module))
    functions = _checked(driver.cuModuleEnumerateFunctions(count, module)) if count else []
    described = dict(map(_describe, functions))
    _checked(driver.cuModuleUnload(module))
    return described


def _describe(function: Any) -> tuple[str, Json]:
    _checked(driver.cuFuncLoad(function))
    attributes = {
        "registers": driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_NUM_REGS,
        "shared_bytes": driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES,
    }
    return _checked(driver.cuFuncGetName(function)).decode(errors="replace"), {
        name: _checked(driver.cuFuncGetAttribute(attribute, function))
        for name, attribute in attributes.items()
    }


def _checked(returned: tuple[Any, ...]) -> Any:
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
        _checked(driver.cuInit(0))
        _say({"targets": _list_targets()}) if ordinal is None else _keep_loading(ordinal, seconds)
    except Exception as error:  # the bindings raise when the library, or a function, is absent
        _say({"error": str(error)})


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))

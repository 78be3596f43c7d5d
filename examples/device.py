"""Just enough of the CUDA driver to put a NumPy array on the GPU, so the examples need no torch."""

import weakref
from typing import Any

import numpy as np
from cuda.bindings import driver
from numpy.typing import NDArray


def has_gpu() -> bool:
    try:
        succeeded(driver.cuInit(0))
        return bool(succeeded(driver.cuDeviceGetCount()))
    except (RuntimeError, OSError):
        return False


class DeviceArray:
    def __init__(self, host: NDArray[Any]) -> None:
        succeeded(driver.cuInit(0))
        succeeded(driver.cuCtxSetCurrent(succeeded(driver.cuDevicePrimaryCtxRetain(0))))
        self._host = np.ascontiguousarray(host)
        self._address = int(succeeded(driver.cuMemAlloc(max(host.nbytes, 1))))
        weakref.finalize(self, driver.cuMemFree, self._address)
        succeeded(driver.cuMemcpyHtoD(self._address, self._host.ctypes.data, host.nbytes))
        self.shape = host.shape
        self.__cuda_array_interface__ = {
            "version": 3,
            "shape": host.shape,
            "typestr": host.dtype.str,
            "strides": self._host.strides,
            "data": (self._address, False),
        }

    def to_numpy(self) -> NDArray[Any]:
        result = np.empty_like(self._host)
        succeeded(driver.cuCtxSynchronize())
        succeeded(driver.cuMemcpyDtoH(result.ctypes.data, self._address, result.nbytes))
        return result


def succeeded(returned: tuple[Any, ...]) -> Any:
    status, *values = returned
    if status != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"the CUDA driver returned {status.name}")
    return values[0] if values else None

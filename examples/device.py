"""Just enough of the CUDA driver to put a NumPy array on the GPU, so the examples need no torch."""

import weakref
from typing import Any

import numpy as np
from cuda.bindings import driver
from numpy.typing import NDArray


def has_gpu() -> bool:
    try:
        _checked(driver.cuInit(0))
        return bool(_checked(driver.cuDeviceGetCount()))
    except (RuntimeError, OSError):
        return False


class DeviceArray:
    def __init__(self, host: NDArray[Any]) -> None:
        _checked(driver.cuInit(0))
        _checked(driver.cuCtxSetCurrent(_checked(driver.cuDevicePrimaryCtxRetain(0))))
        self._host = np.ascontiguousarray(host)
        self._address = int(_checked(driver.cuMemAlloc(max(host.nbytes, 1))))
        weakref.finalize(self, driver.cuMemFree, self._address)
        _checked(driver.cuMemcpyHtoD(self._address, self._host.ctypes.data, host.nbytes))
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
        _checked(driver.cuCtxSynchronize())
        _checked(driver.cuMemcpyDtoH(result.ctypes.data, self._address, result.nbytes))
        return result


def _checked(returned: tuple[Any, ...]) -> Any:
    status, *values = returned
    if status != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"the CUDA driver returned {status.name}")
    return values[0] if values else None

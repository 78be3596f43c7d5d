"""Which GPU a sweep would be timed on. By ctypes, since a client has no cuda-bindings."""

import ctypes

from cukiln_core.errors import CannotCache
from cukiln_core.tuning import SweepReason
from cukiln_core.values import Json

_MAX_NAME = 256
# CUdevice_attribute. The count tells the slices of a partitioned GPU apart.
_MULTIPROCESSOR_COUNT, _CAPABILITY_MAJOR, _CAPABILITY_MINOR = 16, 75, 76


def describe_gpu(stream: int = 0) -> tuple[str, Json]:
    """Gives the target and the model of the GPU that runs a CUstream's work."""
    try:
        driver = _Driver()
        models = [driver.model_of(device) for device in driver.devices_of(stream)]
    except (OSError, AttributeError) as error:
        raise CannotCache(SweepReason.UNKNOWN_GPU, str(error)) from error
    if not models or any(model != models[0] for model in models):
        raise CannotCache(SweepReason.UNKNOWN_GPU, "the thread has no context, and the GPUs differ")
    return models[0]


class _Driver:
    def __init__(self) -> None:
        self._library = ctypes.CDLL("libcuda.so.1")
        self._call("cuInit", 0)

    def devices_of(self, stream: int) -> list[int]:
        """The default stream of a thread that has no context may be that of any device."""
        if stream:
            context, current = ctypes.c_void_p(), ctypes.c_void_p()
            self._call("cuStreamGetCtx", ctypes.c_void_p(stream), ctypes.byref(context))
            self._call("cuCtxGetCurrent", ctypes.byref(current))
            if context.value != current.value:
                return [self._device_of(context)]
        if not self._library.cuCtxGetDevice(ctypes.byref(device := ctypes.c_int())):
            return [device.value]
        return [self._number("cuDeviceGet", n) for n in range(self._number("cuDeviceGetCount"))]

    def model_of(self, device: int) -> tuple[str, Json]:
        name = ctypes.create_string_buffer(_MAX_NAME)
        self._call("cuDeviceGetName", name, _MAX_NAME, device)
        count, major, minor = (
            self._number("cuDeviceGetAttribute", which, device)
            for which in (_MULTIPROCESSOR_COUNT, _CAPABILITY_MAJOR, _CAPABILITY_MINOR)
        )
        return f"sm_{major}{minor}", [name.value.decode(errors="replace"), count]

    def _device_of(self, context: ctypes.c_void_p) -> int:
        self._call("cuCtxPushCurrent_v2", context)
        try:
            return self._number("cuCtxGetDevice")
        finally:
            self._call("cuCtxPopCurrent_v2", ctypes.byref(ctypes.c_void_p()))

    def _number(self, function: str, *arguments: object) -> int:
        self._call(function, ctypes.byref(number := ctypes.c_int()), *arguments)
        return number.value

    def _call(self, function: str, *arguments: object) -> None:
        if status := getattr(self._library, function)(*arguments):
            raise OSError(f"{function} returned {status}")

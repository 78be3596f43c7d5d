"""Which GPU a sweep would be timed on."""

import ctypes

from cukiln_core.values import Json

_MAX_NAME = 256
# CUdevice_attribute. The count tells the slices of a partitioned GPU apart.
_MULTIPROCESSOR_COUNT, _CAPABILITY_MAJOR, _CAPABILITY_MINOR = 16, 75, 76


def current_gpu() -> tuple[str, Json]:
    """Its target and its model. Raises OSError. By ctypes, since a client has no cuda-bindings."""
    driver, device = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()

    def call(function: str, *arguments: object) -> None:
        if status := getattr(driver, function)(*arguments):
            raise OSError(f"{function} returned {status}")

    def attribute(which: int) -> int:
        call("cuDeviceGetAttribute", ctypes.byref(value := ctypes.c_int()), which, device)
        return value.value

    call("cuInit", 0)
    if driver.cuCtxGetDevice(ctypes.byref(device)):  # this thread has no context yet
        call("cuDeviceGet", ctypes.byref(device), 0)
    call("cuDeviceGetName", name := ctypes.create_string_buffer(_MAX_NAME), _MAX_NAME, device)
    target = f"sm_{attribute(_CAPABILITY_MAJOR)}{attribute(_CAPABILITY_MINOR)}"
    return target, [name.value.decode(errors="replace"), attribute(_MULTIPROCESSOR_COUNT)]

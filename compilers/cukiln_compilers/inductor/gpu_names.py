"""Asks NVIDIA's management library for the model of this machine's GPUs, which needs no CUDA."""

import ctypes
import functools

_MAX_NAME = 96


@functools.cache
def name_of_every_gpu() -> str | None:
    """Gives the model of this machine's GPUs, or None unless they all have the same."""
    try:
        library = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return None
    if library.nvmlInit_v2():
        return None
    try:
        library.nvmlDeviceGetCount_v2(ctypes.byref(count := ctypes.c_uint()))
        names = {_name_of(library, index) for index in range(count.value)}
    finally:
        library.nvmlShutdown()
    return names.pop() if len(names) == 1 else None


def _name_of(library: ctypes.CDLL, index: int) -> str | None:
    device, name = ctypes.c_void_p(), ctypes.create_string_buffer(_MAX_NAME)
    if library.nvmlDeviceGetHandleByIndex_v2(index, ctypes.byref(device)):
        return None
    status = library.nvmlDeviceGetName(device, name, _MAX_NAME)
    return None if status else name.value.decode(errors="replace")

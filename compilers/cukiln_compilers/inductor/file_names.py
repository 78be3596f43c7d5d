"""Reads the file of one of Inductor's kernels, to name it alike on every device of a job."""

import base64
import hashlib
import os
import re

_NAME = r"c[a-z2-7]{51}\.py"
_GPU = rb"(DeviceProperties\(type=['\"]cuda['\"], index=)(\d+)(,[^)]* cc=(\d+))"
_HASH_DIGITS = 51


def name_on_any_device(path: str) -> str:
    """Gives the name that a kernel's file has for device 0.

    Any other file keeps its name. Inductor names a file by a hash of its text, which holds the
    index of the device.
    """
    if not (text := _text_of(path)):
        return os.path.basename(path)
    on_the_first = re.sub(_GPU, rb"\g<1>0\3", text)
    digits = base64.b32encode(hashlib.sha256(on_the_first).digest())[:_HASH_DIGITS]
    return f"c{digits.decode().lower()}.py"


def gpu_in_file(path: str) -> tuple[int, int] | None:
    """Gives the index and the capability of the NVIDIA GPU that the kernel is for."""
    found = re.search(_GPU, _text_of(path))
    return (int(found[2]), int(found[4])) if found else None


def heuristic_in_file(path: str) -> str:
    found = re.search(rb"@triton_heuristics\.(\w+)\(", _text_of(path))
    return found[1].decode() if found else ""


def _text_of(path: str) -> bytes:
    if not re.fullmatch(_NAME, os.path.basename(path)):
        return b""
    try:
        with open(path, "rb") as file:
            return file.read().strip()
    except OSError:  # the program has cleared Inductor's cache
        return b""

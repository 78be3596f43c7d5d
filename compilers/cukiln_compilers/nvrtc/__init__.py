"""CUDA C++ through NVRTC."""

from enum import StrEnum


class NvrtcReason(StrEnum):
    CLOCK = "depends on the clock"  # a worker compiled it, and nothing was stored
    OWN_FILES = "includes that cannot travel"

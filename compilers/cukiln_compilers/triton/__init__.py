"""Triton for NVIDIA's GPUs. Only this folder imports Triton."""

from enum import StrEnum

from cukiln_core.log import know_framework

know_framework("triton", frontend="triton.compiler.code_generator")


class TritonReason(StrEnum):
    # The frontend had to run before the kernel could be looked up.
    UNPROVEN_SOURCE = "Triton kernel keyed by its IR"
    # This machine compiled it or assembled its PTX, and may not upload the result.
    OWN_PTXAS = "Triton uses another ptxas"
    OWN_LIBRARY = "Triton uses another libdevice"
    # Triton's own stages ran, and nothing was stored.
    UNKNOWN_TRITON = "unknown Triton"
    OTHER_BACK_END = "another Triton back end"
    PATCHED_TRITON = "Triton is patched"
    TRITON_SETTING = "Triton setting not shared"


class TritonSweepReason(StrEnum):
    STORED_BY_TRITON = "Triton's own cache had the timings"

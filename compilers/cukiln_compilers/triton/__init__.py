"""Triton's NVIDIA back end, from its IR to a cubin. Only this folder imports Triton."""

from enum import StrEnum

from cukiln_core.log import know_framework

know_framework("triton", frontend="triton.compiler.code_generator")


class TritonReason(StrEnum):
    # Triton's own stages ran.
    NO_TRITON = "no worker has this Triton"
    UNKNOWN_TRITON = "unknown Triton"
    OTHER_BACK_END = "another Triton back end"
    PATCHED_TRITON = "Triton is patched"
    TRITON_SETTING = "Triton setting not shared"
    # A worker made the PTX, and the client assembled it.
    OWN_PTXAS = "Triton uses another ptxas"


class TritonSweepReason(StrEnum):
    STORED_BY_TRITON = "Triton's own cache had the timings"

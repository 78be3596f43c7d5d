"""NVIDIA's assembler for Tile IR."""

from enum import StrEnum


class TileirasReason(StrEnum):
    PICKING_SCRIPT = "tileiras picks its toolchain"
    UNKNOWN_FLAG = "flag not understood"

"""NVRTC gives tile kernels as Tile IR, and leaves them out of the PTX and the cubin."""

from collections.abc import Iterable

TILE_KERNELS_REFUSED = (
    "the source has tile kernels, which NVRTC gives only as Tile IR, and compile_nvrtc returns "
    "only PTX and cubins. Pass --simt-only to leave them out, or give the Tile IR to compile_tileir"
)


def enables_tiles(flags: Iterable[str]) -> bool:
    names = {flag.strip().lstrip("-") for flag in flags}
    return "simt-only" not in names and bool(names & {"enable-tile", "tile-only"})

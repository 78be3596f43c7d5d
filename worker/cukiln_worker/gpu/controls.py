"""The load check's control: a request too plain to go wrong, for the same compiler and mode."""

from cukiln_core.requests import TILE_IR_MAGIC, BytecodeRequest, FinalRequest, NvrtcRequest
from cukiln_worker.compilers.cutile.versions import empty_modules

_BYTECODE_VERSION = slice(len(TILE_IR_MAGIC), len(TILE_IR_MAGIC) + 2)
_ELF_TYPE = slice(16, 18)
_RELOCATABLE = b"\x01\x00"


def control_for(request: FinalRequest, cubin: bytes) -> FinalRequest | None:
    """None for a cubin that need not load alone: it waits for a linker, or for the sanitizer."""
    if request.assembly.memcheck or cubin[_ELF_TYPE] == _RELOCATABLE:
        return None
    if isinstance(request, NvrtcRequest):
        source = "__global__ void control() {}"
        return NvrtcRequest(request.assembly, source, None, [], {}, [], [], {}, "")
    for _, module in empty_modules():
        if module[_BYTECODE_VERSION] == request.bytecode[_BYTECODE_VERSION]:
            return BytecodeRequest(request.assembly, module, "control")
    return None

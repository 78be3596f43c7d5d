"""Well-formed entries that no compiler made, for the parts that only keep and move them."""

from cukiln_compilers.tileiras.request import BytecodeRequest
from cukiln_core.entries import CubinEntry, SourceEntry, encode_entry
from cukiln_core.mode import Optimized
from cukiln_core.requests import Assembly

ASSEMBLY = Assembly("a" * 64, "sm_90", Optimized(3, False), False)


def bytecode_request(bytecode=b"bytecode", kernel="kernel"):
    return BytecodeRequest(ASSEMBLY, bytecode, kernel)


def cubin_entry(key, cubin=b"cubin"):
    return encode_entry(CubinEntry(key, ASSEMBLY, [], "", 1.0, cubin))


def source_entry(key, bytecode_key, bytecode=b"bytecode"):
    return encode_entry(
        SourceEntry(key, ASSEMBLY, bytecode_key, ["k"], [], [0], None, 1.0, bytecode)
    )

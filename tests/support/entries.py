"""Well-formed entries that no compiler made, for the parts that only keep and move them."""

from cukiln_compilers.tileiras.request import BytecodeRequest
from cukiln_core.entries import IntermediateEntry, OutputEntry, encode_entry
from cukiln_core.mode import Optimized
from cukiln_core.requests import Assembly

ASSEMBLY = Assembly("a" * 64, "sm_90", Optimized(3, False), False)


def bytecode_request(bytecode=b"bytecode", kernel="kernel"):
    return BytecodeRequest(ASSEMBLY, bytecode, kernel)


def cubin_entry(key, cubin=b"cubin"):
    return encode_entry(OutputEntry(key, ASSEMBLY, [], "", 1.0, {"cubin": cubin, "extras": b""}))


def source_entry(key, bytecode_key, bytecode=b"bytecode"):
    details = {"symbols": ["k"], "warnings": [], "reached": [0], "findings": None}
    return encode_entry(IntermediateEntry(key, ASSEMBLY, bytecode_key, 1.0, bytecode, details))

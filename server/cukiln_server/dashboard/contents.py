"""What an entry's page says of the stored bytes."""

import struct
from collections.abc import Iterator

from cukiln_core.checks.report import Findings
from cukiln_core.cubin import is_whole_cubin
from cukiln_core.entries import Answer
from cukiln_server.database import Row

_SECTION_TABLE = struct.Struct("<40xQ10xHH")
_SECTION = struct.Struct("<4xI16xQQ")
_ATTRIBUTE = struct.Struct("<BBH")
_CUDA_INFO = 0x70000000
_HAS_PAYLOAD, _REGISTER_COUNT = 4, 0x2F
_PLACEMENTS = ("discharged", "hoisted", "in_place", "unchecked")


def contents_of(answer: Answer) -> Row:
    source, cubin = answer.source, answer.cubin
    findings = source.findings if source else None
    reports = [Findings.from_json(found, {}).report for found in findings or ()]
    return {
        "flags": cubin.flags,
        "log": cubin.log,
        "registers": max(_register_counts(cubin.cubin), default=None),
        "load_check": cubin.load_check,
        "checks": [{name: getattr(report, name) for name in _PLACEMENTS} for report in reports],
        "bytecode_bytes": len(source.bytecode) if source else None,
        "stored_bytes": len(answer.to_bytes()),
    }


def _register_counts(cubin: bytes) -> Iterator[int]:
    """From the cubin's own attributes, since most workers have no GPU to ask."""
    if not is_whole_cubin(cubin):
        return
    table, step, sections = _SECTION_TABLE.unpack_from(cubin)
    for header in range(table, table + step * sections, step):
        kind, at, size = _SECTION.unpack_from(cubin, header)
        end = min(at + size, len(cubin))
        while kind == _CUDA_INFO and at + _ATTRIBUTE.size <= end:
            form, attribute, length = _ATTRIBUTE.unpack_from(cubin, at)
            at += _ATTRIBUTE.size + (length if form == _HAS_PAYLOAD else 0)
            if (form, attribute, length) == (_HAS_PAYLOAD, _REGISTER_COUNT, 8):
                yield int.from_bytes(cubin[at - 4 : at], "little")  # after the function's index

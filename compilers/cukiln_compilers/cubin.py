"""Reads a cubin's ELF: whether it is whole, and the registers that it uses."""

import struct
from collections.abc import Iterator

_ELF_HEADER = struct.Struct("<4sB13xH12xQQ6xHHHH")
_SECTION = struct.Struct("<4xI16xQQ")
_ATTRIBUTE = struct.Struct("<BBH")
_CUDA_INFO = 0x70000000
_HAS_PAYLOAD, _REGISTER_COUNT = 4, 0x2F
_ELF_64_BIT = 2
_MACHINE_CUDA = 190
_SECTION_HOLDS_FILE_BYTES = range(1, 8)  # PROGBITS to NOTE; others may only reserve memory


def is_whole_cubin(cubin: bytes) -> bool:
    """Says whether it is a CUDA ELF file in which every table and section lies inside the file."""
    sections = _sections(cubin)
    return bool(sections) and all(
        offset + size <= len(cubin)
        for kind, offset, size in sections
        if kind in _SECTION_HOLDS_FILE_BYTES
    )


def is_relocatable(cubin: bytes) -> bool:
    return cubin[16:18] == b"\x01\x00"  # ET_REL


def register_counts(cubin: bytes) -> Iterator[int]:
    """Yields each function's count of registers, from the cubin's own attributes."""
    for kind, at, size in _sections(cubin):
        end = min(at + size, len(cubin))
        while kind == _CUDA_INFO and at + _ATTRIBUTE.size <= end:
            form, attribute, length = _ATTRIBUTE.unpack_from(cubin, at)
            at += _ATTRIBUTE.size + (length if form == _HAS_PAYLOAD else 0)
            if (form, attribute, length) == (_HAS_PAYLOAD, _REGISTER_COUNT, 8):
                yield int.from_bytes(cubin[at - 4 : at], "little")  # after the function's index


def _sections(cubin: bytes) -> list[tuple[int, ...]]:
    """Gives the kind, offset and size of each. None of them if the headers are not sound."""
    if len(cubin) < _ELF_HEADER.size:
        return []
    magic, width, machine, segments_at, sections_at, *tables = _ELF_HEADER.unpack_from(cubin)
    segment_size, segment_count, section_size, section_count = tables
    ends = (segments_at + segment_size * segment_count, sections_at + section_size * section_count)
    if (magic, width, machine) != (b"\x7fELF", _ELF_64_BIT, _MACHINE_CUDA):
        return []
    if max(ends) > len(cubin) or section_size < _SECTION.size:
        return []
    return [_SECTION.unpack_from(cubin, at) for at in range(sections_at, ends[1], section_size)]

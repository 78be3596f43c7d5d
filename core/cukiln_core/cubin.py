"""Tells a whole cubin from what a broken assembler leaves behind."""

import struct

_ELF_HEADER = struct.Struct("<4sB13xH12xQQ6xHHHH")
_SECTION = struct.Struct("<4xI16xQQ")
_ELF_64_BIT = 2
_MACHINE_CUDA = 190
_SECTION_HOLDS_FILE_BYTES = range(1, 8)  # PROGBITS to NOTE; others may only reserve memory


def is_whole_cubin(cubin: bytes) -> bool:
    """True for a CUDA ELF file in which every table and section lies inside the file."""
    if len(cubin) < _ELF_HEADER.size:
        return False
    magic, width, machine, segments_at, sections_at, *tables = _ELF_HEADER.unpack_from(cubin)
    segment_size, segment_count, section_size, section_count = tables
    ends = (segments_at + segment_size * segment_count, sections_at + section_size * section_count)
    if (magic, width, machine) != (b"\x7fELF", _ELF_64_BIT, _MACHINE_CUDA):
        return False
    if max(ends) > len(cubin) or section_size < _SECTION.size or not section_count:
        return False
    sections = (_SECTION.unpack_from(cubin, at) for at in range(sections_at, ends[1], section_size))
    return all(
        offset + size <= len(cubin)
        for kind, offset, size in sections
        if kind in _SECTION_HOLDS_FILE_BYTES
    )

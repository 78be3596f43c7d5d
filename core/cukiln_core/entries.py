"""The entry format, the same in Redis, on the wire and on a client's disk.

    offset  size
         0     4  "KILN"
         4     1  format version: 1
         5     1  kind: "S" for a source entry, "C" for a cubin entry
         6     4  h, the length of the header, big-endian
        10     4  p, the length of the payload
        14     h  header: JSON, which names the entry's own key
      14+h     p  payload, compressed with zlib: the bytecode; or extras, a newline, and the cubin
    14+h+p    32  SHA-256 of all that comes before

A reader ignores members of the header that it does not know.
An answer to a request is a cubin entry, preceded by the source entry on the source route.
"""

import hashlib
import json
import struct
import zlib
from typing import NamedTuple

from cukiln_core.errors import DamagedEntry
from cukiln_core.keys import BytecodeKey, Key, SourceKey
from cukiln_core.limits import MAX_CUBIN_BYTES
from cukiln_core.requests import Assembly
from cukiln_core.values import Json, canonical_json, from_members

_PREFIX = struct.Struct(">4sBcII")
ENTRY_MAGIC = b"KILN"
_VERSION = 1
_CHECKSUM_BYTES = 32
_LONGEST_PAYLOAD = 2 * MAX_CUBIN_BYTES


class SourceEntry(NamedTuple):
    """All that the frontend said. Many of these may lead to one cubin entry."""

    key: SourceKey
    assembly: Assembly
    bytecode_key: BytecodeKey
    symbols: list[str]
    warnings: list[list[str]]  # each the name of a category, and a message
    reached: list[int]  # the request's functions that the frontend inlined, by index
    findings: Json  # the ladder's, for each signature of a checked kernel
    seconds: float
    bytecode: bytes


class CubinEntry(NamedTuple):
    """All that the assembler, or NVRTC, made."""

    key: BytecodeKey
    assembly: Assembly
    flags: list[str]
    log: str
    seconds: float
    cubin: bytes  # empty when NVRTC made only PTX
    # One line of JSON, or nothing: remarks, or PTX and lowered names. Few readers parse it.
    extras: bytes = b""
    load_check: Json = None  # what a driver said of it, as in docs/workers.md; None if not checked
    cpu_seconds: float | None = None  # far below `seconds` if the worker was short of CPU


Entry = SourceEntry | CubinEntry
_KINDS: dict[bytes, type[Entry]] = {b"S": SourceEntry, b"C": CubinEntry}


def encode_entry(entry: Entry) -> bytes:
    members: Json = entry._asdict() | {"assembly": entry.assembly.to_json()}
    if isinstance(entry, SourceEntry):
        kind, payload = b"S", members.pop("bytecode")
    else:
        kind, payload = b"C", members.pop("extras") + b"\n" + members.pop("cubin")
        members = {name: member for name, member in members.items() if member is not None}
    payload = zlib.compress(payload)
    header = canonical_json(members)
    body = _PREFIX.pack(ENTRY_MAGIC, _VERSION, kind, len(header), len(payload)) + header + payload
    return body + hashlib.sha256(body).digest()


def decode_entry(stored: bytes, key: Key) -> Entry:
    """Raises DamagedEntry unless `stored` is one whole entry, made for `key`."""
    entry, packed = _without_payload(stored, key)
    try:
        if isinstance(entry, SourceEntry):
            return entry._replace(bytecode=_inflate(packed))
        extras, cubin = _inflate(packed).split(b"\n", 1)
        return entry._replace(cubin=cubin, extras=extras)
    except (ValueError, zlib.error) as error:
        raise DamagedEntry(f"the entry is malformed: {error!r}") from error


def key_that_follows(stored: bytes, key: Key) -> BytecodeKey | None:
    """That of a source entry's cubin. Checks as `decode_entry` does, but unpacks no payload."""
    entry, _ = _without_payload(stored, key)
    return entry.bytecode_key if isinstance(entry, SourceEntry) else None


class Answer(NamedTuple):
    """The checked entries that answer one request, and the bytes of each by its key."""

    source: SourceEntry | None
    cubin: CubinEntry
    encoded: dict[Key, bytes]

    @property
    def key(self) -> Key:
        return (self.source or self.cubin).key

    def to_bytes(self) -> bytes:
        return b"".join(self.encoded.values())

    @classmethod
    def from_bytes(cls, received: bytes, key: Key) -> "Answer":
        end = _layout(received)[2] + _CHECKSUM_BYTES
        head, tail = received[:end], received[end:]
        first = decode_entry(head, key)
        if isinstance(first, CubinEntry):
            return cls(None, first, {key: head})
        second = decode_entry(tail, first.bytecode_key)
        if not isinstance(second, CubinEntry):
            raise DamagedEntry("a source entry must lead to a cubin")
        return cls(first, second, {key: head, second.key: tail})


def _without_payload(stored: bytes, key: Key) -> tuple[Entry, bytes]:
    """And the payload, still packed."""
    kind, header_end, payload_end = _layout(stored)
    if hashlib.sha256(stored[:payload_end]).digest() != stored[payload_end:]:
        raise DamagedEntry("the checksum does not match")
    try:
        members = json.loads(stored[_PREFIX.size : header_end]) | {"bytecode": b"", "cubin": b""}
        members["assembly"] = Assembly.from_json(members["assembly"])
        entry: Entry = from_members(_KINDS[kind], members)
    except (KeyError, TypeError, ValueError, RecursionError) as error:
        raise DamagedEntry(f"the entry is malformed: {error!r}") from error
    if entry.key != key:
        raise DamagedEntry("the entry belongs to another key")
    return entry, stored[header_end:payload_end]


def _layout(stored: bytes) -> tuple[bytes, int, int]:
    if len(stored) < _PREFIX.size:
        raise DamagedEntry("the entry is cut short")
    magic, version, kind, header_size, payload_size = _PREFIX.unpack_from(stored)
    if (magic, version) != (ENTRY_MAGIC, _VERSION):
        raise DamagedEntry(f"not an entry of format {_VERSION}")
    header_end = _PREFIX.size + header_size
    return kind, header_end, header_end + payload_size


def _inflate(payload: bytes) -> bytes:
    inflater = zlib.decompressobj()
    content = inflater.decompress(payload, _LONGEST_PAYLOAD + 1)
    if not inflater.eof or len(content) > _LONGEST_PAYLOAD:
        raise ValueError("the payload is cut short, or over the size limit")
    return content

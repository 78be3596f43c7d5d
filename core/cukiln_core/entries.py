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
The cached result of a request is a cubin entry, preceded by the source entry on the source route.
"""

import contextlib
import hashlib
import json
import struct
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple, Self, cast

from cukiln_core.errors import DamagedEntry
from cukiln_core.keys import BytecodeKey, Key, SourceKey
from cukiln_core.limits import MAX_CUBIN_BYTES
from cukiln_core.requests import Assembly
from cukiln_core.values import Json, canonical_json, from_members

_PREFIX = struct.Struct(">4sBcII")
PREFIX_BYTES = _PREFIX.size
ENTRY_MAGIC = b"KILN"
TUNING_MAGIC = b"cukiln tuning "  # of the records that lie among the entries of a local cache
_VERSION = 1
_CHECKSUM_BYTES = 32
_MAX_PAYLOAD = 2 * MAX_CUBIN_BYTES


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
    # Each call to the C library that gave a constant: its name, its arguments and its result.
    library_calls: list[list[str]] | None = None


class CubinEntry(NamedTuple):
    """All that the last stage made."""

    key: BytecodeKey
    assembly: Assembly
    flags: list[str]
    log: str
    seconds: float
    cubin: bytes  # empty when NVRTC made only PTX
    # One line of JSON, or nothing: remarks, or PTX and lowered names. Few readers parse it.
    extras: bytes = b""
    load_check: Json = None  # what a driver said of it, as the manual shows; None if not checked
    cpu_seconds: float | None = None  # far below `seconds` if the worker was short of CPU


Entry = SourceEntry | CubinEntry
_KINDS: dict[bytes, type[Entry]] = {b"S": SourceEntry, b"C": CubinEntry}


def encode_entry(entry: Entry) -> bytes:
    members: Json = entry._asdict() | {"assembly": entry.assembly.to_json()}
    if isinstance(entry, SourceEntry):
        kind, payload = b"S", members.pop("bytecode")
        if not entry.library_calls:
            del members["library_calls"]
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
    with _as_damage():
        if isinstance(entry, SourceEntry):
            return entry._replace(bytecode=_inflate(packed))
        extras, cubin = _inflate(packed).split(b"\n", 1)
        return entry._replace(cubin=cubin, extras=extras)


def check_entry(stored: bytes, key: Key) -> None:
    """Raises DamagedEntry as `decode_entry` does, but unpacks no payload."""
    _without_payload(stored, key)


def compiler_in(stored: bytes) -> str:
    """The identity in the header of an entry that has been checked."""
    return str(json.loads(stored[_PREFIX.size : _layout(stored)[1]])["assembly"]["assembler"])


def entry_size(start: bytes) -> int:
    """From its first PREFIX_BYTES. Raises DamagedEntry."""
    return _layout(start)[2] + _CHECKSUM_BYTES


def next_key(key: Key, found: Mapping[Key, bytes]) -> Key | None:
    """Resolves a request's key to its cubin: gives the key to read next, or None when all are read.

    `found` has the entries read so far. No checksum is computed. Raises DamagedEntry.
    """
    if key not in found:
        return key
    kind, header_end, _ = _layout(found[key])
    if kind == b"C":
        return None
    with _as_damage():
        cubin_key: Key = json.loads(found[key][_PREFIX.size : header_end])["bytecode_key"]
        if not str.isalnum(cubin_key):  # it may become the name of a file
            raise ValueError("its cubin's key is not one")
    if cubin_key not in found:
        return cubin_key
    if _layout(found[cubin_key])[0] != b"C":
        raise DamagedEntry("a source entry must lead to a cubin")
    return None


class CachedResult(NamedTuple):
    """The verified entries that answer one request, and the bytes of each by its key."""

    source: SourceEntry | None
    cubin: CubinEntry
    encoded: dict[Key, bytes]

    @property
    def key(self) -> Key:
        return (self.source or self.cubin).key

    def to_bytes(self) -> bytes:
        return b"".join(self.encoded.values())

    @classmethod
    def read(cls, key: Key, read: Callable[[Key], bytes]) -> Self:
        """Raises DamagedEntry."""
        found: dict[Key, bytes] = {}
        while (wanted := next_key(key, found)) is not None:
            found[wanted] = read(wanted)
        *source, cubin = (decode_entry(stored, its_key) for its_key, stored in found.items())
        return cls(cast(SourceEntry, source[0]) if source else None, cast(CubinEntry, cubin), found)

    @classmethod
    def from_bytes(cls, received: bytes, key: Key) -> Self:
        end = entry_size(received)
        return cls.read(key, lambda wanted: received[:end] if wanted == key else received[end:])


@contextlib.contextmanager
def _as_damage() -> Iterator[None]:
    try:
        yield
    except (KeyError, TypeError, ValueError, RecursionError, zlib.error) as error:
        raise DamagedEntry(f"the entry is malformed: {error!r}") from error


def _without_payload(stored: bytes, key: Key) -> tuple[Entry, bytes]:
    """And the payload, still packed."""
    kind, header_end, payload_end = _layout(stored)
    if hashlib.sha256(stored[:payload_end]).digest() != stored[payload_end:]:
        raise DamagedEntry("the checksum does not match")
    with _as_damage():
        members = json.loads(stored[_PREFIX.size : header_end]) | {"bytecode": b"", "cubin": b""}
        members["assembly"] = Assembly.from_json(members["assembly"])
        entry: Entry = from_members(_KINDS[kind], members)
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
    content = inflater.decompress(payload, _MAX_PAYLOAD + 1)
    if not inflater.eof or len(content) > _MAX_PAYLOAD:
        raise ValueError("the payload is cut short, or over the size limit")
    return content

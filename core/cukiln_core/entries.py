"""The entry format, the same in Redis, on the wire and on a client's disk.

    offset  size
         0     4  "KILN"
         4     1  format version: 1
         5     1  kind: "O", "S" or "C"
         6     4  h, the length of the header, big-endian
        10     4  p, the length of the payload
        14     h  header: JSON, which names the entry's own key
      14+h     p  payload, compressed with zlib
    14+h+p    32  SHA-256 of all that comes before

    kind  entry         payload
    "O"   output        the outputs, end to end; the header's `outputs` has [name, size] for each
    "S"   intermediate  the next stage's input; the header's `bytecode_key` is that stage's key
    "C"   output        the output "extras", a newline, and the output "cubin"; it is only read

The header's `writer` names who put the entry in the shared cache. It is absent from an entry that a
client keeps for itself, and from one that a worker stored before entries named their writer.

A reader ignores members of the header that it does not know. The cached result of a request is an
output entry, preceded by an intermediate entry if the request takes two stages.
"""

import contextlib
import hashlib
import json
import re
import struct
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple, Self, cast

from cukiln_core.errors import DamagedEntry
from cukiln_core.limits import MAX_OUTPUT_BYTES
from cukiln_core.requests import Assembly, FinalKey, IntermediateKey, Key
from cukiln_core.values import Json, canonical_json, from_members

_PREFIX = struct.Struct(">4sBcII")
PREFIX_BYTES = _PREFIX.size
ENTRY_MAGIC = b"KILN"
TUNING_MAGIC = b"cukiln tuning "  # of the records that lie among the entries of a local cache
_VERSION = 1
_OUTPUTS, _INTERMEDIATE, _EXTRAS_AND_CUBIN = b"O", b"S", b"C"
_CHECKSUM_BYTES = 32
_MAX_PAYLOAD = 2 * MAX_OUTPUT_BYTES
_OUTPUT_NAME = re.compile("[A-Za-z0-9_][A-Za-z0-9_.+-]{0,127}")  # safe as the name of a file


class IntermediateEntry(NamedTuple):
    """Holds what a first stage made. Many of these may lead to one output entry."""

    key: IntermediateKey
    assembly: Assembly
    next_key: FinalKey
    seconds: float
    content: bytes  # the next stage's input
    details: Json  # an object with all else that the compiler said; stored flat in the header
    writer: str | None = None


class OutputEntry(NamedTuple):
    """Holds what the last stage made."""

    key: FinalKey
    assembly: Assembly
    flags: list[str]
    log: str
    seconds: float
    outputs: Mapping[str, bytes]  # by name, with the main one first
    load_check: Json = None  # what a driver said of it, as the manual shows; None if not checked
    cpu_seconds: float | None = None  # far below `seconds` if the worker was short of CPU
    writer: str | None = None

    @property
    def main_output(self) -> bytes:
        return next(iter(self.outputs.values()), b"")


Entry = IntermediateEntry | OutputEntry


def encode_entry(entry: Entry) -> bytes:
    """Raises ValueError if an output's name could not be the name of a file."""
    if isinstance(entry, IntermediateEntry):
        return _encode_with_payload(entry, zlib.compress(entry.content))
    return _encode_with_payload(entry, zlib.compress(b"".join(entry.outputs.values())))


def with_header_of(entry: Entry, stored: bytes) -> bytes:
    """Encodes an entry that was decoded from `stored` and has the same payload, without packing it.

    Raises DamagedEntry for the kind that is only read.
    """
    kind, header_end, payload_end = _layout(stored)
    if kind == _EXTRAS_AND_CUBIN:
        raise DamagedEntry(f"an entry of kind {kind!r} cannot be written")
    return _encode_with_payload(entry, stored[header_end:payload_end])


def _encode_with_payload(entry: Entry, payload: bytes) -> bytes:
    members: Json = entry._asdict() | {"assembly": entry.assembly.to_json()}
    if isinstance(entry, IntermediateEntry):
        kind = _INTERMEDIATE
        del members["content"]
        members["bytecode_key"] = members.pop("next_key")
        members = members.pop("details") | members
        if entry.writer is None:
            members.pop("writer")
    else:
        kind = _OUTPUTS
        members["outputs"] = [[_checked_name(n), len(each)] for n, each in entry.outputs.items()]
        members = {name: member for name, member in members.items() if member is not None}
    header = canonical_json(members)
    body = _PREFIX.pack(ENTRY_MAGIC, _VERSION, kind, len(header), len(payload)) + header + payload
    return body + hashlib.sha256(body).digest()


def decode_entry(stored: bytes, key: Key) -> Entry:
    """Raises DamagedEntry unless `stored` is one whole entry, made for `key`."""
    entry, sizes, packed = _without_payload(stored, key)
    with _as_damage():
        payload = _inflate(packed)
        if isinstance(entry, IntermediateEntry):
            return entry._replace(content=payload)
        return entry._replace(outputs=_split(payload, sizes))


def check_entry(stored: bytes, key: Key) -> None:
    """Raises DamagedEntry as `decode_entry` does, but unpacks no payload."""
    _without_payload(stored, key)


class Origin(NamedTuple):
    compiler: str  # its identity
    writer: str | None


def origin_of(stored: bytes) -> Origin:
    """Reads the header of an entry that has been checked."""
    members = json.loads(stored[_PREFIX.size : _layout(stored)[1]])
    return Origin(str(members["assembly"]["assembler"]), members.get("writer"))


def header_size(stored: bytes) -> int:
    """Gives the length of an entry's header. Raises DamagedEntry."""
    return _layout(stored)[1] - _PREFIX.size


def entry_size(start: bytes) -> int:
    """Gives an entry's length from its first PREFIX_BYTES. Raises DamagedEntry."""
    return _layout(start)[2] + _CHECKSUM_BYTES


def next_key(key: Key, found: Mapping[Key, bytes]) -> Key | None:
    """Follows a request's key to its outputs: gives the key to read next, or None after the last.

    `found` has the entries read so far. No checksum is computed. Raises DamagedEntry.
    """
    if key not in found:
        return key
    kind, header_end, _ = _layout(found[key])
    if kind != _INTERMEDIATE:
        return None
    with _as_damage():
        final: Key = json.loads(found[key][_PREFIX.size : header_end])["bytecode_key"]
        if not str.isalnum(final):  # it may become the name of a file
            raise ValueError("its next key is not a key")
    if final not in found:
        return final
    if _layout(found[final])[0] == _INTERMEDIATE:
        raise DamagedEntry("an intermediate entry must lead to an output entry")
    return None


class CachedResult(NamedTuple):
    """The verified entries that answer one request, and the bytes of each by its key."""

    intermediate: IntermediateEntry | None
    final: OutputEntry
    encoded: dict[Key, bytes]

    @property
    def key(self) -> Key:
        return (self.intermediate or self.final).key

    @property
    def seconds(self) -> float:
        """Gives the time that its stages took to compile."""
        return self.final.seconds + (self.intermediate.seconds if self.intermediate else 0)

    @property
    def seconds_unhindered(self) -> float:
        """Gives `seconds`, less the time that the compiler waited for a core on a busy worker."""
        final = self.final
        is_hindered = final.cpu_seconds is not None and final.cpu_seconds < final.seconds
        return (
            self.seconds * (final.cpu_seconds or 0) / final.seconds if is_hindered else self.seconds
        )

    def to_bytes(self) -> bytes:
        return b"".join(self.encoded.values())

    @classmethod
    def read(cls, key: Key, read: Callable[[Key], bytes]) -> Self:
        """Reads and verifies the entries that answer `key`. Raises DamagedEntry."""
        found: dict[Key, bytes] = {}
        while (wanted := next_key(key, found)) is not None:
            found[wanted] = read(wanted)
        *first, final = (decode_entry(stored, its_key) for its_key, stored in found.items())
        intermediate = cast(IntermediateEntry, first[0]) if first else None
        return cls(intermediate, cast(OutputEntry, final), found)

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


def _without_payload(stored: bytes, key: Key) -> tuple[Entry, dict[str, int] | None, bytes]:
    """Gives the entry with nothing in it, its outputs' sizes if it lists them, and the payload."""
    kind, header_end, payload_end = _layout(stored)
    if hashlib.sha256(stored[:payload_end]).digest() != stored[payload_end:]:
        raise DamagedEntry("the checksum does not match")
    entry: Entry
    with _as_damage():
        members = json.loads(stored[_PREFIX.size : header_end])
        members["assembly"] = Assembly.from_json(members["assembly"])
        sizes = _checked_sizes(members["outputs"]) if kind == _OUTPUTS else None
        if kind == _INTERMEDIATE:
            own = [members.pop(name) for name in ("key", "assembly", "bytecode_key", "seconds")]
            writer = members.pop("writer", None)
            entry = IntermediateEntry._make([*own, b"", members, writer])
        else:
            entry = from_members(OutputEntry, members | {"outputs": {}})
    if entry.key != key:
        raise DamagedEntry("the entry belongs to another key")
    return entry, sizes, stored[header_end:payload_end]


def _checked_name(name: str) -> str:
    if not _OUTPUT_NAME.fullmatch(name):
        raise ValueError(f"an output's name must be a plain file name, not {name[:80]!r}")
    return name


def _checked_sizes(listed: Json) -> dict[str, int]:
    sizes = {_checked_name(name): size for name, size in listed}
    if not isinstance(listed, list) or len(sizes) != len(listed):
        raise ValueError("the outputs must be a list that names each of them once")
    if not all(type(size) is int and size >= 0 for size in sizes.values()):
        raise ValueError("an output's size is not a number of bytes")
    if sum(sizes.values()) > _MAX_PAYLOAD:
        raise ValueError("the outputs are over the size limit")
    return sizes


def _split(payload: bytes, sizes: Mapping[str, int] | None) -> dict[str, bytes]:
    """Cuts a payload into its outputs. Only an entry of kind "C" has no sizes."""
    if sizes is None:
        extras, cubin = payload.split(b"\n", 1)
        return {"cubin": cubin, "extras": extras}
    if sum(sizes.values()) != len(payload):
        raise ValueError("the outputs' sizes do not add up to the payload")
    outputs, start = {}, 0
    for name, size in sizes.items():
        outputs[name] = payload[start : start + size]
        start += size
    return outputs


def _layout(stored: bytes) -> tuple[bytes, int, int]:
    """Gives the kind, and the offsets at which the header and the payload end."""
    if len(stored) < _PREFIX.size:
        raise DamagedEntry("the entry is cut short")
    magic, version, kind, header_bytes, payload_bytes = _PREFIX.unpack_from(stored)
    if (magic, version) != (ENTRY_MAGIC, _VERSION):
        raise DamagedEntry(f"not an entry of format {_VERSION}")
    if kind not in (_OUTPUTS, _INTERMEDIATE, _EXTRAS_AND_CUBIN):
        raise DamagedEntry(f"the entry is of an unknown kind, {kind!r}")
    header_end = _PREFIX.size + header_bytes
    return kind, header_end, header_end + payload_bytes


def _inflate(payload: bytes) -> bytes:
    inflater = zlib.decompressobj()
    content = inflater.decompress(payload, _MAX_PAYLOAD + 1)
    if not inflater.eof or len(content) > _MAX_PAYLOAD:
        raise ValueError("the payload is cut short, or over the size limit")
    return content

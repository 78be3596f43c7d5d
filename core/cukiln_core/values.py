"""JSON as keys and entries need it: one spelling for each value, and exact floats."""

import json
import struct
from typing import Any, TypeAlias, TypeVar

Json: TypeAlias = Any


_Record = TypeVar("_Record", bound=tuple[Any, ...])
_encode = json.JSONEncoder(sort_keys=True, separators=(",", ":")).encode


def canonical_json(value: Json) -> bytes:
    return _encode(value).encode()


def has_surrogates(value: Json) -> bool:
    """Says whether any string in the value holds a surrogate.

    JSON cannot carry them exactly: it would join a pair into one character.
    """
    try:
        json.dumps(value, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        return True
    return False


def from_members(record: type[_Record], sent: Json) -> _Record:
    """Makes a NamedTuple from a JSON object.

    Members that a later release has added are left out.
    """
    names = record._fields  # type: ignore[attr-defined]
    return record(**{name: sent[name] for name in names if name in sent})


def float_to_bits(number: float) -> str:
    return struct.pack(">d", number).hex()


def float_from_bits(bits: str) -> float:
    return float(struct.unpack(">d", bytes.fromhex(bits))[0])

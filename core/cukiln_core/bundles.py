"""The bundle format: answers to requests, and the toolchains by which a client asks for them.

cukiln bundle 1\\n
{"toolchains": [...], "items": [{"key", "size", "route", "request"}, ...]}\\n
each item's answer, `size` bytes of entries
SHA-256 of all that comes before, 32 bytes
"""

import hashlib
import json
import re
from typing import NamedTuple

from cukiln_core.entries import Answer
from cukiln_core.errors import DamagedEntry, Error
from cukiln_core.keys import Key, key_of
from cukiln_core.replies import frame
from cukiln_core.requests import REQUEST_CLASSES, Request
from cukiln_core.toolchains import Toolchain
from cukiln_core.values import Json, from_members

MAGIC = b"cukiln bundle "
_FIRST_LINE = MAGIC + b"1\n"
_CHECKSUM_BYTES = 32
_TOOLCHAIN_TYPES = {"targets": list, "checks_version": int, "nvrtc": str | None}


class DamagedBundle(Error):
    """Nothing of it may be used."""


class Item(NamedTuple):
    key: Key
    answer: bytes
    request: Request | None


class Bundle(NamedTuple):
    toolchains: list[Toolchain]
    items: list[Item]


def encode_bundle(bundle: Bundle) -> bytes:
    listed = [
        {
            "key": key,
            "size": len(answer),
            "route": request and request.route,
            "request": request and request.to_json(),
        }
        for key, answer, request in bundle.items
    ]
    manifest = {"toolchains": [each._asdict() for each in bundle.toolchains], "items": listed}
    body = _FIRST_LINE + frame(manifest, b"".join(item.answer for item in bundle.items))
    return body + hashlib.sha256(body).digest()


def decode_bundle(stored: bytes) -> Bundle:
    """Raises DamagedBundle unless every part is sound."""
    if not stored.startswith(MAGIC):
        raise DamagedBundle("it is not a cuKiln bundle")
    if not stored.startswith(_FIRST_LINE):
        raise DamagedBundle("this release reads only bundles of format 1")
    body = stored[:-_CHECKSUM_BYTES]
    if hashlib.sha256(body).digest() != stored[-_CHECKSUM_BYTES:]:
        raise DamagedBundle("its checksum does not match")
    try:
        return _parse(*body.split(b"\n", 2)[1:])
    except (DamagedEntry, LookupError, RecursionError, TypeError, ValueError) as error:
        raise DamagedBundle(f"it is malformed: {error!r}") from error


def _parse(line: bytes, answers: bytes) -> Bundle:
    manifest, items, start = json.loads(line), [], 0
    for listed in manifest["items"]:
        end = start + listed["size"]
        if not start < end <= len(answers):
            raise ValueError("an item's size is wrong")
        items.append(_item(listed, answers[start:end]))
        start = end
    toolchains = [_toolchain(sent) for sent in manifest["toolchains"]]
    if start != len(answers) or not (items and toolchains):
        raise ValueError("the manifest does not describe the content")
    return Bundle(toolchains, items)


def _item(listed: Json, encoded: bytes) -> Item:
    answer = Answer.from_bytes(encoded, listed["key"])
    # Keys become file names.
    if not all(re.fullmatch("[0-9a-f]{64}", key) for key in answer.encoded):
        raise ValueError("a key is not a SHA-256")
    if answer.to_bytes() != encoded:
        raise ValueError("an item holds more than its entries")
    if listed["request"] is None:
        return Item(answer.key, encoded, None)
    request = REQUEST_CLASSES[listed["route"]].from_json(listed["request"])
    if key_of(request) != answer.key:
        raise ValueError("a request belongs to another key")
    return Item(answer.key, encoded, request)


def _toolchain(sent: Json) -> Toolchain:
    toolchain = from_members(Toolchain, sent)
    for name, member in toolchain._asdict().items():
        if not isinstance(member, _TOOLCHAIN_TYPES.get(name, str)):
            raise TypeError(f"a toolchain's {name} has the wrong type")
    return toolchain

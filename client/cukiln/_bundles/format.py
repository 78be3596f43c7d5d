"""The bundle format: cached results, and the toolchains by which a client asks for them.

cukiln bundle 1\\n
{"toolchains": [...], "items": [{"key", "size", "route", "request"}, ...]}\\n
    and in that same object, if there are any: "tuning": {key: record, ...}
    and for CUDA C++ with include folders: "toolkit_includes": {NVRTC's identity: index, ...}
each item's result, `size` bytes of entries
SHA-256 of all that comes before, 32 bytes

A bundle may be larger than memory, so only one result is held at a time.
"""

import contextlib
import hashlib
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import IO, TYPE_CHECKING, NamedTuple

from cukiln_core.entries import CachedResult
from cukiln_core.errors import DamagedEntry, Error
from cukiln_core.jobs import UNREADABLE
from cukiln_core.limits import MAX_RESULT_BYTES
from cukiln_core.replies import frame
from cukiln_core.requests import KEY_PATTERN, Key, Request, key_of
from cukiln_core.toolchains import Toolchain
from cukiln_core.values import Json

if TYPE_CHECKING:
    from cukiln_core.tuning import TuningRecord

MAGIC = b"cukiln bundle "
_FIRST_LINE = MAGIC + b"1\n"
_CHECKSUM_BYTES = 32
_READ_BYTES = 1 << 20
_TOOLCHAIN_TYPES = {"compilers": dict, "targets": list, "checks_version": int}


class DamagedBundle(Error):
    """A bundle failed a check, so nothing of it may be used."""


class Item(NamedTuple):
    key: Key
    request: Request | None
    # Where its entries are, in the file of results.
    start: int
    size: int


class Bundle(NamedTuple):
    toolchains: list[Toolchain]
    items: list[Item]
    results: IO[bytes]
    tuning: dict[Key, "TuningRecord"]
    toolkit_includes: Mapping[str, Json] = {}

    def encoded_result(self, item: Item) -> bytes:
        self.results.seek(item.start)
        return self.results.read(item.size)


def encode_bundle(bundle: Bundle) -> Iterator[bytes]:
    """Yields the bundle's file, piece by piece."""
    listed = [
        {
            "key": key,
            "size": size,
            "route": request and request.route,
            "request": request and request.to_json(),
        }
        for key, request, _, size in bundle.items
    ]
    manifest: Json = {"toolchains": [each.to_json() for each in bundle.toolchains], "items": listed}
    if bundle.tuning:
        manifest["tuning"] = {key: record.to_json() for key, record in bundle.tuning.items()}
    if bundle.toolkit_includes:
        manifest["toolkit_includes"] = dict(bundle.toolkit_includes)
    yield (head := _FIRST_LINE + frame(manifest))
    checksum = hashlib.sha256(head)
    for cached in map(bundle.encoded_result, bundle.items):
        checksum.update(cached)
        yield cached
    yield checksum.digest()


def decode_bundle(file: IO[bytes]) -> Bundle:
    """Raises DamagedBundle unless every part is sound. The file must be seekable, and stay open."""
    check_first_line(file)
    end = _check_checksum(file)
    file.seek(len(_FIRST_LINE))
    with reading_a_manifest():
        return _parse(file, end)


def check_first_line(file: IO[bytes]) -> None:
    file.seek(0)
    if not (first_line := file.read(len(_FIRST_LINE))).startswith(MAGIC):
        raise DamagedBundle("it is not a cuKiln bundle")
    if first_line != _FIRST_LINE:
        raise DamagedBundle("this release reads only bundles of format 1")


@contextlib.contextmanager
def reading_a_manifest() -> Iterator[None]:
    try:
        yield
    except (AttributeError, DamagedEntry, RecursionError, *UNREADABLE) as error:
        raise DamagedBundle(f"it is malformed: {error!r}") from error
    except MemoryError:
        raise DamagedBundle("its list of contents does not fit in memory") from None


def _check_checksum(file: IO[bytes]) -> int:
    """Gives the position at which it begins."""
    end, checksum = file.seek(0, os.SEEK_END) - _CHECKSUM_BYTES, hashlib.sha256()
    file.seek(0)
    for start in range(0, end, _READ_BYTES):
        checksum.update(file.read(min(_READ_BYTES, end - start)))
    if checksum.digest() != file.read():
        raise DamagedBundle("its checksum does not match")
    return end


def _parse(file: IO[bytes], end: int) -> Bundle:
    manifest, items = json.loads(file.readline(end)), []
    for listed in manifest["items"]:
        start, size = file.tell(), listed["size"]
        if not 0 < size <= min(end - start, MAX_RESULT_BYTES):
            raise ValueError("an item's size is wrong")
        items.append(Item(listed["key"], _validated_request(listed, file.read(size)), start, size))
    toolchains = [validated_toolchain(sent) for sent in manifest["toolchains"]]
    if file.tell() != end or not (items and toolchains):
        raise ValueError("the manifest does not describe the content")
    tuning = validated_tuning(manifest.get("tuning", {}))
    return Bundle(toolchains, items, file, tuning, validated_includes(manifest))


def validated_includes(manifest: Json) -> dict[str, Json]:
    _check_keys(indexes := dict(manifest.get("toolkit_includes", {})))
    if not all(isinstance(lines, str) for index in indexes.values() for lines in index.values()):
        raise TypeError("an index of a toolkit's includes has the wrong type")
    return indexes


def validated_tuning(sent: Json) -> dict[Key, "TuningRecord"]:
    from cukiln_core.tuning import TuningRecord

    _check_keys(sent)
    return {key: TuningRecord.from_json(record) for key, record in sent.items()}


def _check_keys(keys: Iterable[str]) -> None:
    """Raises ValueError unless each key is a SHA-256, since keys become file names."""
    if not all(re.fullmatch(KEY_PATTERN, key) for key in keys):
        raise ValueError("a key is not a SHA-256")


def _validated_request(listed: Json, encoded: bytes) -> Request | None:
    """Checks the item's entries too."""
    cached = CachedResult.from_bytes(encoded, listed["key"])
    _check_keys(cached.encoded)
    if cached.to_bytes() != encoded:
        raise ValueError("an item holds more than its entries")
    if listed["request"] is None:
        return None
    # A hit from a bundle does without it.
    from cukiln_compilers.all_compilers import REQUEST_CLASSES

    request = REQUEST_CLASSES[listed["route"]].from_json(listed["request"])
    if key_of(request) != cached.key:
        raise ValueError("a request belongs to another key")
    return request


def validated_toolchain(sent: Json) -> Toolchain:
    toolchain = Toolchain.from_json(sent)
    for name, member in (toolchain._asdict() | toolchain.compilers).items():
        if not isinstance(member, _TOOLCHAIN_TYPES.get(name, str)):
            raise TypeError(f"a toolchain's {name} has the wrong type")
    return toolchain

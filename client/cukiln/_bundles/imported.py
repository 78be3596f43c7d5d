"""Puts a bundle in the local cache, and finds its toolchains for a client with no server.

Each bundle leaves a file in imported/toolchains, named by the SHA-256 of its content.
"""

import contextlib
import hashlib
import json
import os
import time
import zlib
from typing import TYPE_CHECKING

from cukiln._disk import Disk
from cukiln_compilers.files import write_whole
from cukiln_core.entries import CachedResult
from cukiln_core.toolchains import Toolchain
from cukiln_core.values import Json, canonical_json

if TYPE_CHECKING:
    from cukiln._bundles.format import Bundle


def keep(disk: Disk, bundle: "Bundle") -> None:
    """Writes a bundle into the local cache.

    May raise OSError. The toolchains come last, so that they never name missing entries.
    """
    from cukiln_core.tuning import LocalRecord

    os.makedirs(folder := os.path.join(disk.imported, "toolchains"), exist_ok=True)
    for item in bundle.items:
        cached = CachedResult.from_bytes(bundle.encoded_result(item), item.key)
        for key, encoded in cached.encoded.items():
            write_whole(os.path.join(disk.imported, key), encoded)
    for key, record in bundle.tuning.items():
        write_whole(os.path.join(disk.imported, key), LocalRecord(record, 0, False).to_bytes(key))
    for identity, index in bundle.toolkit_includes.items():
        os.makedirs(includes := os.path.join(disk.imported, "includes"), exist_ok=True)
        write_whole(os.path.join(includes, identity), zlib.compress(canonical_json(index)))
    content = canonical_json([time.time(), [each.to_json() for each in bundle.toolchains]])
    write_whole(os.path.join(folder, hashlib.sha256(content).hexdigest()), content)


def toolchains_in(disk: Disk) -> list[list[Toolchain]]:
    """Gives the toolchains of each imported bundle, the latest bundle first."""
    found = []
    with contextlib.suppress(FileNotFoundError):
        for name in os.listdir(os.path.join(disk.imported, "toolchains")):
            content = disk.read_imported(f"toolchains/{name}")
            if hashlib.sha256(content).hexdigest() == name:
                with contextlib.suppress(
                    AttributeError, TypeError, ValueError
                ):  # another release's
                    imported_at, described = json.loads(content)
                    found.append((imported_at, [Toolchain.from_json(each) for each in described]))
    return [toolchains for _, toolchains in sorted(found, key=lambda each: -each[0])]


def toolkit_includes_in(disk: Disk, identity: str) -> Json:
    """Gives an imported index of a toolkit's includes, or None if it is absent or damaged."""
    with contextlib.suppress(zlib.error):
        return json.loads(zlib.decompress(disk.read_imported(f"includes/{identity}")))
    return None

"""Puts a bundle in the local cache, and finds its toolchains for a client with no server.

Each bundle leaves a file in imported/toolchains, named by the SHA-256 of its content.
"""

import contextlib
import hashlib
import json
import os
import time
from collections.abc import Iterable

from cukiln._cache.disk import Disk, write_whole
from cukiln_core.entries import Answer
from cukiln_core.toolchains import Toolchain
from cukiln_core.values import canonical_json, from_members


def keep(disk: Disk, answers: Iterable[Answer], toolchains: list[Toolchain]) -> None:
    """May raise OSError. The toolchains come last, so that they never name missing entries."""
    os.makedirs(notes := os.path.join(disk.imported, "toolchains"), exist_ok=True)
    for answer in answers:
        for key, encoded in answer.encoded.items():
            write_whole(os.path.join(disk.imported, key), encoded)
    content = canonical_json([time.time(), [each._asdict() for each in toolchains]])
    write_whole(os.path.join(notes, hashlib.sha256(content).hexdigest()), content)


def toolchains_in(disk: Disk) -> list[tuple[float, list[Toolchain]]]:
    """Those of each bundle with the time of its import, the latest first."""
    found = []
    with contextlib.suppress(FileNotFoundError):
        for name in os.listdir(os.path.join(disk.imported, "toolchains")):
            content = disk.read_imported(f"toolchains/{name}")
            if hashlib.sha256(content).hexdigest() == name:
                with contextlib.suppress(TypeError, ValueError):  # another release's
                    imported_at, described = json.loads(content)
                    found.append(
                        (imported_at, [from_members(Toolchain, each) for each in described])
                    )
    return sorted(found, key=lambda each: -each[0])

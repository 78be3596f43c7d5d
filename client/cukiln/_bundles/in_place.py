"""Reads a bundle where it lies. Only the entries that are used are read, and each is verified."""

import contextlib
import json
import os

from cukiln._bundles.format import (
    check_first_line,
    reading_a_manifest,
    validated_includes,
    validated_toolchain,
)
from cukiln_core.entries import PREFIX_BYTES, entry_size, next_key
from cukiln_core.errors import DamagedEntry
from cukiln_core.limits import MAX_RESULT_BYTES
from cukiln_core.requests import Key
from cukiln_core.values import Json


class BundleInPlace:
    """Holds no descriptor. Raises OSError or DamagedBundle, and `read` also DamagedEntry."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._starts: dict[Key, int] = {}
        with open(path, "rb") as file, reading_a_manifest():
            check_first_line(file)
            manifest, start = json.loads(file.readline()), file.tell()
            for item in manifest["items"]:
                self._starts[item["key"]] = start
                start += int(item["size"])
            if start > os.fstat(file.fileno()).st_size:
                raise ValueError("it is cut short")
            self.toolchains = [validated_toolchain(sent) for sent in manifest["toolchains"]]
            self.tuning: dict[Key, Json] = dict(manifest.get("tuning", {}))
            self.toolkit_includes = validated_includes(manifest)
        self._unread = list(self._starts)
        self.keys = [*map(str, self._starts), *self.tuning]

    def read(self, key: Key) -> bytes:
        """Gives the entry under this key, or no bytes if the bundle lacks it."""
        # The manifest does not list a cubin that follows its source entry.
        while key not in self._starts and self._unread:
            with contextlib.suppress(DamagedEntry, IndexError):
                self.read(self._unread.pop())
        if key not in self._starts:
            return b""
        with open(self._path, "rb") as file:
            size = entry_size(os.pread(file.fileno(), PREFIX_BYTES, start := self._starts[key]))
            entry = os.pread(file.fileno(), min(size, MAX_RESULT_BYTES), start)
        if cubin_key := next_key(key, {key: entry}):
            self._starts.setdefault(cubin_key, start + size)
        return entry

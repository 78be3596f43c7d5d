"""Stands in for Triton's cache manager during one compile, so that its cache is never read.

Triton loads a kernel from files, and Inductor looks for them in Triton's cache folder, so they are
still written there. The index by which Triton finds them is not. So no run can take them for its
own, whether it runs without cuKiln or after a purge.
"""

import base64
import contextlib
import functools
import hashlib
import json
import os
import sys
import tempfile
from collections.abc import Callable, Mapping
from typing import Any

import triton

from cukiln_compilers.files import status, write_whole

_INDEX_PREFIX = "__grp__"
_HASH_DIGITS = 16
_LOADS_CUBINS_BY_NAME = "torch._inductor"


class KernelFiles:
    """Has the methods of Triton's CacheManager that `triton.compile` calls."""

    def __init__(
        self, key: str, find: Callable[["KernelFiles", str], dict[str, str] | None]
    ) -> None:
        """`find` gives a kernel's files by its name, if it can do without the frontend."""
        self.key, self._find = key, find
        self._name = base64.b32encode(bytes.fromhex(key)).decode().rstrip("=")
        self._folder = os.path.join(triton.knobs.cache.dir, self._name)
        self._paths: dict[str, str] = {}

    def get_group(self, metadata_file: str) -> dict[str, str] | None:
        return self._find(self, metadata_file.removesuffix(".json"))

    def put_group(self, metadata_file: str, group: Mapping[str, str]) -> None:
        """Does nothing, so that Triton's own cache never finds the kernel."""

    def get_file(self, name: str) -> str | None:
        return self._paths.get(name)

    def put(self, data: Any, name: str, binary: bool = True) -> str:
        """Names the file by its content, since Triton's hash may be the same for another kernel."""
        content = data if isinstance(data, bytes) else str(data).encode()
        stem, extension = os.path.splitext(name)
        digest = hashlib.sha256(content).hexdigest()[:_HASH_DIGITS]
        self._paths[name] = self._write(f"{stem}.{digest}{extension}", content)
        if extension == ".cubin":
            self._put_for_inductor(stem, content)
        return self._paths[name]

    def put_all(
        self, name: str, outputs: Mapping[str, Any], metadata: Mapping[str, Any]
    ) -> dict[str, str]:
        """Writes what `triton.compile` would for these stages' outputs, and gives the paths."""
        is_only_binary = triton.knobs.compilation.store_binary_only
        for stage, output in outputs.items():
            if stage in ("source", "cubin") or not is_only_binary:
                self.put(output, f"{name}.{stage}")
        self.put(json.dumps(metadata, default=vars), f"{name}.json")
        return dict(self._paths)

    def _put_for_inductor(self, stem: str, cubin: bytes) -> None:
        """Writes the cubin under Triton's own name for it, where Inductor looks."""
        if status(index := _index_of(self._folder, stem)):
            if _LOADS_CUBINS_BY_NAME not in sys.modules:
                return
            with contextlib.suppress(OSError):  # it is gone, or the cache is read-only
                os.unlink(index)
        self._write(f"{stem}.cubin", cubin)

    def _write(self, name: str, content: bytes) -> str:
        try:
            return _keep(self._folder, name, content)
        except OSError:  # Triton itself can run from a cache that is read-only
            self._folder = os.path.join(_temporary_folder().name, self._name)
            return _keep(self._folder, name, content)


def replace_cubin(folder: str, stem: str, cubin: bytes) -> None:
    """Makes sure that Inductor loads this very cubin from a kernel's folder."""
    with contextlib.suppress(FileNotFoundError):
        os.unlink(_index_of(folder, stem))
    _keep(folder, f"{stem}.cubin", cubin)


def _index_of(folder: str, stem: str) -> str:
    """Gives the path of Triton's index of a kernel's files.

    A run without cuKiln may have left one. It names the cubin too, so it must go first.
    """
    return os.path.join(folder, f"{_INDEX_PREFIX}{stem}.json")


def _keep(folder: str, name: str, content: bytes) -> str:
    path = os.path.join(folder, name)
    try:
        with open(path, "rb", buffering=0) as file:
            if file.readall() == content:
                return path
    except FileNotFoundError:
        os.makedirs(folder, exist_ok=True)
    write_whole(path, content)
    return path


@functools.cache
def _temporary_folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="cukiln-triton-", ignore_cleanup_errors=True)

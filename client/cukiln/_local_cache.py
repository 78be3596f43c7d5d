"""The client's disk cache: entries, tuning records and metadata. Damage is only a miss."""

import contextlib
import functools
import hashlib
import json
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from cukiln._disk import Disk
from cukiln._faults import Faults, WaitBudget
from cukiln._settings import Settings
from cukiln_core import log
from cukiln_core.entries import ENTRY_MAGIC, TUNING_MAGIC, CachedResult
from cukiln_core.errors import DamagedEntry, Error, Fault, Reason
from cukiln_core.requests import Key
from cukiln_core.toolchains import Toolchain
from cukiln_core.values import Json, canonical_json

if TYPE_CHECKING:
    from cukiln._bundles.in_place import BundleInPlace


class LocalCache:
    def __init__(self, settings: Settings, faults: Faults, budget: WaitBudget) -> None:
        self._settings, self._faults, self._budget = settings, faults, budget
        self._disk = None
        if settings.cache_dir:
            self._disk = Disk(settings.cache_dir, settings.cache_bytes, settings.is_cache_private)
        elif problem := settings.cache_dir_problem:
            faults.warn(Fault(Reason.LOCAL_CACHE, problem), "going on without it")
        self._metadata: dict[str, Json] = {}
        self._holds_purged = False

    @functools.cached_property
    def _bundles(self) -> "list[BundleInPlace]":
        return [*filter(None, map(self._open_bundle, self._settings.bundles))]

    @functools.cached_property
    def has_bundles(self) -> bool:
        return bool(self.bundled_toolchains())

    @property
    def has_bundles_in_place(self) -> bool:
        return bool(self._bundles)

    def quietly(self) -> "LocalCache":
        """Gives the same cache, for a caller that leaves any fault to a compile to report."""
        import copy  # the drop-in's hit does not need it

        quiet = copy.copy(self)
        quiet._faults = Faults(strict=False, warns=False)
        return quiet

    def look_up(self, key: Key) -> CachedResult | None:
        """Gives the result from the disk or from a bundle.

        A fault is reported, and is then a miss.
        """
        if not self._holds_purged and (cached := _read_result(key, self._read)):
            return cached
        return self.look_up_in_bundles(key)

    def look_up_in_bundles(self, key: Key) -> CachedResult | None:
        readers = [bundle.read for bundle in self._bundles]
        for read in [*readers, self._disk.read_imported] if self._disk else readers:
            with log.swallowing("reading a bundle's entry"):
                if cached := _read_result(key, read):
                    return cached
        return None

    def bundled_toolchains(self) -> list[list[Toolchain]]:
        """Gives each bundle's toolchains: first those read in place, then the latest import."""
        found = [bundle.toolchains for bundle in self._bundles]
        with self._surviving_faults():
            if self._disk and self._disk.has_imports():
                from cukiln._bundles.imported import toolchains_in

                found += toolchains_in(self._disk)
        return found

    def bundled_toolkit_includes(self, identity: str) -> Json:
        """Gives a bundle's index of this NVRTC's headers, or None if no bundle has one."""
        from cukiln._bundles.imported import toolkit_includes_in

        found = [bundle.toolkit_includes.get(identity) for bundle in self._bundles]
        with self._surviving_faults():
            found.append(self._disk and toolkit_includes_in(self._disk, identity))
        return next((index for index in found if index is not None), None)

    def keys(self) -> Iterator[str]:
        """Yields every key that it holds, among other names. May raise OSError."""
        for bundle in self._bundles:
            yield from bundle.keys
        if self._disk:
            yield from self._disk.names("imported")
            yield from () if self._holds_purged else self._disk.names()

    def is_empty(self) -> bool:
        """Says whether it holds nothing that a purge could remove."""
        with log.swallowing("listing the local cache"):
            return not (self._disk and any(self._disk.names_of(ENTRY_MAGIC, TUNING_MAGIC)))
        return False

    def purge(self, keys: list[str] | None) -> bool:
        """Removes these keys, or every key for None.

        Gives False if one stays, and this process then reads no more entries from the disk.
        """
        if not self._disk:
            return True
        try:
            for name in self._disk.names_of(ENTRY_MAGIC, TUNING_MAGIC) if keys is None else keys:
                self._disk.remove(name)
        except OSError as error:
            log.swallow(error, "removing a purged entry")
            self._holds_purged = True
        return not self._holds_purged

    def store(self, cached: CachedResult) -> None:
        for key, encoded in cached.encoded.items():
            self._write(key, encoded)

    def tuning(self, key: Key) -> bytes:
        """Gives a stored tuning record, or no bytes if there is none."""
        return b"" if self._holds_purged else self._read(key)

    def tuning_in_bundles(self, key: Key) -> Iterator[Json]:
        from cukiln_core.tuning import LocalRecord

        yield from (bundle.tuning[key] for bundle in self._bundles if key in bundle.tuning)
        imported = None
        with log.swallowing("reading a bundle's tuning record"):
            imported = self._disk and LocalRecord.from_bytes(self._disk.read_imported(key), key)
        if imported:
            yield imported.record.to_json()

    def store_tuning(self, key: Key, encoded: bytes) -> None:
        self._write(key, encoded)

    def metadata(self, *topic: str | None) -> Json:
        name = _digest(canonical_json(topic))
        if name not in self._metadata:
            checksum, _, content = self._read(name).partition(b"\n")
            if checksum != _digest(content).encode():
                return None
            self._metadata[name] = json.loads(content)
        return self._metadata[name]

    def set_metadata(self, content: Json, *topic: str | None) -> None:
        name, encoded = _digest(canonical_json(topic)), canonical_json(content)
        self._metadata[name] = content
        self._write(name, f"{_digest(encoded)}\n".encode() + encoded)

    @contextlib.contextmanager
    def lock(self, name: str, patience: float = 0, group: str = "") -> Iterator[bool]:
        """Lets one process of those that share this folder run the block.

        Yields False if the wait for the lock ran out. With `patience`, it waits that many seconds
        in place of the budget.
        """
        # Names share locks, and nobody must wait long for an unrelated compile.
        lock = f"long/{group}{name[:4]}" if patience else name[:3]
        budget = WaitBudget(patience) if patience else self._budget
        with contextlib.ExitStack() as held:
            is_held = True
            with self._surviving_faults():
                if self._disk:
                    is_held = budget.wait(held.enter_context(self._disk.lock(lock)))
            yield is_held

    def warn_of_stuck_lock(self) -> None:
        assert self._disk
        detail = f"{self._disk.folder}: another process does not let go of a lock"
        self._faults.warn(Fault(Reason.LOCAL_CACHE, detail), "going on without the lock")

    def _open_bundle(self, path: str) -> "BundleInPlace | None":
        from cukiln._bundles.in_place import BundleInPlace

        try:
            return BundleInPlace(path)
        except (Error, OSError) as error:
            log.swallow(error, "opening a bundle")
            cause = getattr(error, "strerror", None) or error
        self._faults.report(
            Fault(Reason.LOCAL_CACHE, f"the bundle {path}: {cause}"), "going on without it"
        )
        return None

    def _read(self, name: str) -> bytes:
        with self._surviving_faults():
            return (self._disk and self._disk.read(name)) or b""
        return b""

    def _write(self, name: str, content: bytes) -> None:
        with self._surviving_faults():
            if self._disk:
                self._disk.write(name, content)
                if self._disk.is_lock_stuck:
                    self.warn_of_stuck_lock()

    @contextlib.contextmanager
    def _surviving_faults(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            log.swallow(error, "the local cache")
            cause = getattr(error, "strerror", None) or repr(error)
            fault = Fault(Reason.LOCAL_CACHE, f"{self._disk and self._disk.folder}: {cause}")
            self._faults.report(fault, "going on without it")


def _read_result(key: Key, read: Callable[[Key], bytes]) -> CachedResult | None:
    with contextlib.suppress(DamagedEntry):
        return CachedResult.read(key, read)
    return None


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()

"""The client's disk cache: checked entries, and small notes. Damage is a miss, never an error."""

import contextlib
import hashlib
import json
from collections.abc import Callable, Iterator

from cukiln._disk import Disk
from cukiln._faults import Faults
from cukiln_core.entries import ENTRY_MAGIC, Answer, CubinEntry, SourceEntry, decode_entry
from cukiln_core.errors import CacheError, DamagedEntry
from cukiln_core.keys import Key
from cukiln_core.limits import QUEUE_SECONDS
from cukiln_core.reasons import Reason
from cukiln_core.toolchains import Toolchain
from cukiln_core.values import Json, canonical_json


class LocalCache:
    def __init__(self, disk: Disk | None, faults: Faults) -> None:
        self._disk = disk
        self._faults = faults
        self._notes: dict[str, Json] = {}
        self._holds_purged = False

    def answer(self, key: Key) -> Answer | None:
        if not self._holds_purged and (answer := _answer(key, self._read)):
            return answer
        return _answer(key, self._disk.read_imported) if self._disk else None

    def imported_toolchains(self) -> list[tuple[float, list[Toolchain]]]:
        if not (self._disk and self._disk.has_imports()):
            return []
        from cukiln._imported import toolchains_in

        return toolchains_in(self._disk)

    def purge(self, keys: list[str] | None) -> bool:
        """None is every key. False if one would not go: this process then reads no more of them."""
        if not self._disk:
            return True
        try:
            for name in self._disk.names_of(ENTRY_MAGIC) if keys is None else keys:
                self._disk.remove(name)
        except OSError:
            self._holds_purged = True
        return not self._holds_purged

    def store(self, answer: Answer) -> None:
        for key, encoded in answer.encoded.items():
            self._write(key, encoded)

    def note(self, *topic: str | None) -> Json:
        name = _digest(canonical_json(topic))
        if name not in self._notes:
            checksum, _, content = self._read(name).partition(b"\n")
            if checksum != _digest(content).encode():
                return None
            self._notes[name] = json.loads(content)
        return self._notes[name]

    def remember(self, content: Json, *topic: str | None) -> None:
        name, encoded = _digest(canonical_json(topic)), canonical_json(content)
        self._notes[name] = content
        self._write(name, f"{_digest(encoded)}\n".encode() + encoded)

    @contextlib.contextmanager
    def turn_to_make(self, name: str) -> Iterator[None]:
        """Single flight among the processes that share this folder."""
        with contextlib.ExitStack() as held:
            with self._surviving_faults():
                if self._disk:
                    held.enter_context(self._disk.turn(name, QUEUE_SECONDS))
            yield

    def _read(self, name: str) -> bytes:
        with self._surviving_faults():
            return (self._disk and self._disk.read(name)) or b""
        return b""

    def _write(self, name: str, content: bytes) -> None:
        with self._surviving_faults():
            if self._disk:
                self._disk.write(name, content)

    @contextlib.contextmanager
    def _surviving_faults(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            detail = f"{self._disk and self._disk.folder}: {error.strerror}"
            self._faults.report(CacheError(Reason.LOCAL_CACHE, detail))


def _answer(key: Key, read: Callable[[str], bytes]) -> Answer | None:
    with contextlib.suppress(DamagedEntry):
        first = decode_entry(head := read(key), key)
        if isinstance(first, CubinEntry):
            return Answer(None, first, {key: head})
        second = decode_entry(tail := read(first.bytecode_key), first.bytecode_key)
        if not isinstance(second, SourceEntry):
            return Answer(first, second, {key: head, second.key: tail})
    return None


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()

"""Entries and records in numbers that no benchmark could wait to compile."""

import hashlib
import itertools
import random
import time
from pathlib import Path

import redis

from cukiln_compilers.tileiras.request import BytecodeRequest
from cukiln_core.entries import CubinEntry, encode_entry
from cukiln_core.jobs import entry_name
from cukiln_core.keys import BytecodeKey, Key
from cukiln_core.mode import MODES
from cukiln_core.replies import OUTCOMES
from cukiln_core.requests import Assembly
from cukiln_server.db import latency, stored_entries, tables
from cukiln_server.db.database import Batch, Database
from cukiln_server.db.engine import open_engine, sqlite_file
from cukiln_server.db.requests import body_of
from cukiln_server.db.rollups import DAY

_KERNELS, _DAYS, _JOBS_A_DAY = 2000, 30, 50
_ASSEMBLY = Assembly("a" * 64, "sm_90", MODES["O3"], False)


def key_number(number: int) -> BytecodeKey:
    return BytecodeKey(Key(hashlib.sha256(b"%d" % number).hexdigest()))


# The one answer that the serving benchmarks ask for.
HIT_KEY, HIT_BYTES = key_number(0), 60_000


def entry_for(key: BytecodeKey, size: int) -> bytes:
    """Its cubin is noise, so that `size` bytes remain after compression."""
    return encode_entry(CubinEntry(key, _ASSEMBLY, [], "", 1, random.Random(key).randbytes(size)))


def fill_redis(url: str, count: int, size: int) -> None:
    keys = map(key_number, range(count))
    with redis.Redis.from_url(url) as cache:
        while batch := list(itertools.islice(keys, 1000)):
            cache.mset({entry_name(key): entry_for(key, size) for key in batch})


def fill_store(folder: Path, count: int, size: int) -> None:
    """A data folder's store and its index, as a server would have left them."""
    for start in range(256):
        (folder / f"store/entries/{start:02x}").mkdir(parents=True)
    engine, keys = open_engine(sqlite_file(folder)), map(key_number, range(count))
    noise = random.randbytes(size)
    with engine.begin() as connection:
        while batch := list(itertools.islice(keys, 10_000)):
            entries: dict[Key, bytes] = {
                key: encode_entry(CubinEntry(key, _ASSEMBLY, [], "", 1, noise)) for key in batch
            }
            for key, entry in entries.items():
                (folder / "store/entries" / key[:2] / key).write_bytes(entry)
            stored_entries.add_entries(connection, entries)
        stored_entries.set_reconciled(connection, str(folder / "store"), time.time())
    engine.dispose()


def fill_record(folder: Path, count: int) -> None:
    """SQLite, with a month of statistics too."""
    batch, misses, now = Batch(), [], time.time()
    body = body_of(BytecodeRequest(_ASSEMBLY, b"", ""))
    same = _ASSEMBLY.to_json() | {
        "route": "bytecode",
        "body": body.ljust(1000),
        "cubin_bytes": 9000,
    }
    for number, key in enumerate(map(key_number, range(count))):
        at, seconds = now - _DAYS * 86_400 * number / count, 0.1 + number % 97 / 10
        facts = {"key": key, "kernel": f"kernel_{number % _KERNELS}", "created_at": at}
        batch.requests.append(
            same | facts | {"bytecode_key": key, "cubin_sha256": key, "seconds": seconds}
        )
        run = {"id": key[:32], "key": key, "stage": "assembler", "worker": "w", "ended_at": at}
        batch.runs.append(run | {"seconds": seconds, "failure": None if number % 100 else "failed"})
        batch.uses["", key] = 1
        kind = "first" if number % 3 else "constant"
        misses.append(facts | {"job": "", "kind": kind, "reason": "constant `TILE` changed"})
    for minute in range(int(now) // 60 - _DAYS * DAY, int(now) // 60):
        for outcome in OUTCOMES:
            batch.counts[minute, "outcome", outcome] = 10
            if minute % DAY == 0:
                for bound in latency.BOUNDS:
                    batch.counts[minute, "latency", f"{outcome}:{bound}"] = 10
                for job in range(_JOBS_A_DAY):
                    batch.counts[minute, "job", f"{outcome}:run-{minute}-{job}"] = 10
    engine = open_engine(sqlite_file(folder))
    Database(engine).write(batch)
    with engine.begin() as connection:
        connection.execute(tables.misses.insert(), misses)
    engine.dispose()

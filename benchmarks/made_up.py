"""Entries and records in numbers that no benchmark could wait to compile."""

import hashlib
import itertools
import random
import time
from collections import Counter
from pathlib import Path
from typing import Any

import redis

from cukiln_compilers.tileiras.request import BytecodeRequest
from cukiln_core.entries import OutputEntry, encode_entry
from cukiln_core.jobs import entry_name
from cukiln_core.mode import MODES
from cukiln_core.replies import OUTCOMES
from cukiln_core.requests import Assembly, FinalKey, Key
from cukiln_server.db import latency, stored_entries, tables, usage
from cukiln_server.db.database import Batch, Database
from cukiln_server.db.engine import open_engine, sqlite_file
from cukiln_server.db.program_runs import add_run
from cukiln_server.db.requests import body_of
from cukiln_server.db.rollups import DAY
from cukiln_server.schemas import RunBody

_KERNELS, _DAYS, _JOBS, _KERNELS_A_RUN = 2000, 30, 200, 30
_ASSEMBLY = Assembly("a" * 64, "sm_90", MODES["O3"], False)


def key_number(number: int) -> FinalKey:
    return FinalKey(Key(hashlib.sha256(b"%d" % number).hexdigest()))


# The one answer that the serving benchmarks ask for.
HIT_KEY, HIT_BYTES = key_number(0), 60_000


def entry_for(key: FinalKey, size: int) -> bytes:
    """Its cubin is noise, so that `size` bytes remain after compression."""
    outputs = {"cubin": random.Random(key).randbytes(size), "extras": b""}
    return encode_entry(OutputEntry(key, _ASSEMBLY, [], "", 1, outputs))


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
                key: encode_entry(
                    OutputEntry(key, _ASSEMBLY, [], "", 1, {"cubin": noise, "extras": b""})
                )
                for key in batch
            }
            for key, entry in entries.items():
                (folder / "store/entries" / key[:2] / key).write_bytes(entry)
            stored_entries.add_entries(connection, entries)
        stored_entries.set_reconciled(connection, str(folder / "store"), time.time())
    engine.dispose()


def fill_record(database: Path | str, count: int) -> None:
    """A month of requests, each of which missed, and one in a hundred of which failed."""
    batch, misses, now = Batch(), [], time.time()
    body = body_of(BytecodeRequest(_ASSEMBLY, b"", ""))
    same = _ASSEMBLY.to_json() | {
        "route": "bytecode",
        "body": body.ljust(1000),
        "cubin_bytes": 9000,
    }
    about = {"route": "bytecode", "target": "sm_90", "mode": "O3", "toolchain": "a" * 64}
    for number, key in enumerate(map(key_number, range(count))):
        at, seconds = now - _DAYS * 86_400 * number / count, 0.1 + number % 97 / 10
        facts = {"key": key, "kernel": f"kernel_{number % _KERNELS}", "created_at": at}
        batch.requests.append(
            same
            | facts
            | {
                "bytecode_key": key,
                "cubin_sha256": key,
                "seconds": seconds,
                "names": facts["kernel"],
            }
        )
        run = {"id": key[:32], "key": key, "stage": "assembler", "worker": "w", "ended_at": at}
        batch.runs.append(run | {"seconds": seconds, "failure": None if number % 100 else "failed"})
        batch.uses[job := f"job-{number % _JOBS}", key] = 1
        if not number % 100:
            failure = {"id": key[:32], "job": job, "stage": "assembler", "worker": "w", "log": "no"}
            batch.failures.append(facts | about | failure)
        kind = "first seen" if number % 3 else "constant"
        misses.append(
            facts | about | {"job": job, "kind": kind, "reason": "constant `TILE` changed"}
        )
    for minute in range(int(now) // 60 - _DAYS * DAY, int(now) // 60):
        for outcome in OUTCOMES:
            batch.counts[minute, "outcome", outcome] = 10
            if minute % DAY == 0:
                for bound in latency.BOUNDS:
                    batch.counts[minute, "latency", f"{outcome}:{bound}"] = 10
    engine = open_engine(database)
    Database(engine).write(batch)
    with engine.begin() as connection:
        connection.execute(tables.misses.insert(), misses)
    engine.dispose()


def fill_runs(database: Path | str, count: int, entries: int) -> str:
    """A month of runs and their statistics, after `fill_record`. Gives the newest one's id."""
    engine, seeded, hours = open_engine(database), random.Random(0), _DAYS * 24
    for hour in range(hours):
        at = time.time() - 3600 * (hours - 1 - hour)
        served, counted = Counter[Any](), Counter[Any]()
        with engine.begin() as connection:
            for number in range(count * hour // hours, count * (hour + 1) // hours):
                run, job = _run(number, entries, seeded), f"job-{number % _JOBS}"
                run_id = add_run(connection, run, job, True, at)
                for each in run.compiles:
                    bucket = f"{each.outcome}:{latency.bound_of(each.waited)}"
                    served[int(at) // 60, each.outcome, job, each.key] += 1
                    counted[int(at) // 60, "latency", bucket, job, each.key] += 1
            usage.add_usage(connection, served, counted)
    with engine.begin() as connection:
        usage.forget_details(connection)
    engine.dispose()
    return run_id


def _run(number: int, entries: int, seeded: random.Random) -> RunBody:
    """A job keeps to its own kernels, and one in ten misses."""
    compiles = []
    for at in range(_KERNELS_A_RUN):
        kernel = (number % _JOBS * _KERNELS // _JOBS + at) % _KERNELS
        key = key_number(kernel + _KERNELS * seeded.randrange(entries // _KERNELS))
        outcome, waited = ("hit", 0.003) if seeded.random() < 0.9 else ("compiled", 1)
        about = {"kernel": f"kernel_{kernel}", "route": "bytecode", "target": "sm_90", "mode": "O3"}
        times = {"at": at, "waited": waited * seeded.uniform(0.3, 3), "saved": 1}
        compiles.append(about | times | {"outcome": outcome, "reason": None, "key": key})
    totals = {"seconds": 60, "waited": 3, "saved": 27, "tuning": {}, "compiles": compiles}
    outcomes = dict(Counter(each["outcome"] for each in compiles))
    return RunBody.model_validate(
        totals | {"program": "train.py", "status": 0, "outcomes": outcomes}
    )

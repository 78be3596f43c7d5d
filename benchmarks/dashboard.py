"""Times the dashboard's data on SQLite, with 100,000 entries and a month of statistics.

python -m benchmarks.dashboard
"""

import hashlib
import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
import zlib
from pathlib import Path

from cukiln_core.mode import MODES
from cukiln_core.replies import OUTCOMES
from cukiln_core.requests import Assembly, BytecodeRequest
from cukiln_server import latency, tables
from cukiln_server.database import Batch, Database
from cukiln_server.engines import open_engine, sqlite_file
from cukiln_server.rollups import DAY

ENTRIES, KERNELS, DAYS, JOBS_A_DAY = 100_000, 2000, 30, 50
TARGET_SECONDS = 0.3
REPEATS = 7
KEYS = [hashlib.sha256(b"%d" % number).hexdigest() for number in range(ENTRIES)]
PATHS = (
    *(f"dashboard/overview?period={period}" for period in ("hour", "day", "month")),
    "dashboard/failures",
    "misses?limit=10",
    "dashboard/entries",
    "dashboard/entries?text=kernel_1234",
    "dashboard/entries?text=absent",
    f"dashboard/entries/{KEYS[0]}",
    "stats",
)


def fill(folder: Path) -> None:
    batch, misses, now = Batch(), [], time.time()
    assembly = Assembly("a" * 64, "sm_90", MODES["O3"], False)
    body = zlib.compress(json.dumps(BytecodeRequest(assembly, b"", "").to_json()).encode())
    same = assembly.to_json() | {"route": "bytecode", "body": body.ljust(1000), "cubin_bytes": 9000}
    for number, key in enumerate(KEYS):
        at, seconds = now - DAYS * 86_400 * number / ENTRIES, 0.1 + number % 97 / 10
        facts = {"key": key, "kernel": f"kernel_{number % KERNELS}", "created_at": at}
        batch.requests.append(
            same | facts | {"bytecode_key": key, "cubin_sha256": key, "seconds": seconds}
        )
        run = {"id": key[:32], "key": key, "stage": "assembler", "worker": "w", "ended_at": at}
        batch.runs.append(run | {"seconds": seconds, "failure": None if number % 100 else "failed"})
        batch.uses["", key] = 1
        kind = "first" if number % 3 else "constant"
        misses.append(facts | {"job": "", "kind": kind, "reason": "constant `TILE` changed"})
    for minute in range(int(now) // 60 - DAYS * DAY, int(now) // 60):
        for outcome in OUTCOMES:
            batch.counts[minute, "outcome", outcome] = 10
            if minute % DAY == 0:
                for bound in latency.BOUNDS:
                    batch.counts[minute, "latency", f"{outcome}:{bound}"] = 10
                for job in range(JOBS_A_DAY):
                    batch.counts[minute, "job", f"{outcome}:run-{minute}-{job}"] = 10
    engine = open_engine(sqlite_file(folder))
    Database(engine).write(batch)
    with engine.begin() as connection:
        connection.execute(tables.misses.insert(), misses)
    engine.dispose()


def seconds_for(url: str) -> float:
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    start = time.perf_counter()
    with opener.open(url) as reply:
        reply.read()
    return time.perf_counter() - start


def measure(url: str) -> float:
    slowest = 0.0
    for path in PATHS:
        times = [seconds_for(f"{url}/v1/{path}") for _ in range(REPEATS)]
        median = statistics.median(times)
        print(f"{path[:36]:38} median {median * 1000:4.0f} ms, worst {max(times) * 1000:4.0f} ms")
        slowest = max(slowest, median)
    return slowest


def main() -> int:
    with tempfile.TemporaryDirectory() as folder:
        fill(Path(folder))
        command = [sys.executable, "-m", "cukiln", "serve", "--data-dir", folder]
        command += ["--workers", "0", "--port", "0"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
            try:
                found = (re.search(r"at (http://\S+:\d+)", line) for line in server.stdout or ())
                return int(measure(next(filter(None, found))[1]) > TARGET_SECONDS)
            finally:
                server.terminate()


if __name__ == "__main__":
    sys.exit(main())

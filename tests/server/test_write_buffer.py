"""The write buffer over real SQLite, on a clock that the test sets."""

import asyncio
import contextlib
import threading

import pytest
import sqlalchemy as sa

from cukiln_core.entries import decode_entry
from cukiln_core.jobs import JobEvent
from cukiln_core.requests import key_of
from cukiln_server.db.database import Database
from cukiln_server.db.engine import open_engine
from cukiln_server.db.requests import find_request
from cukiln_server.db.rollups import totals
from cukiln_server.db.threads import in_sql_thread
from cukiln_server.db.write_buffer import WriteBuffer
from tests.support.entries import bytecode_request, cubin_entry

pytestmark = pytest.mark.quick

DAY = 86_400


class Record:
    def __init__(self, engine):
        self.now, self.database = 100 * DAY, Database(engine)
        self.buffer = WriteBuffer(self.database, lambda: self.now)

    def sql(self, statement):
        with self.database.engine.begin() as connection:
            result = connection.execute(sa.text(statement))
            return result.all() if result.returns_rows else None

    def flush(self):
        asyncio.run(self.buffer.flush())

    def add_run(self, name):
        self.buffer.record_run(JobEvent("k", "assembler", "worker", name, 1.0))

    @contextlib.contextmanager
    def failing(self):
        self.sql("ALTER TABLE runs RENAME TO away")
        yield
        self.sql("ALTER TABLE away RENAME TO runs")


@pytest.fixture
def record(tmp_path):
    yield Record(engine := open_engine(tmp_path / "db"))
    engine.dispose()


def test_nothing_is_written_before_a_flush_and_a_read_flushes(record):
    key = key_of(request := bytecode_request())
    entry = decode_entry(cubin_entry(key), key)._replace(seconds=2.0)
    record.buffer.record_request(request, entry, entry)
    record.buffer.count_result("hit", "label", key, 0.001)
    assert record.sql("SELECT * FROM requests") == []
    assert asyncio.run(record.buffer.read(find_request, key)) == request
    assert record.database.run(totals).saved_seconds == 2.0


def test_counts_belong_to_the_day_on_which_they_happened(record):
    for seconds in (0, DAY - 1, 1, 3 * DAY):
        record.now += seconds
        record.buffer.count("outcome", "hit")
    record.flush()
    counted = record.sql("SELECT minute / 1440 - 100, count FROM rollups ORDER BY minute")
    assert counted == [(0, 2), (1, 1), (4, 1)]


def test_a_batch_that_fails_is_written_later_exactly_once_and_logged_once(record, caplog):
    with record.failing():
        for number in range(3):
            record.buffer.count_result("hit", "label", "k", 0.001)
            record.add_run(str(number))
            record.flush()
    record.flush()
    record.flush()
    sums = record.database.run(totals)
    assert (sums.named("outcome"), sums.runs) == ({"hit": 3}, {"assembler": 3})
    assert record.sql("SELECT job, key, count FROM uses") == [("label", "k", 3)]
    assert caplog.text.count("SQL is failing") == 1


def test_only_the_newest_records_are_held_while_sql_fails(record):
    with record.failing():
        for number in range(1500):
            record.add_run(f"{number:04}")
        record.flush()
    record.flush()
    assert record.sql("SELECT min(id), count(*) FROM runs") == [("0500", 1000)]


def test_retention_counts_from_the_clock(record):
    for name in ("old", "new"):
        record.add_run(name)
        record.now += 20 * DAY
    record.flush()

    async def forget_once():
        forgetting = asyncio.create_task(record.buffer.keep_forgetting(retention_days=30))
        while len(await asyncio.to_thread(record.sql, "SELECT id FROM runs")) > 1:
            await asyncio.sleep(0.01)
        forgetting.cancel()

    asyncio.run(forget_once())
    assert record.sql("SELECT id FROM runs") == [("new",)]


def test_a_frozen_database_takes_no_thread_that_a_hit_needs():
    async def hit_while_frozen():
        thawed = threading.Event()
        frozen = [asyncio.create_task(in_sql_thread(thawed.wait)) for _ in range(64)]
        await asyncio.sleep(0)
        try:
            return await asyncio.wait_for(asyncio.to_thread(str, "checked"), 60)
        finally:
            thawed.set()
            await asyncio.gather(*frozen)

    assert asyncio.run(hit_while_frozen()) == "checked"

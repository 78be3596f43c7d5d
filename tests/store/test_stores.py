"""What every store must do, and what each wrapper adds."""

import asyncio
import contextlib

import pytest
from redis.asyncio import BlockingConnectionPool, Redis

from cukiln_store.backed_cache import BackedCache
from cukiln_store.checksums import Checksums
from cukiln_store.circuit_breaker import CircuitBreaker
from cukiln_store.memory_store import MemoryStore
from cukiln_store.metrics import Metrics
from cukiln_store.object_store import ObjectStore
from cukiln_store.redis_store import RedisStore
from cukiln_store.shared_cache import open_shared_cache, read_entry, read_result
from cukiln_store.store import StoreError, StoreTimeout, Wrapper
from cukiln_store.tiers import Tiers
from tests.support import virtual_time
from tests.support.entries import cubin_entry, source_entry

pytestmark = pytest.mark.quick

A, B, C = (letter * 64 for letter in "abc")
ROOMY = 1 << 24


class Faulty(Wrapper):
    """Memory that counts its calls, and can fail them or hold a read's reply back."""

    def __init__(self):
        super().__init__(MemoryStore(ROOMY))
        self.error, self.calls, self.delay = None, 0, 0

    async def get_many(self, keys):
        found = await super().get_many(keys)
        await asyncio.sleep(self.delay)
        return found

    def _around(self):
        self.calls += 1
        if self.error:
            raise self.error
        return contextlib.nullcontext()


@pytest.mark.parametrize("kind", ["memory", "redis", "tiers", "shared", "folder", "backed"])
def test_every_store_keeps_finds_lists_and_removes_entries(kind, redis_url, tmp_path):
    many = [f"{number:064x}" for number in range(1200)]  # more than one of Redis's batches

    async def story(store):
        assert await store.get_many([]) == await store.touch([]) == []
        for key in (A, B, *many):
            await store.put(key, cubin_entry(key))
        assert await store.get_many([B, C, A, B]) == [
            cubin_entry(B),
            None,
            *map(cubin_entry, [A, B]),
        ]
        await store.put(A, cubin_entry(A, b"newer"))
        assert await store.get_many([A]) == [cubin_entry(A, b"newer")]
        assert await store.get_many(many) == [*map(cubin_entry, many)]
        assert {key async for key in store.scan()} == {A, B, *many}
        await store.delete([A, C, *many])
        assert await store.touch([A, B, *many]) == [False, True] + [False] * len(many)
        assert await store.get_many([A]) == [None]

    async def main():
        async with Redis.from_url(redis_url) as redis:
            await redis.set("cukiln:workers", "not an entry")
            with open_shared_cache(redis) as shared:
                tiers = Tiers(MemoryStore(ROOMY), RedisStore(redis))
                stores = {"memory": MemoryStore(ROOMY), "redis": RedisStore(redis)}
                stores["folder"] = ObjectStore(str(tmp_path))
                stores["backed"] = BackedCache(shared, stores["folder"])
                await story((stores | {"tiers": tiers, "shared": shared})[kind])

    asyncio.run(main())


def test_a_redis_that_is_away_raises_the_one_error_and_reads_as_a_miss(tmp_path):
    async def main():
        async with Redis.from_url(f"unix://{tmp_path}/none") as redis:
            store = RedisStore(redis)
            calls = store.get_many([A]), store.put(A, b""), store.delete([A]), store.touch([A])
            for call in (*calls, anext(store.scan())):
                with pytest.raises(StoreError, match="the cache's Redis failed"):
                    await call
            assert await read_entry(store, A) is await read_result(store, A) is None

    asyncio.run(main())


def test_callers_who_outnumber_the_connections_take_turns(redis_url):
    served = []

    async def caller(store, number):
        for _ in range(5):
            await store.get_many([A])
            served.append(number)

    async def main():
        pool = BlockingConnectionPool.from_url(redis_url, max_connections=1)
        async with Redis.from_pool(pool) as redis:
            store = RedisStore(redis)
            await asyncio.gather(*(caller(store, number) for number in range(10)))

    asyncio.run(main())
    assert served == [*range(10)] * 5


def test_memory_drops_the_least_recently_used_and_refuses_what_cannot_fit():
    async def main():
        store = MemoryStore(25_000)
        for key in (A, B):
            await store.put(key, bytes(10_000))
        await store.touch([A])
        await store.put(C, bytes(10_000))
        assert await store.touch([A, B, C]) == [True, False, True]
        await store.put(A, bytes(30_000))
        assert await store.touch([A, C]) == [False, True]

    virtual_time.run(main())


@pytest.mark.parametrize("damaged", [cubin_entry(A)[:-1], cubin_entry(B), b"", b"KILN" + bytes(99)])
def test_a_damaged_entry_is_a_miss_and_is_logged(damaged, caplog):
    async def main():
        await (store := Checksums(MemoryStore(ROOMY))).put(A, damaged)
        await store.put(B, cubin_entry(B))
        assert await store.get_many([A, B]) == [None, cubin_entry(B)]

    virtual_time.run(main())
    assert caplog.text.count("cannot read entry") == 1


def test_a_source_key_resolves_only_to_a_cubin():
    async def main():
        await (store := MemoryStore(ROOMY)).put(A, source_entry(A, B))
        assert await read_result(store, A) is None
        await store.put(B, cubin_entry(B))
        assert await read_result(store, A) == source_entry(A, B) + cubin_entry(B)
        assert await read_result(store, B) == cubin_entry(B)
        for wrong in (source_entry(B, A), source_entry(B, B)):
            await store.put(B, wrong)
            assert await read_result(store, A) is await read_result(store, B) is None

    virtual_time.run(main())


def test_the_fast_tier_is_filled_by_reads_and_either_tier_can_serve_alone():
    async def main():
        tiers = Tiers(fast := Faulty(), slow := Faulty())
        await tiers.put(A, b"a")
        assert await fast.touch([A]) == [False]
        fast.error = StoreError()
        assert await tiers.get_many([A]) == [b"a"]
        fast.error = None
        await tiers.get_many([A])
        slow.error = StoreError()
        assert await tiers.get_many([A]) == [b"a"]
        with pytest.raises(StoreError):
            await tiers.get_many([B])

    virtual_time.run(main())


def test_what_was_read_before_a_purge_is_not_kept_after_it():
    async def main():
        tiers = Tiers(MemoryStore(ROOMY), slow := Faulty())
        await tiers.put(A, b"a")
        slow.delay = 2
        reading = asyncio.create_task(tiers.get_many([A]))
        await asyncio.sleep(1)
        await tiers.delete([A])
        assert (await reading, await tiers.get_many([A])) == ([b"a"], [None])

    virtual_time.run(main())


def test_a_timeout_opens_the_breaker_until_a_probe_is_answered():
    async def main():
        breaker = CircuitBreaker(store := Faulty(), probe_seconds=5)
        for store.error, calls in ((StoreError(), 3), (StoreTimeout(), 4)):
            for _ in range(3):
                with pytest.raises(StoreError):
                    await breaker.get_many([A])
            assert store.calls == calls
        await asyncio.sleep(11)
        assert store.calls == 6
        store.error = None
        with pytest.raises(StoreTimeout):
            await breaker.put(A, b"a")
        await asyncio.sleep(5)
        assert await breaker.get_many([A]) == [None]

    virtual_time.run(main())


def test_an_outage_is_logged_when_it_begins_and_when_it_ends(caplog):
    async def main():
        metrics = Metrics(store := Faulty())
        store.error = StoreError("it is away")
        for _ in range(50):
            await read_entry(metrics, A)
        assert metrics.failures == 50
        store.error = None
        for _ in range(2):
            await read_entry(metrics, A)
        assert metrics.failures == 0

    virtual_time.run(main())
    begins, ends = caplog.messages
    assert "it is away" in begins and "after 50 failed calls" in ends


@contextlib.asynccontextmanager
async def backed():
    cache = BackedCache(hot := Faulty(), durable := Faulty())
    writing = asyncio.gather(cache.writes.keep_writing(), cache.refills.keep_writing())
    try:
        yield cache, hot, durable
    finally:
        writing.cancel()
        await asyncio.wait([writing])
        writing.exception()


def test_a_write_waits_out_an_outage_and_is_read_meanwhile():
    async def main():
        async with backed() as (cache, hot, durable):
            hot.error = durable.error = StoreError()
            cache.keep(A, b"a")
            await asyncio.sleep(60)
            assert await cache.get_many([A, B]) == [b"a", None]
            durable.error = None
            await asyncio.sleep(2)
            assert (await durable.get_many([A]), cache.writes.waiting) == ([b"a"], {})

    virtual_time.run(main())


def test_a_copy_that_races_a_purge_is_not_kept():
    async def main():
        async with backed() as (cache, hot, durable):
            await durable.put(A, b"a")
            durable.delay = 2
            reading = asyncio.create_task(cache.get_many([A]))
            await asyncio.sleep(1)
            await cache.delete([A])
            await reading
            # Another server purges these two just before our copies land.
            await durable.put(B, b"b")
            await cache.get_many([B])
            await durable.delete([B])
            cache.keep(C, b"c")
            await asyncio.sleep(1)
            assert (await hot.touch([A, B]), await durable.touch([C])) == ([False, True], [True])
            await cache.undo_copies([B, C])
            assert await cache.touch([A, B, C]) == [False] * 3

    virtual_time.run(main())

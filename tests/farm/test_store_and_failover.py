"""A farm whose store is S3, while the store breaks and each Redis fails over."""

import time

import obstore
import psutil
import pytest

from tests.support.farm import SERVERS, Farm
from tests.support.farm_load import OUTAGE_SECONDS, RECOVERY_SECONDS, compiled
from tests.support.s3 import S3
from tests.support.service import wait_until

NO_MEMORY = {"CUKILN_MEMORY_MB": "0"}


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    with S3(tmp_path_factory.mktemp("s3")) as running:
        yield running


@pytest.fixture(scope="module")
def shared_farm(s3):
    with Farm(s3.variables | NO_MEMORY, is_relayed=True) as farm:
        farm.secrets.append(s3.secret)
        yield farm


@pytest.fixture
def expect_durability(farm, s3, connect, kernels):
    """Soon a new kernel is in the store, and the other server has it with Redis flushed."""

    def expect(seconds=RECOVERY_SECONDS):
        key = compiled(connect(SERVERS[0]), *(kernel := kernels.cold())).key
        query = "SELECT 1 FROM requests r JOIN stored_entries ON stored_entries.key IN "
        query += "(r.key, r.bytecode_key) WHERE r.key = %s"
        wait_until(lambda: len(farm.sql(query, key)) == 2, seconds)
        with farm.redis("cache") as cache:
            cache.flushall()
        assert compiled(connect(SERVERS[1]), *kernel).outcome == "hit"

    return expect


def test_a_flushed_redis_is_refilled_and_a_purge_reaches_the_store(farm, s3, expect_durability):
    expect_durability()
    with farm.redis("cache") as cache:
        wait_until(lambda: cache.dbsize() == 2)
    assert len(s3.paths()) == 2
    farm.post(SERVERS[1], "/v1/purges", {"kernel": "kernel"}).raise_for_status()
    assert s3.paths() == []


@pytest.mark.parametrize("fault", ["killed", "frozen"])
def test_the_store_goes_away(farm, s3, under_load, connect, kernels, expect_durability, fault):
    logged = farm[SERVERS[0]].log.count("the durable store cannot")
    process = psutil.Process(s3.part.process.pid)
    s3.part.kill() if fault == "killed" else process.suspend()
    try:
        assert compiled(connect(SERVERS[0]), *kernels.cold()).outcome == "compiled"
        # A write to a frozen store takes 30 s to fail.
        wait_until(lambda: farm[SERVERS[0]].log.count("the durable store cannot") > logged, 60)
        time.sleep(OUTAGE_SECONDS)
    finally:
        s3.start() if fault == "killed" else process.resume()
    expect_durability()


def test_damaged_objects_are_built_again_and_replaced(farm, s3, under_load, connect, kernels):
    key = compiled(client := connect(SERVERS[0]), *(kernel := kernels.cold())).key
    wait_until(lambda: any(key in path for path in s3.paths()))
    paths = s3.paths()
    contents = [bytes(obstore.get(s3.objects, path).bytes()) for path in paths]
    for number, path in enumerate(paths):  # another key's entry, a cut one, and a flipped bit
        own = contents[number]
        damages = contents[number - 1], own[:-9], own[:-40] + bytes([own[-40] ^ 1]) + own[-39:]
        obstore.put(s3.objects, path, damages[number % 3])
    with farm.redis("cache") as cache:
        cache.flushall()
    assert compiled(client, *kernel).outcome == "compiled"
    time.sleep(OUTAGE_SECONDS)
    with farm.redis("cache") as cache:
        cache.flushall()
    assert compiled(connect(SERVERS[1]), *kernel).outcome == "hit"


def test_without_the_caches_redis_hits_come_from_the_store(farm, connect, kernels):
    compiled(client := connect(SERVERS[0]), *(old := kernels.cold()))
    farm["cache"].kill()
    new = kernels.cold()
    assert [compiled(client, *each).outcome for each in (old, new, new)] == [
        "hit",
        "compiled",
        "hit",
    ]


@pytest.mark.parametrize("which", ["cache", "queue"])
def test_a_redis_fails_over(farm, under_load, expect_recovery, connect, kernels, which):
    farm.fail_over(which)
    expect_recovery()

    def is_stored_in_the_new_primary():
        key = compiled(connect(SERVERS[0], strict=False), *kernels.cold()).key
        with farm.redis("cache") as cache:
            return cache.keys(f"*{key}")

    wait_until(is_stored_in_the_new_primary, RECOVERY_SECONDS)

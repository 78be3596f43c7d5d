"""For a module that defines `shared_farm`."""

import contextlib
import time

import pytest

import cukiln
from tests.support.farm import SERVERS, WORKERS, is_named
from tests.support.farm_load import RECOVERY_SECONDS, Kernels, Load, committed, compiled
from tests.support.service import wait_until


@pytest.fixture
def farm(shared_farm):
    """Whole at the start. At the end it has lost nothing from SQL, and has logged no secret."""
    farm = shared_farm
    farm.revive()
    before = committed(farm)
    yield farm
    farm.revive()
    assert before <= committed(farm)
    for part in farm.every_part:
        assert not [secret for secret in farm.secrets if secret in part.log], part.name


@pytest.fixture(scope="module")
def kernels(tmp_path_factory):
    return Kernels(tmp_path_factory.mktemp("farm"))


@pytest.fixture
def connect(farm, new_client):
    """With no room in its local cache, a client takes every request to the farm."""
    return lambda server, strict=True: new_client(
        farm.url(server), CUKILN_TOKEN=farm.token, CUKILN_STRICT=int(strict), CUKILN_CACHE_SIZE=0
    )


@pytest.fixture
def under_load(connect, kernels):
    with Load(connect, kernels):
        yield


@pytest.fixture
def expect_recovery(farm, connect, kernels):
    """Brings back what has ended. Soon both workers are listed and each server compiles."""
    probes = [(connect(server), *kernels.cold()) for server in SERVERS]

    def lists_both_workers(server):
        stats = farm.get(server, "/v1/stats")
        names = [worker["name"] for worker in stats.json()["workers"]] if stats.is_success else []
        return all(any(is_named(farm[w], name) for name in names) for w in WORKERS)

    def compiles(probe):
        with contextlib.suppress(cukiln.CacheError):
            return compiled(*probe)

    def expect():
        farm.revive()
        returned = time.monotonic()
        for server, probe in zip(SERVERS, probes, strict=True):
            wait_until(lambda server=server: lists_both_workers(server), RECOVERY_SECONDS)
            assert wait_until(lambda p=probe: compiles(p), RECOVERY_SECONDS).outcome != "fallback"
        assert time.monotonic() - returned < RECOVERY_SECONDS

    return expect

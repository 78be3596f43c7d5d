"""Which toolchain a client is given, as workers and servers come and go."""

import asyncio

import pytest

from cukiln_core.jobs import Lease
from cukiln_core.toolchains import ANY, Toolchain
from cukiln_server.db.database import Database
from cukiln_server.db.engine import open_engine
from cukiln_server.scheduler.toolchain_catalog import ToolchainCatalog
from cukiln_server.scheduler.worker_registry import WorkerRegistry
from tests.support.heartbeats import heartbeat_of

pytestmark = pytest.mark.quick

OLD, NEW, NEWEST = (
    Toolchain({"assembler": str(number)}, assembler_version=f"V13.{number}", targets=[])
    for number in (3, 4, 5)
)


@pytest.fixture
def server(tmp_path):
    """Starts one at a given time, beside a worker that has these toolchains."""
    engine = open_engine(tmp_path / "db")

    def start(now, *toolchains):
        registry = WorkerRegistry(None, Lease())
        if toolchains:
            registry.workers = [heartbeat_of("w", 1, *toolchains)]
        catalog = ToolchainCatalog(registry, Database(engine), lambda: now)
        asyncio.run(catalog.sync())
        return catalog

    yield start
    engine.dispose()


def test_an_added_toolchain_serves_only_those_who_ask_for_it(server):
    for catalog in (server(1000, OLD, NEWEST), server(2000)):
        assert catalog.choose(None, {"assembler": ANY}) == OLD
        assert catalog.choose(None, {"assembler": "5"}) == NEWEST
        assert catalog.choose(None, {"assembler": "4"}) is None


def test_with_no_worker_a_named_assembler_comes_with_the_last_python_in_use(server):
    server(1000, OLD._replace(python="3.13"))
    server(5000, last := OLD._replace(python="3.12"))
    assert server(9000).choose(None, {"assembler": "3"}) == last


def test_with_no_worker_the_last_in_use_is_chosen_and_not_the_newest(server):
    server(1000, NEW)
    server(5000, OLD)
    assert server(9000).choose(None, {"assembler": ANY}) == OLD
    assert server(9000, NEW).choose(None, {"assembler": ANY}) == NEW
    assert server(9900).choose(None, {"assembler": ANY}) == NEW

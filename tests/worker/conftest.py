from concurrent.futures import ThreadPoolExecutor

import pytest

from cukiln_core.jobs import WORKERS_HASH, Lease
from tests.support.kernels import bytecode, signature
from tests.worker.workers import open_farm


@pytest.fixture(scope="module")
def _farm(tmp_path_factory):
    with open_farm(tmp_path_factory.mktemp("farm"), Lease()) as farm:
        yield farm


@pytest.fixture
def farm(_farm):
    _farm.queue.delete(WORKERS_HASH)  # a killed worker could not withdraw
    return _farm


@pytest.fixture
def fresh(farm, cold):
    """Makes cold bytecode requests. The `hold` switch stalls those that are named "held"."""
    return lambda name="kernel": farm.request(bytecode(cold(), signature(symbol=name)))


@pytest.fixture
def background():
    pool = ThreadPoolExecutor(10)
    yield pool.submit
    pool.shutdown(wait=False)

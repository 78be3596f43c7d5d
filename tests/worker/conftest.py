from concurrent.futures import ThreadPoolExecutor

import pytest

from cukiln_core.jobs import WORKERS_HASH
from tests.support.kernels import bytecode, signature
from tests.support.service import Service
from tests.worker.workers import Farm


@pytest.fixture(scope="session")
def _farm(tmp_path_factory):
    folder = tmp_path_factory.mktemp("farm")
    with Service(folder / "data", "--workers", "0") as service:
        farm = Farm(service, folder)
        with farm.queue:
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

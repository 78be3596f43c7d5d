import atexit
import compileall
import contextlib
import gc
import os
import shutil
import signal
import sys
import tempfile
import time
import uuid
from importlib.machinery import ModuleSpec
from pathlib import Path

import pytest
import redis
from hypothesis import settings
from xdist.scheduler import LoadFileScheduling

# Before cuda-tile is imported: the developer's own settings must not reach a test or its children.
for _name in list(os.environ):
    ours = _name.startswith(("CUKILN_", "_CUKILN_", "CUTILE_", "CUDA_TILE_", "EXPERIMENTAL_CUDA_"))
    if ours or _name.lower().endswith("_proxy"):
        del os.environ[_name]
os.environ["CUDA_TILE_CACHE_DIR"] = "off"
os.environ["CUKILN_INSTALL_TOOLCHAINS"] = "off"  # or a test's wrapper would start a download
os.environ["CUKILN_SHIM_DIR"] = tempfile.mkdtemp(prefix="cukiln-shims-")
atexit.register(shutil.rmtree, os.environ["CUKILN_SHIM_DIR"], ignore_errors=True)

import cukiln  # noqa: E402
import cukiln_compilers.cutile.hook  # noqa: E402
from tests.support import kernels, network, programs  # noqa: E402
from tests.support.local_caches import without_entries  # noqa: E402
from tests.support.service import Service  # noqa: E402

# A shell's background job ignores Ctrl-C, and would pass that on to every child of a test.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# These run first and in this order, so that no long file is left to run alone at the end.
_WITH_LONG_FILES = ("inductor", "cc", "dashboard", "farm", "triton", "stories")
_IMPORTED_BY_CHILDREN = (
    *("client", "compilers", "core", "migrations", "server", "store", "worker"),
    *("benchmarks", "examples", "tests/support"),
)
_MEET_THE_COMPILERS = """
import cukiln, tempfile
from tests.support.kernels import filling, load, signature
from tests.support.nvrtc import storing

with tempfile.TemporaryDirectory() as folder, cukiln.Client() as client:
    client.compile(load(f"{folder}/kernels.py", filling()).kernel, signature(), "sm_90")
    options = cukiln.NvrtcOptions("sm_90", extra=[f"-I{folder}"])  # so that it indexes the headers
    client.compile_nvrtc(storing(before="#include <vector_types.h>"), options)
"""


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="run every test, not only the quick ones")


def pytest_configure(config):
    """Compiles our code once, since each child would if PYTHONDONTWRITEBYTECODE is set."""
    if not hasattr(config, "workerinput"):
        for folder in _IMPORTED_BY_CHILDREN:
            compileall.compile_dir(programs.ROOT / folder, quiet=2)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keeps the bytecode of the rewritten tests, and the garbage collector away from imports."""
    gc.disable()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "dont_write_bytecode", False)
        try:
            return (yield)
        finally:
            gc.freeze()
            gc.enable()


class _TorchOnOneWorker(LoadFileScheduling):
    """Each worker with one of these files would have to warm a PyTorch of its own."""

    def _split_scope(self, nodeid):
        return "inductor" if nodeid.startswith("tests/inductor/") else super()._split_scope(nodeid)


def pytest_xdist_make_scheduler(config, log):
    return _TorchOnOneWorker(config, log) if config.getoption("dist") == "loadfile" else None


def pytest_collection_modifyitems(config, items):
    turns = {folder: turn for turn, folder in enumerate(_WITH_LONG_FILES)}
    items.sort(key=lambda item: turns.get(item.path.parent.name, len(turns)))
    if not (config.getoption("--all") or config.args_source is config.ArgsSource.ARGS):
        config.hook.pytest_deselected(items=[i for i in items if not i.get_closest_marker("quick")])
        items[:] = [item for item in items if item.get_closest_marker("quick")]


@pytest.fixture(scope="session")
def service(tmp_path_factory):
    with Service(tmp_path_factory.mktemp("service"), "--workers", "2") as running:
        yield running


@pytest.fixture(scope="session")
def _redis_url():
    from cukiln_server.runtime import embedded_redis

    with tempfile.TemporaryDirectory() as folder:  # pytest's own is too long for a socket
        socket = Path(folder, "redis.sock")
        process = embedded_redis.start_queue(embedded_redis.find_program(), socket, Path(folder))
        yield f"unix://{socket}"
        process.stop()


@pytest.fixture
def redis_url(_redis_url):
    """A real Redis that is empty, and that no server uses."""
    with redis.Redis.from_url(_redis_url) as connection:
        connection.flushall()
    return _redis_url


@pytest.fixture(scope="session")
def cache_that_knows_the_compilers(tmp_path_factory):
    """Spares each test the hashing of 230 MB. It holds no entry."""
    folder = tmp_path_factory.mktemp("cache")
    programs.run_alone(_MEET_THE_COMPILERS, CUKILN_URL="off", CUKILN_CACHE_DIR=folder)
    shutil.rmtree(folder / "locks")
    return without_entries(folder)


@pytest.fixture
def new_cache(tmp_path_factory, cache_that_knows_the_compilers):
    def make():
        folder = tmp_path_factory.mktemp("cache")
        return shutil.copytree(cache_that_knows_the_compilers, folder, dirs_exist_ok=True)

    return make


@pytest.fixture(autouse=True)
def _own_settings(monkeypatch, new_cache):
    """Gives a test no server, and a local cache, a job label and a program name of its own.

    A server prefetches and compiles ahead by those two names, so it keeps the tests apart.
    """
    name = f"test-{uuid.uuid4().hex[:12]}"
    monkeypatch.setenv("CUKILN_JOB", name)
    monkeypatch.setenv("TEST_PROGRAM", f"{name}.__main__")
    monkeypatch.setattr(sys.modules["__main__"], "__spec__", ModuleSpec(f"{name}.__main__", None))
    monkeypatch.setenv("CUKILN_URL", network.unused_url())
    monkeypatch.setenv("CUKILN_CACHE_DIR", str(new_cache()))
    yield
    # `checked` hooks cuda-tile for the life of a process, and each test is meant to be a new one.
    cukiln_compilers.cutile.hook._hook.for_checked_kernels = None
    cukiln_compilers.cutile.hook._hook.uninstall()
    cukiln.uninstall()


@pytest.fixture
def real_paths(monkeypatch):
    """Turns path remapping off. A comparison with `kernels.stock` does not need that."""
    monkeypatch.setenv("CUKILN_PATH_MAP", "off")


@pytest.fixture
def no_prefetch(monkeypatch):
    """Turns off prefetch and compiling ahead, so that only what a program asks for is done."""
    monkeypatch.setenv("CUKILN_PREFETCH", "0")


@pytest.fixture
def no_uploads(monkeypatch):
    """Makes clients that may not upload, so that what no worker can build is a fallback."""
    monkeypatch.setenv("CUKILN_UPLOAD", "0")


@pytest.fixture
def no_store(monkeypatch):
    """Turns the durable store off, in the services that the test starts."""
    monkeypatch.setenv("CUKILN_STORE_URL", "off")


@pytest.fixture
def online(service, monkeypatch):
    """The shared service, in strict mode, so that no fallback can hide a fault."""
    monkeypatch.setenv("CUKILN_URL", service.url)
    monkeypatch.setenv("CUKILN_STRICT", "1")
    return service


@pytest.fixture
def new_client(monkeypatch, new_cache):
    """Makes clients that each have an empty local cache, as on another machine."""
    with contextlib.ExitStack() as clients:

        def make(url=None, **variables):
            for name, value in ({"CUKILN_CACHE_DIR": new_cache()} | variables).items():
                monkeypatch.setenv(name, str(value))
            return clients.enter_context(cukiln.Client(url))

        yield make


@pytest.fixture
def client(online, new_client):
    return new_client()


@pytest.fixture
def write(tmp_path_factory):
    """Writes a module to a new folder, and imports it."""
    return lambda source, name="kernels.py": kernels.load(
        tmp_path_factory.mktemp("k") / name, source
    )


@pytest.fixture
def cold(write):
    """Makes kernels that nothing has compiled yet."""
    return lambda: write(kernels.filling()).kernel


@pytest.fixture
def an_hour_passes(monkeypatch):
    """Moves this process's clocks on, so that what a client knows of its server is out of date."""

    def skip():
        for clock in (time.time, time.monotonic):
            monkeypatch.setattr(time, clock.__name__, lambda clock=clock: clock() + 3600)

    return skip


@pytest.fixture
def warnings_of(caplog):
    return lambda: [
        record.getMessage()
        for record in caplog.records
        if (record.name, record.levelname) == ("cukiln", "WARNING")
    ]

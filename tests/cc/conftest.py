import contextlib
import os

import pytest

from tests.support.kernels import new_number
from tests.support.local_caches import without_entries
from tests.support.with_cc import SCRIPTS, TOOLKIT, Machine, write


@pytest.fixture(scope="session")
def cache_that_knows_the_compilers(tmp_path_factory):
    """Here `new_cache` copies this one, which spares each test the hashing of 450 MB."""
    cache, folder = tmp_path_factory.mktemp("cache"), tmp_path_factory.mktemp("first")
    write(folder, {"x.c": "int x;"})
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUDA_HOME", str(TOOLKIT))
        with Machine(cache, "first", CUKILN_URL="off") as machine:
            for compiler in ("gcc -shared -o x", "g++ -c", "clang -c", "$NVCC -ptx -x cu"):
                assert machine.call(f"{compiler} x.c", folder).status == 0
    return without_entries(cache)


@pytest.fixture(autouse=True)
def _with_the_wheels_nvcc(monkeypatch):
    monkeypatch.setenv("CUDA_HOME", str(TOOLKIT))
    monkeypatch.setenv("PATH", f"{SCRIPTS}:{os.environ['PATH']}")
    for name in ("CC", "CXX", "CUDA_PATH", "CPATH", "LIBRARY_PATH"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def new_machine(new_cache):
    with contextlib.ExitStack() as machines:
        program = os.environ["TEST_PROGRAM"]
        yield lambda **variables: machines.enter_context(Machine(new_cache(), program, **variables))


@pytest.fixture
def alone(new_machine):
    """A machine with only its local cache."""
    return new_machine(CUKILN_URL="off")


@pytest.fixture
def project(tmp_path_factory):
    """Writes files to a new folder. `$N` in them is a number that no other test has."""
    number = str(new_number())

    def make(files, name="project"):
        texts = {n: t.replace("$N", number) if isinstance(t, str) else t for n, t in files.items()}
        return write(tmp_path_factory.mktemp("cc") / name, texts)

    return make

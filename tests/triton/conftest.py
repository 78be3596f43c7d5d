import functools
import shutil
import sys
import textwrap

import pytest

from tests.support import programs, releases, warm
from tests.support.kernels import new_number
from tests.support.local_caches import without_entries
from tests.support.runs import Run
from tests.support.service import Service
from tests.support.tuning import build_mock_gpu

_PRELUDE = "from tests.support.with_triton import *\n"
# Triton's key takes half a second, since it hashes all of libtriton.
_IMPORT_TRITON = """
import h11, unittest.mock, triton, triton.backends.nvidia.compiler, triton.runtime.cache
triton.runtime.cache.triton_key()
"""
_READ_AT_START = {"LD_PRELOAD", "PTXAS_OPTIONS", "PYTHONPATH", "TRITON_DEBUG", "TRITON_INTERPRET"}


@functools.cache
def _parent_with_triton(driver):
    given = {"PYTHONPATH": releases.path_with(releases.triton())}
    given |= {"LD_LIBRARY_PATH": driver} if driver else {}
    return warm.Parent(_IMPORT_TRITON, programs.environment(**given), ends_quickly=True)


def _python_for(variables):
    """Gives a fork that has Triton already, unless a variable would come too late for it."""
    if variables.keys() & _READ_AT_START:
        return [sys.executable]
    return _parent_with_triton(variables.get("LD_LIBRARY_PATH")).python()


class Programs:
    """Each runs under `cukiln run`, by default strictly and on a new machine."""

    def __init__(self, folder, new_cache, url):
        self._folder, self._new_cache, self._url = folder, new_cache, url

    def kernel(self, folder=None, body=""):
        """The path of one that nothing has compiled yet."""
        (folder := folder or self._folder).mkdir(parents=True, exist_ok=True)
        (path := folder / "kernels.py").write_text(
            "import triton\nimport triton.language as tl\n@triton.jit\ndef kernel(x):\n"
            f"    tl.store(x, tl.sum(tl.load(x + tl.arange(0, 64))) + {new_number()})\n    {body}\n"
        )
        return str(path)

    def start(self, code, *flags, python=None, **variables):
        name = self._folder / f"program{new_number()}"
        name.mkdir()
        (script := name / "program.py").write_text(_PRELUDE + textwrap.dedent(code))
        given = {
            "PYTHONPATH": releases.path_with(releases.triton(), self._folder),
            "TRITON_CACHE_DIR": name / "triton",
            "TRITON_DEFAULT_FP_FUSION": 1,
            "CUKILN_CACHE_DIR": self._new_cache(),
            "CUKILN_URL": self._url,
            "CUKILN_STRICT": 1,
        }
        python = [python] if python else _python_for(variables)
        environment = programs.environment(**given | variables)
        return Run([*python, script], flags, name.with_suffix(".json"), environment).finish

    def run(self, code, *flags, status=0, **variables):
        ran = self.start(code, *flags, **variables)()
        assert ran.status == status, ran.errors
        return ran


@pytest.fixture(scope="session")
def cache_that_knows_the_compilers(cache_that_knows_the_compilers, tmp_path_factory):
    """Here `new_cache` copies this one, which also spares each program the hashing of Triton."""
    folder = tmp_path_factory.mktemp("first")
    cache = shutil.copytree(cache_that_knows_the_compilers, folder / "cache")
    first = Programs(folder, lambda: cache, "off")
    first.run(f"build(load({first.kernel()!r}))", CUKILN_JOB="first", CUKILN_STRICT=0)
    return without_entries(cache)


@pytest.fixture(scope="module")
def farm(tmp_path_factory):
    """A service whose worker has Triton."""
    path = releases.path_with(releases.triton())
    with Service(tmp_path_factory.mktemp("farm"), "--workers=2", PYTHONPATH=path) as running:
        yield running


@pytest.fixture(scope="session")
def gpu(tmp_path_factory):
    return build_mock_gpu(tmp_path_factory.mktemp("gpu"))


@pytest.fixture
def triton(farm, tmp_path, new_cache):
    return Programs(tmp_path, new_cache, farm.url)

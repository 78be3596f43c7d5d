import shutil
import subprocess
import sys
import textwrap

import pytest

from tests.support import programs, releases, warm
from tests.support.kernels import new_number
from tests.support.runs import Run, said_in

_PRELUDE = "from tests.support.with_torch import *\n"
# What any first compile imports and hashes. Inductor's own threads would not outlive a fork.
_GET_READY = """
import torch._inductor.compile_fx, torch._inductor.codegen.cpp, torch._inductor.codegen.triton
import torch._dynamo.backends.debugging, torch._inductor.codecache as codecache
from torch._inductor.fx_passes import fuse_attention, mkldnn_fusion, pad_mm
codecache.torch_key(), codecache.CacheBase.get_system()
"""
# Without vector instructions, a C++ kernel compiles in a fraction of the time.
_QUICK_KERNELS = {"ATEN_CPU_CAPABILITY": "default", "TORCHINDUCTOR_VEC_ISA_OK": "0"}


class Programs:
    """Each runs under `cukiln run --share-graphs`, by default strictly and on a new machine.

    They share Inductor's folder for the sake of its C++ kernels, but no graph that it holds.
    """

    def __init__(self, parent, shared, folder, new_cache, url):
        self._parent, self._shared, self._folder = parent, shared, folder
        self._new_cache, self._url = new_cache, url
        self.inductor_folder = shared["TORCHINDUCTOR_CACHE_DIR"]
        self.forget_graphs()

    def forget_graphs(self):
        for name in ("aotautograd", "cache", "fxgraph"):
            shutil.rmtree(self.inductor_folder / name, ignore_errors=True)

    def start(self, code, flags=("--share-graphs",), is_forked=True, **variables):
        given = {"CUKILN_CACHE_DIR": self._new_cache(), "CUKILN_URL": self._url}
        given |= {"CUKILN_STRICT": 1, "CUKILN_FRONTENDS": "inductor,triton"}
        python, script = self._parent.python() if is_forked else [sys.executable], self._write(code)
        environment = programs.environment(**self._shared | given | variables)
        return Run([*python, script], flags, script.with_suffix(".json"), environment)

    def run(self, code, *more, status=0, **variables):
        ran = self.start(code, *more, **variables).finish()
        assert ran.status == status, ran.errors
        return ran

    def stock(self, code, **variables):
        """Gives what it says without cuKiln, or the last line of its error."""
        command = [*self._parent.python(), self._write(code)]
        environment = programs.environment(**self._shared | variables)
        ran = subprocess.run(command, env=environment, capture_output=True, text=True)
        return ran.stderr.strip().splitlines()[-1] if ran.returncode else said_in(ran.stdout)

    def _write(self, code):
        (folder := self._folder / f"program{new_number()}").mkdir()
        (script := folder / "program.py").write_text(_PRELUDE + textwrap.dedent(code))
        return script


@pytest.fixture(scope="session")
def _parent_with_torch(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inductor")
    shared = _QUICK_KERNELS | {
        "PYTHONPATH": releases.path_with(releases.pytorch(), releases.triton()),
        "TORCHINDUCTOR_CACHE_DIR": folder / "cache",
        "TORCHINDUCTOR_COMPILE_THREADS": 1,
        "TMPDIR": folder,
    }
    return warm.Parent(_GET_READY, programs.environment(**shared)), shared


@pytest.fixture
def torch(_parent_with_torch, service, tmp_path, new_cache):
    return Programs(*_parent_with_torch, tmp_path, new_cache, service.url)

"""Runs the programs of the tests of torch.compile, which import `with_torch`."""

import shutil
import subprocess
import sys
import textwrap

from tests.support import programs
from tests.support.kernels import new_number
from tests.support.runs import Run, said_in

_PRELUDE = "from tests.support.with_torch import *\n"


class Programs:
    """Each runs under `cukiln run --share-graphs`, by default strictly and on a new machine."""

    def __init__(self, python, shared, folder, new_cache, url):
        """`shared` has the variables of every program. Folders that it leaves out are new."""
        self._python, self._shared, self._folder = python, shared, folder
        self._new_cache, self._url = new_cache, url

    def forget_graphs(self):
        """Empties PyTorch's local caches, but for their kernels."""
        for name in ("aotautograd", "cache", "fxgraph"):
            shutil.rmtree(self._shared["TORCHINDUCTOR_CACHE_DIR"] / name, ignore_errors=True)

    def start(self, code, flags=("--share-graphs",), is_forked=True, **variables):
        given = {"CUKILN_CACHE_DIR": self._new_cache(), "CUKILN_URL": self._url}
        given |= {"CUKILN_STRICT": 1, "CUKILN_FRONTENDS": "inductor,triton,helion"}
        script, environment = self._prepare(code, given | variables)
        command = [*(self._python if is_forked else [sys.executable]), script]
        return Run(command, flags, script.with_suffix(".json"), environment)

    def run(self, code, *more, status=0, **variables):
        ran = self.start(code, *more, **variables).finish()
        assert ran.status == status, ran.errors
        return ran

    def stock(self, code, is_forked=True, **variables):
        """Gives what it says without `cukiln run`, or the last line of its error."""
        script, environment = self._prepare(code, variables)
        command = [*(self._python if is_forked else [sys.executable]), script]
        ran = subprocess.run(command, env=environment, capture_output=True, text=True)
        return ran.stderr.strip().splitlines()[-1] if ran.returncode else said_in(ran.stdout)

    def _prepare(self, code, variables):
        (folder := self._folder / f"program{new_number()}").mkdir()
        (script := folder / "program.py").write_text(_PRELUDE + textwrap.dedent(code))
        caches = {"TORCHINDUCTOR_CACHE_DIR": folder / "inductor"}
        return script, programs.environment(**caches | self._shared | variables)

"""A program that autotunes a kernel with cuda-tile's real tuner."""

import json
import subprocess
from pathlib import Path

from tests.support import programs, warm
from tests.support.kernels import new_number
from tests.support.service import CUKILN

_PROGRAM = """
import json, os, types
import cuda.tile as ct
from cuda.tile.tune import exhaustive_search

def setting(name, default):
    return json.loads(os.environ.get(name, json.dumps(default)))

class Array:
    def __init__(self, length, stride, typestr):
        self.__cuda_array_interface__ = dict(
            version=3, shape=(length,), strides=(stride,), typestr=typestr, data=(4096, False)
        )

def value():
    return VALUE

@ct.kernel
def kernel(x, scale, size: ct.Constant[int]):
    ct.store(x, (0,), ct.full((size,), value(), x.dtype))

x = Array(setting("LENGTH", 1024), setting("STRIDE", 4), setting("TYPE", "<f4"))
space = [types.SimpleNamespace(size=size) for size in setting("SIZES", [64, 3, 16, 32])]
calls = []
def noted(name, function):
    return lambda config: (calls.append(name), function(config))[1]

exec(os.environ.get("BEFORE", ""))
with ct.compiler_timeout(setting("TIMEOUT", 100)):
    result = exhaustive_search(
        space,
        setting("STREAM", 0),
        noted("grid", lambda config: (config.size, setting("HEIGHT", 1))),
        kernel,
        noted("args", lambda config: (x, setting("SCALE", 1.5), config.size)),
        noted("hints", lambda config: {"occupancy": setting("OCCUPANCY", 1)}),
        single_run_timeout_sec=setting("RUN_TIMEOUT", None),
    )
assert all(any(each.config is config for config in space) for each in result.successes)
failures = [(config.size, error.__name__) for config, error, _ in result.failures]
print(json.dumps({"best": result.best.config.size, "failures": failures, "calls": sorted(calls)}))
"""


def build_mock_gpu(folder, name="libcuda.so.1"):
    """Gives the variables that make a program use it."""
    source = Path(__file__).with_name("mock_gpu.c")
    library = ["-shared", "-fPIC", f"-Wl,-soname,{name}", "-o", folder / name]
    subprocess.run(["cc", *library, source], check=True)
    return {"LD_LIBRARY_PATH": folder}


class Tuner:
    """Each run is on a new machine, unless it is given a CUKILN_CACHE_DIR."""

    def __init__(self, folder, new_cache, variables):
        self._python = programs.with_cuda_tile(variables.get("LD_LIBRARY_PATH")).python()
        self._folder, self._new_cache, self._variables = folder, new_cache, variables
        self.edit()

    def edit(self, value=None):
        (self._folder / "tune.py").write_text(_PROGRAM.replace("VALUE", str(value or new_number())))

    def start(self, *flags, **variables):
        files = {name: self._folder / f"{name}-{new_number()}" for name in ("summary", "log")}
        files["log"].touch()
        own = {"CUKILN_CACHE_DIR": self._new_cache(), "GPU_LOG": files["log"]}
        command = ["run", "--json", files["summary"], *flags, "--", *self._python]
        process = warm.popen(
            [*CUKILN, *command, self._folder / "tune.py"],
            env=programs.environment(**self._variables | own | variables),
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        return lambda: Run(programs.finish(process), **files)

    def run(self, *flags, **variables):
        return self.start("--share-tuning", *flags, **variables)()


class Run:
    def __init__(self, ran, summary, log):
        assert ran.returncode == 0, ran.stderr
        self.table, _, last_line = ran.stdout.rstrip().rpartition("\n")
        self.best, self.failures, self.calls = json.loads(last_line).values()
        self.errors, self.summary = ran.stderr, json.loads(summary.read_text())
        [self.outcome] = self.summary["tuning"]
        self.reasons = [*self.summary.get("tuning_reasons", ())]
        self.loads, self.launches = (log.read_text().count(event) for event in "Lr")

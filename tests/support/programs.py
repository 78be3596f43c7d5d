"""Python processes that compile a kernel."""

import atexit
import functools
import json
import os
import shutil
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

from tests.support import warm

ROOT = Path(__file__).parents[2]
_FIRST_VARIABLES = dict(os.environ)
_READ_AT_START = ("CUDA_", "EXPERIMENTAL_", "LD_", "PYTHON")
_PRELUDE = """
import hashlib, importlib.machinery, json, os, sys
_name = os.environ.get("TEST_PROGRAM", "__main__")
sys.modules["__main__"].__spec__ = importlib.machinery.ModuleSpec(_name, None)
import cukiln
from tests.support.kernels import *

def report(result):
    digest = hashlib.sha256(result.cubin).hexdigest()
    shown = {"cubin": digest, "mode": repr(result.mode), "checks": repr(result.checks)}
    print(json.dumps(vars(result) | shown))
"""


def environment(**variables):
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    return os.environ | {"PYTHONPATH": path} | {name: str(v) for name, v in variables.items()}


@functools.cache
def with_cuda_tile(driver=None):
    """Gives a parent that has imported cuda-tile's compiler, and none of cuKiln."""
    folder = tempfile.mkdtemp()  # the first child to end would remove one of cuda-tile's own
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    variables = _FIRST_VARIABLES | {"CUDA_TILE_TEMP_DIR": folder}
    variables |= {"LD_LIBRARY_PATH": str(driver)} if driver else {}
    return warm.Parent("import cuda.tile.tune, cuda.tile._compile, h11", variables)


def start(code, python=sys.executable, **variables):
    return _popen([python], code, variables)


def fork(code, **variables):
    """Is a quicker `start`, for a test that is not about imports and sends no signal."""
    changed = {name for name, _ in (os.environ | variables).items() ^ _FIRST_VARIABLES.items()}
    if any(name.startswith(_READ_AT_START) for name in changed):
        return start(code, **variables)
    return _popen([*with_cuda_tile().python(), "-P"], code, variables)


def _popen(python, code, variables):
    return subprocess.Popen(
        [*python, "-c", _PRELUDE + textwrap.dedent(code)],
        env=environment(**variables),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def run_alone(code, **variables):
    """With none of the tests' own imports. Gives the output."""
    return subprocess.check_output([sys.executable, "-c", code], env=environment(**variables))


def finish(process):
    output, errors = process.communicate(timeout=200)
    return subprocess.CompletedProcess(process.args, process.returncode, output, errors)


def reports(process):
    ran = finish(process)
    assert ran.returncode == 0, ran.stderr
    return [json.loads(line) for line in ran.stdout.splitlines()]


def compiling(path, options="None"):
    """A program that compiles `kernel` of the file at `path`, and reports the result."""
    return (
        f"kernel = load({str(path)!r}).kernel\n"
        f"report(cukiln.Client().compile(kernel, signature(), 'sm_90', {options}))\n"
    )


def compile_in_new_process(path, options="None", **variables):
    [result] = reports(fork(compiling(path, options), **variables))
    return result

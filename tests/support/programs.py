"""Independently started Python processes that compile a kernel."""

import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[2]
_PRELUDE = """
import hashlib, importlib.machinery, json, os, sys
__spec__ = importlib.machinery.ModuleSpec(os.environ.get("TEST_PROGRAM", "__main__"), None)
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


def start(code, python=sys.executable, **variables):
    return subprocess.Popen(
        [python, "-c", _PRELUDE + textwrap.dedent(code)],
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


def compile_in_new_process(path, options="None", python=sys.executable, **variables):
    [result] = reports(start(compiling(path, options), python, **variables))
    return result

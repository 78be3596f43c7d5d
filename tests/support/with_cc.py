"""Machines whose calls of nvcc, gcc and clang go through cuKiln, and the same calls by stock."""

import contextlib
import json
import os
import shlex
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import NamedTuple

import psutil

from cukiln_compilers.cc.owner import shim_environment
from cukiln_compilers.toolkit import WHEEL_ROOT
from tests.support.service import of_the_living, wait_until

TOOLKIT = Path(sysconfig.get_path("platlib"), WHEEL_ROOT)
NVCC = f"{TOOLKIT}/bin/nvcc"
SCRIPTS = Path(sys.executable).parent  # cmake, ninja and cukiln-cc
# gcc takes most of a second for this.
SLOW = "".join(f"int f{n}(int x) {{ return x * {n}; }}\n" for n in range(3000))


class Called(NamedTuple):
    status: int
    stdout: bytes
    stderr: bytes
    outcome: str = ""
    reason: str | None = None
    key: str | None = None

    @property
    def said(self):
        return self[:3]


def write(folder, files):
    """A Path becomes a link, and None removes the file."""
    for name, content in files.items():
        (path := Path(folder, name)).parent.mkdir(parents=True, exist_ok=True)
        if content is None or isinstance(content, Path) or path.is_symlink():
            path.unlink(missing_ok=True)
        if isinstance(content, Path):
            path.symlink_to(content)
        elif content is not None:
            path.write_text(content)
    return Path(folder)


def start(command, folder, environment, **how):
    words = shlex.split(command.replace("$PWD", str(folder)))
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    environment = environment | {"PWD": str(folder)}
    return subprocess.Popen(words, cwd=folder, env=environment, **pipes | how)


def finish(process, given=None):
    stdout, stderr = process.communicate(given, timeout=200)
    return Called(process.returncode, stdout, stderr)


def stock(command, folder, **variables):
    command = command.replace("$NVCC", NVCC)
    return finish(start(command, folder, os.environ | variables))


def result_of(program):
    return subprocess.run(program, capture_output=True, check=True, text=True).stdout


def child_of(process, name):
    """Waits until a program of that name runs below it."""

    def find():
        below = psutil.Process(process.pid).children(recursive=True)
        return next(
            filter(None, of_the_living(below, lambda each: each.name() == name and each)), None
        )

    return wait_until(find)


class Machine(contextlib.ExitStack):
    """Has a local cache and a helper of its own, as one `cukiln run` on a new machine has."""

    def __init__(self, cache, program, **variables):
        super().__init__()
        self._log = Path(f"{cache}.log")
        self._log.write_text("")
        own = {"CUKILN_CACHE_DIR": str(cache), "_CUKILN_RUN_LOG": str(self._log)}
        shims = self.enter_context(shim_environment(program, None))
        self.environment = os.environ | shims | own | variables

    def start(self, command, folder, variables=None, **how):
        command = command.replace("$NVCC", f"{self.environment['CUDA_HOME']}/bin/nvcc")
        return start(command, folder, self.environment | (variables or {}), **how)

    def call(self, command, folder, **variables):
        """The command must call a compiler once."""
        before = len(self.compiles)
        called = finish(self.start(command, folder, variables))
        [line] = wait_until(lambda: self.compiles[before:])
        assert line["reason"] != "error in cuKiln"
        return called._replace(outcome=line["outcome"], reason=line["reason"], key=line["key"])

    @property
    def compiles(self):
        lines = map(json.loads, self._log.read_bytes().split(b"\n")[:-1])
        return [line for line in lines if line["kind"] == "compile"]

    @property
    def helpers(self):
        def is_ours(process):
            is_helper = "cukiln._helper" in process.cmdline()
            return (
                is_helper and process.environ().get("_CUKILN_RUN_LOG") == str(self._log) and process
            )

        return [*filter(None, of_the_living(psutil.process_iter(), is_ours))]

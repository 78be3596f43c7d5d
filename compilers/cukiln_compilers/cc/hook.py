"""Starts the helper when a program imports PyTorch, so that it is ready for the first compile."""

import contextlib
import os
import subprocess

from cukiln_compilers.cc.launcher import FOLDER_VARIABLE, PYTHON_VARIABLE, SILENCE_SECONDS
from cukiln_compilers.cc.shims import START_LAUNCHER
from cukiln_compilers.framework import Cache
from cukiln_compilers.options import CompileOptions
from cukiln_core import log


def attach(cache: Cache, _: CompileOptions, undo: contextlib.ExitStack) -> None:
    if FOLDER_VARIABLE in os.environ:
        with log.swallowing("starting the compilers' helper"):
            command = [os.environ[PYTHON_VARIABLE], "-IS", "-c", START_LAUNCHER]
            subprocess.run(command, stdin=subprocess.DEVNULL, timeout=SILENCE_SECONDS, check=True)

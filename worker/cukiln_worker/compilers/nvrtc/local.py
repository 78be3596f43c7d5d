"""Runs NVRTC for a client, in a child process."""

import json
import os
import subprocess
import sys
import tempfile

import cukiln_core
import cukiln_worker
from cukiln_core.replies import Failure
from cukiln_core.requests import NvrtcRequest
from cukiln_core.values import canonical_json
from cukiln_worker.compilers.tileiras import Assembled
from cukiln_worker.compilers.toolkit import Toolkit


def run_nvrtc(toolkit: Toolkit, request: NvrtcRequest, in_place: bool = False) -> Assembled:
    """`in_place` is for a request that holds no files, and whose flags name the user's own."""
    ours = [os.path.dirname(package.__path__[0]) for package in (cukiln_core, cukiln_worker)]
    with tempfile.TemporaryDirectory(prefix="cukiln-") as folder:
        ran = subprocess.run(
            [sys.executable, "-S", "-P", "-m", f"{__package__}.program"],
            input=canonical_json({"toolkit": toolkit, "request": request.to_json()}),
            capture_output=True,
            cwd=None if in_place else folder,
            env=os.environ | {"PYTHONPATH": os.pathsep.join([*filter(None, sys.path), *ours])},
        )
    if ran.returncode != 0:
        raise Failure("nvrtc", ran.stderr.decode(errors="replace"), ran.returncode)
    line, _, cubin = ran.stdout.partition(b"\n")
    if "failure" in (said := json.loads(line)):
        raise Failure.from_json(said["failure"])
    return Assembled(cubin, said["log"], said["extras"].encode())

"""Runs NVRTC for a client, in a child process."""

import json
import os
import sys
import tempfile
from pathlib import Path

import cukiln_compilers
import cukiln_core
from cukiln_compilers.files import absolute, import_path
from cukiln_compilers.framework import IsCancelled
from cukiln_compilers.nvrtc.request import NvrtcRequest
from cukiln_compilers.processes import Assembled, run_process
from cukiln_compilers.toolkit import Toolkit
from cukiln_core.replies import Failure
from cukiln_core.values import canonical_json


def run_nvrtc(
    toolkit: Toolkit, request: NvrtcRequest, is_cancelled: IsCancelled | None
) -> Assembled:
    """Compiles a request with this machine's NVRTC.

    Raises Failure. The request's flags may name this machine's own files, by absolute paths.
    """
    ours = [os.path.dirname(package.__path__[0]) for package in (cukiln_compilers, cukiln_core)]
    python_path = os.pathsep.join([*map(absolute, filter(None, import_path())), *ours])
    with tempfile.TemporaryDirectory(prefix="cukiln-") as folder:
        job = Path(folder, "job")
        job.write_bytes(canonical_json({"toolkit": toolkit, "request": request.to_json()}))
        ran = run_process(
            [sys.executable, "-S", "-P", "-m", f"{__package__}.program", str(job)],
            is_cancelled=is_cancelled,
            cwd=folder,
            env=os.environ | {"PYTHONPATH": python_path},
        )
    if ran.returncode != 0:
        raise Failure("nvrtc", ran.stderr.decode(errors="replace"), ran.returncode)
    line, _, cubin = ran.stdout.partition(b"\n")
    if "failure" in (said := json.loads(line)):
        raise Failure.from_json(said["failure"])
    return Assembled(cubin, said["log"], said["extras"].encode())

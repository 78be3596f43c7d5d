"""Runs NVRTC for a client, in a child process."""

import json
import os
import sys
import tempfile
from pathlib import Path

import cukiln_core
import cukiln_worker
from cukiln_core.replies import Failure
from cukiln_core.requests import NvrtcRequest
from cukiln_core.values import canonical_json
from cukiln_worker.compilers.files import absolute
from cukiln_worker.compilers.processes import IsCancelled, run_process
from cukiln_worker.compilers.tileiras import Assembled
from cukiln_worker.compilers.toolkit import Toolkit


def run_nvrtc(
    toolkit: Toolkit, request: NvrtcRequest, is_cancelled: IsCancelled | None
) -> Assembled:
    """The request's flags may name this machine's own files, by absolute paths."""
    ours = [os.path.dirname(package.__path__[0]) for package in (cukiln_core, cukiln_worker)]
    python_path = os.pathsep.join([*map(absolute, filter(None, sys.path)), *ours])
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

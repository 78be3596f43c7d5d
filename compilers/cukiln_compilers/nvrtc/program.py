"""Calls NVRTC in this process, which must be a child made for the purpose.

The library reads the working directory, and a program may have loaded another of the same name.
Run as a module, it takes the path of one job and writes one frame.
"""

import ctypes
import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from cukiln_compilers.nvrtc.flags import TILE_KERNELS_REFUSED, enables_tiles
from cukiln_compilers.nvrtc.install import include_flags
from cukiln_compilers.nvrtc.request import NvrtcRequest
from cukiln_compilers.nvrtc.tree import TREE_FOLDER, WORKING_FOLDER
from cukiln_compilers.toolkit import Toolkit
from cukiln_compilers.variables import NVRTC_OVERRIDES
from cukiln_core.mode import debug_info_of
from cukiln_core.replies import Failure, frame
from cukiln_core.values import Json, canonical_json

# Debug info holds absolute paths. This one is the same for every job, and gdb reads it as its own.
_HERE = "/proc/self/cwd/"
# NVRTC puts this in the Tile IR of a source that has no tile kernel.
_NO_TILE_KERNEL = b"$dummy_kernel"


def load(toolkit: Toolkit) -> Any:
    """Loads the very files that were identified, so that no search finds others."""
    os.environ.update(NVRTC_OVERRIDES)
    for library in reversed(toolkit.files):
        ctypes.CDLL(library, os.RTLD_GLOBAL)
    from cuda.bindings import nvrtc

    nvrtc.nvrtcVersion()
    return nvrtc


def compile_request(toolkit: Toolkit, request: NvrtcRequest) -> tuple[Json, bytes]:
    """Gives the log and other texts, and the cubin. It must start in an empty folder."""
    nvrtc = load(toolkit)
    os.makedirs(WORKING_FOLDER)
    os.chdir(WORKING_FOLDER)
    here = "" if debug_info_of(request.assembly.mode) == "none" else _HERE
    for folder in request.include_folders:
        Path(TREE_FOLDER, folder).mkdir(parents=True, exist_ok=True)
    for name, text in request.files.items():
        Path(TREE_FOLDER, name).parent.mkdir(parents=True, exist_ok=True)
        Path(TREE_FOLDER, name).write_bytes(text.encode("latin-1"))
    headers = {
        name.encode(): (f"#line 1 {json.dumps(here + name)}\n{text}" if here else text).encode()
        for name, text in request.headers.items()
    }
    flags = [f"--include-path={here}{TREE_FOLDER}/{folder}" for folder in request.include_folders]
    flags += request.flags + include_flags(toolkit)

    _, program = nvrtc.nvrtcCreateProgram(
        request.source.encode(),
        f"{here}kernel.cu".encode(),
        len(headers),
        list(headers.values()),
        list(headers),
    )
    for expression in request.name_expressions:
        nvrtc.nvrtcAddNameExpression(program, expression.encode())
    [status] = nvrtc.nvrtcCompileProgram(program, len(flags), list(map(os.fsencode, flags)))
    log = _text(_output(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog))
    log = log.replace(_HERE, "")
    if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise Failure("nvrtc", log or status.name, int(status))
    if enables_tiles(flags):
        tile_ir = _output(program, nvrtc.nvrtcGetTileIRSize, nvrtc.nvrtcGetTileIR)
        if tile_ir and _NO_TILE_KERNEL not in tile_ir:
            raise Failure("nvrtc", TILE_KERNELS_REFUSED)
    extras = {
        "ptx": _text(_output(program, nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX)),
        "lowered_names": {
            expression: nvrtc.nvrtcGetLoweredName(program, expression.encode())[1].decode()
            for expression in request.name_expressions
        },
    }
    cubin = _output(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)
    return {"log": log, "extras": canonical_json(extras).decode()}, cubin


def _output(program: Any, size_of: Callable[..., Any], fill: Callable[..., Any]) -> bytes:
    buffer = bytearray(size_of(program)[1] or 0)
    if buffer:
        fill(program, buffer)
    return bytes(buffer)


def _text(terminated: bytes) -> str:
    return terminated.rstrip(b"\0").decode(errors="replace")


if __name__ == "__main__":
    _job = json.loads(Path(sys.argv[1]).read_bytes())
    try:
        _said = compile_request(Toolkit(*_job["toolkit"]), NvrtcRequest.from_json(_job["request"]))
        sys.stdout.buffer.write(frame(*_said))
    except Failure as _failure:
        sys.stdout.buffer.write(frame({"failure": _failure.to_json()}))

"""Makes the request that a client would send for another target, mode or compiler."""

from fastapi import HTTPException

from cukiln_core.mode import MODES, debug_info_of
from cukiln_core.requests import NvrtcRequest, Request, SourceRequest
from cukiln_core.toolchains import ANY, Toolchain, choose_toolchain
from cukiln_server.schemas import Replay


def replayed(request: Request, changes: Replay, offered: list[Toolchain]) -> Request:
    """Raises HTTPException where the record does not hold enough to say."""
    if changes.target not in (None, request.assembly.target):
        if not isinstance(request, SourceRequest):
            raise HTTPException(422, "only a request by the source route can change its target")
        request = request._replace(assembly=request.assembly._replace(target=changes.target or ""))
    if changes.mode and MODES[changes.mode] != request.assembly.mode:
        request = _in_mode(request, changes.mode)
    return _for_newest(request, offered) if changes.new_toolchain else request


def _in_mode(request: Request, name: str) -> Request:
    mode = MODES[name]
    had_lines, wants_lines = (debug_info_of(m) != "none" for m in (request.assembly.mode, mode))
    if isinstance(request, NvrtcRequest):
        if name not in ("O3", "O3+line", "debug"):
            raise HTTPException(422, f"NVRTC has no mode {name}")
    elif isinstance(request, SourceRequest) and request.locations:
        if not (wants_lines or request.checks):
            request = request._replace(locations=None)
    elif had_lines != wants_lines:
        raise HTTPException(422, f"it was recorded {'with' if had_lines else 'without'} line info")
    return request._replace(assembly=request.assembly._replace(mode=mode))


def _for_newest(request: Request, offered: list[Toolchain]) -> Request:
    is_nvrtc = isinstance(request, NvrtcRequest)
    frontend = request.frontend if isinstance(request, SourceRequest) else None
    if not (newest := choose_toolchain(offered, frontend, ANY, ANY if is_nvrtc else None)):
        raise HTTPException(503, "no worker that fits has joined")
    if isinstance(request, SourceRequest) and newest.frontend:
        request = request._replace(
            frontend=newest.frontend,
            python=newest.python,
            bytecode_version=newest.bytecode_version,
        )
    compiler = str(newest.nvrtc if is_nvrtc else newest.assembler)
    return request._replace(assembly=request.assembly._replace(assembler=compiler))

"""One CUDA C++ compile."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from cukiln._compile.boundary import Boundary
from cukiln._compile.pipeline import RunHere, SlowPath, following_the_server
from cukiln._compile.served import Served
from cukiln._compile.session import Session
from cukiln._compile.toolchains import Selection, Selector
from cukiln._jit_variables import options_from_environment
from cukiln._lookups import Fault
from cukiln._options import CompileOptions
from cukiln._result import CompileResult, result_of
from cukiln_compilers.nvrtc.compiler import NVRTC
from cukiln_compilers.nvrtc.flags import TILE_KERNELS_REFUSED, Flags, enables_tiles, parse_flags
from cukiln_compilers.nvrtc.includes import gather
from cukiln_compilers.nvrtc.install import find_nvrtc
from cukiln_compilers.nvrtc.local import run_nvrtc
from cukiln_compilers.nvrtc.options import NvrtcOptions, check_mode
from cukiln_compilers.nvrtc.request import NvrtcRequest
from cukiln_compilers.nvrtc.toolkit_includes import Index, index_toolkit
from cukiln_compilers.nvrtc.tree import Unshareable
from cukiln_core.errors import ConfigurationError, NvrtcError
from cukiln_core.mode import Optimized
from cukiln_core.reasons import Reason
from cukiln_core.replies import Failure
from cukiln_core.requests import Assembly
from cukiln_core.values import has_surrogates


def compile_nvrtc(
    boundary: Boundary,
    source: str,
    given: NvrtcOptions | None,
    headers: Mapping[str, str] | None,
    name_expressions: Sequence[str],
    options: CompileOptions,
) -> CompileResult:
    given, headers = NvrtcOptions() if given is None else given, dict(headers or {})
    if not isinstance(given, NvrtcOptions) or isinstance(name_expressions, str):
        raise TypeError("expected a cukiln.NvrtcOptions, and a list of name expressions")
    _check_texts(source, headers, [*name_expressions, *given.extra])
    if has_surrogates([source, headers, *name_expressions]):
        raise ConfigurationError(
            "the source, a header or a name holds a surrogate, which is not text"
        )
    # NVRTC takes a byte order mark for a stray token.
    source = source.removeprefix("\ufeff")
    headers = {name: text.removeprefix("\ufeff") for name, text in headers.items()}
    if options._hints:
        raise ConfigurationError("hints are for cuTile kernels; NVRTC cannot honour them")
    options = options._then(options_from_environment())
    mode = options._mode_over(Optimized(3, False))
    check_mode(mode, bool(options._memcheck), given.extra)

    assembly, names = Assembly("", given.arch or "", mode, False), [*name_expressions]
    as_given = NvrtcRequest(assembly, source, given.std, [*given.extra], headers, names, [], {}, "")

    def through_the_cache(session: Session) -> Served:
        return following_the_server(lambda: _serve(session, as_given))

    def directly() -> Served:
        if not (toolkit := find_nvrtc()):
            raise FileNotFoundError("this machine has no NVRTC")
        request = _in_place(as_given, parse_flags(as_given.extra))
        return Served.by_stock(assembly, Reason.INTERNAL_ERROR, *run_nvrtc(toolkit, request, None))

    try:
        served = boundary.count(boundary.run(through_the_cache, directly))
    except Failure as failure:
        raise NvrtcError(failure.log) from None
    extras = json.loads(served.cached.cubin.extras)
    return replace(result_of(served), route="nvrtc", **extras)


def _serve(session: Session, as_given: NvrtcRequest) -> Served:
    pipeline, flags = session.pipeline, parse_flags(as_given.extra)
    selection = as_selected = pipeline.select(Selector(NVRTC))
    as_given = as_given._replace(assembly=as_given.assembly._replace(assembler=selection.identity))

    def in_place(why: str) -> Served:
        request = _in_place(as_given, flags)
        return pipeline.compile_unshared(
            request, selection, _running(request), SlowPath(Reason.OWN_FILES, why)
        )

    def includes() -> Index:
        nonlocal selection
        if not isinstance(index := toolkit_includes(session, as_selected), Fault):
            return index
        if index.reason is not Reason.REFUSED:  # as it is by a farm of release 1
            # The request may lack a file, so only an entry that a bundle has brought may serve.
            selection = selection._replace(server=index)
        return {}

    try:
        folders, files, reads_the_clock = gather(as_given.source, as_given.headers, flags, includes)
    except Unshareable as obstacle:
        return in_place(str(obstacle))
    request = as_given._replace(extra=flags.others, include_folders=folders, files=files)
    if has_surrogates([request.extra, folders, *files]):
        return in_place("the name of a file is not UTF-8")
    _refuse_tile_kernels(request)
    if reads_the_clock:
        request = request._replace(nonce=os.urandom(16).hex())
    try:
        served = pipeline.serve(request, selection, _running(request))
    except Failure:
        if not (selection.own and folders):
            raise
    else:
        return served.because(Reason.CLOCK if reads_the_clock else None)
    return in_place("it failed, and the log must have the real paths")


def toolkit_includes(session: Session, selection: Selection) -> Index | Fault:
    topic = "toolkit includes", selection.identity
    if (index := session.cache.metadata(*topic)) is None:
        if selection.own:
            index = index_toolkit(selection.own.toolkit)
        else:
            path = f"/v1/toolkit-includes/{selection.identity}"
            index = session.remote.ask(lambda api: dict(api.call(path)), not session.remote.outage)
        if isinstance(index, Fault):
            return index
        session.cache.set_metadata(index, *topic)
    return dict(index)


def _in_place(as_given: NvrtcRequest, flags: Flags) -> NvrtcRequest:
    """It carries no file, and searches the real folders in the same order as a shared one."""
    folders = [f"--include-path={folder}" for folder in flags.folders]
    return as_given._replace(extra=folders + flags.others)


def _running(request: NvrtcRequest) -> RunHere:
    return lambda toolkit, is_cancelled: run_nvrtc(toolkit, request, is_cancelled)


def _refuse_tile_kernels(request: NvrtcRequest) -> None:
    """NVRTC's output has the last word, but release 1 stored such results without their kernels."""
    if enables_tiles(request.extra) and re.search(
        r"^\s*(extern \S+\s+)?__tile_global__", request.source, re.M
    ):
        raise NvrtcError(TILE_KERNELS_REFUSED)


def _check_texts(source: object, headers: dict[str, str], others: list[str]) -> None:
    texts = [("the source", source), *((f"the header {name!r}", t) for name, t in headers.items())]
    for what, text in (*texts, *((repr(text), text) for text in (*headers, *others))):
        if not isinstance(text, str):
            raise TypeError(f"{what} must be a str, not {type(text).__name__}")
        if (at := text.find("\0")) >= 0:
            line = text.count("\n", 0, at) + 1
            raise ConfigurationError(
                f"{what} has a NUL byte on line {line}; NVRTC would stop there"
            )

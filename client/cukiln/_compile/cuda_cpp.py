"""One CUDA C++ compile."""

import contextlib
import functools
import json
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from cukiln._compile.boundary import Boundary
from cukiln._compile.pipeline import RunHere, SlowPath, following_the_server
from cukiln._compile.selection import Selection, Selector
from cukiln._compile.served import Served
from cukiln._compile.session import Session
from cukiln._jit_variables import MODE_VARIABLES, options_from_environment
from cukiln._lookups import Fault
from cukiln._options import CompileOptions
from cukiln._result import CompileResult, result_of
from cukiln._run_log import Work
from cukiln_compilers.compiler import with_assembly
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
        session.working_set.recognize(as_given.kernel, assembly.target, mode)

        def in_a_bundle(selection: Selection) -> list[NvrtcRequest | None]:
            # What a bundle holds must not wait for a server's index.
            index = functools.partial(toolkit_includes, session, selection, may_ask=False)
            with contextlib.suppress(Unshareable):
                return [*_requests(as_given, selection, lambda: _if_known(index()))]
            return []

        if hit := session.pipeline.from_bundles(Selector(NVRTC), in_a_bundle):
            return Served(hit.cached, hit.outcome)
        return following_the_server(lambda _: _serve(session, as_given))

    def directly() -> Served:
        if not (toolkit := find_nvrtc()):
            raise FileNotFoundError("this machine has no NVRTC")
        request = _in_place(as_given, parse_flags(as_given.extra))
        return Served.by_stock(assembly, Reason.INTERNAL_ERROR, *run_nvrtc(toolkit, request, None))

    try:
        work = Work.begin(as_given.kernel, as_given.route)
        served = boundary.count(boundary.run(through_the_cache, directly), work)
    except Failure as failure:
        raise NvrtcError(failure.log) from None
    extras = json.loads(served.cached.final.outputs["extras"])
    return replace(result_of(served), route="nvrtc", **extras)


def _serve(session: Session, as_given: NvrtcRequest) -> Served:
    pipeline = session.pipeline
    selection = as_selected = pipeline.select(Selector(NVRTC, mode_variables=MODE_VARIABLES))

    def includes() -> Index | None:
        nonlocal selection
        if not isinstance(index := toolkit_includes(session, as_selected), Fault):
            return index
        if index.reason is not Reason.REFUSED:  # as it is by a farm of release 1
            selection = selection._replace(server=index)
        return None

    try:
        request, older = _requests(as_given, selection, includes)
        try:
            served = pipeline.serve(request, selection, _running(request), older=older)
        except Failure:
            if selection.own and request.include_folders:
                raise Unshareable("it failed, and the log must have the real paths") from None
            raise
        return served.because(Reason.CLOCK if request.nonce else None)
    except Unshareable as obstacle:
        why = SlowPath(Reason.OWN_FILES, str(obstacle))
    request = _in_place(
        with_assembly(as_given, compiler=selection.identity), parse_flags(as_given.extra)
    )
    return pipeline.compile_unshared(request, selection, _running(request), why)


def _requests(
    as_given: NvrtcRequest, selection: Selection, includes: Callable[[], Index | None]
) -> tuple[NvrtcRequest, NvrtcRequest | None]:
    """Today's, and release 1's if that is another. Raises Unshareable."""
    flags = parse_flags(as_given.extra)
    copy, older, reads_the_clock = gather(as_given.source, as_given.headers, flags, includes)
    if has_surrogates([flags.others, copy.include_folders, *copy.files]):
        raise Unshareable("the name of a file is not UTF-8")
    nonce = os.urandom(16).hex() if reads_the_clock else ""
    request = with_assembly(as_given, compiler=selection.identity)
    request = request._replace(extra=flags.others, nonce=nonce, **copy._asdict())
    _refuse_tile_kernels(request)
    return request, older and request._replace(**older._asdict())


def _if_known(index: Index | Fault) -> Index | None:
    return None if isinstance(index, Fault) else index


def toolkit_includes(session: Session, selection: Selection, may_ask: bool = True) -> Index | Fault:
    topic, is_new = ("toolkit includes", selection.identity), True
    if (index := session.cache.metadata(*topic)) is None:
        if selection.own:
            index = index_toolkit(selection.own.toolkit)
        elif (bundled := session.cache.bundled_toolkit_includes(selection.identity)) is not None:
            index, is_new = bundled, False  # an image's cache may be read-only
        elif not may_ask:
            return Fault(Reason.NO_SERVER, "the bundle does not say what the toolkit includes")
        else:
            path = f"/v1/toolkit-includes/{selection.identity}"
            index = session.remote.ask(lambda api: dict(api.call(path)), not session.remote.outage)
        if isinstance(index, Fault):
            return index
        if is_new:
            session.cache.set_metadata(index, *topic)
    if session.pipeline.recorder:
        session.pipeline.recorder.add_toolkit_includes(selection.identity, index)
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

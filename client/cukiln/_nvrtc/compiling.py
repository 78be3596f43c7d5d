"""One CUDA C++ compile."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace

from cukiln._attempt import Attempt, Served
from cukiln._jit_variables import options_from_environment
from cukiln._nvrtc.includes import Unshareable, gather
from cukiln._nvrtc.options import NvrtcOptions, check_mode
from cukiln._options import CompileOptions
from cukiln._result import CompileResult, result_of
from cukiln._session import Session, following_the_farm
from cukiln._toolchains import Wish
from cukiln_core.errors import ConfigurationError, NvrtcError
from cukiln_core.mode import Optimized
from cukiln_core.reasons import Reason
from cukiln_core.replies import Failure
from cukiln_core.requests import Assembly, NvrtcRequest
from cukiln_worker.compilers.nvrtc.local import run_nvrtc


def compile_nvrtc(
    session: Session,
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
    # NVRTC takes a byte order mark for a stray token.
    source = source.removeprefix("\ufeff")
    headers = {name: text.removeprefix("\ufeff") for name, text in headers.items()}
    if options._hints:
        raise ConfigurationError("hints are for cuTile kernels; NVRTC cannot honour them")
    options = options._then(options_from_environment())
    mode = options._mode_over(Optimized(3, False))
    check_mode(mode, bool(options._memcheck), given.extra)

    def run() -> CompileResult:
        attempt = session.attempt(Wish("nvrtc"))
        assembly = Assembly(attempt.compiler_identity(), given.arch or "", mode, False)
        as_given = NvrtcRequest(
            assembly, source, given.std, [*given.extra], headers, [*name_expressions], [], {}, ""
        )
        try:
            served = attempt.conclude(_serve(as_given, attempt))
        except Failure as failure:
            raise NvrtcError(failure.log) from None
        extras = json.loads(served.answer.cubin.extras)
        return replace(result_of(served), route="nvrtc", **extras)

    return following_the_farm(run, run)


def _serve(as_given: NvrtcRequest, attempt: Attempt) -> Served:
    def in_place() -> Served:
        return attempt.finish_uncached(
            as_given, lambda toolkit: run_nvrtc(toolkit, as_given, True), Reason.OWN_FILES
        )

    try:
        texts = [as_given.source, *as_given.headers.values()]
        flags, folders, files, reads_the_clock = gather(texts, as_given.headers, as_given.extra)
    except (Unshareable, OSError):
        return in_place()
    request = as_given._replace(extra=flags, include_folders=folders, files=files)
    if reads_the_clock:
        request, attempt.reason = request._replace(nonce=os.urandom(16).hex()), Reason.CLOCK
    try:
        return attempt.finish(request, lambda toolkit: run_nvrtc(toolkit, request))
    except Failure:
        if not (attempt.own and folders):
            raise
    return in_place()  # for a log with the user's own paths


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

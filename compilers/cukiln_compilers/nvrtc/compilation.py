"""One CUDA C++ compile."""

import os
import re
from collections.abc import Mapping, Sequence

from cukiln_compilers.compiler import with_assembly
from cukiln_compilers.framework import (
    Cache,
    Compilation,
    IsCancelled,
    Made,
    Selection,
    Selector,
    Served,
    Work,
)
from cukiln_compilers.nvrtc import NvrtcReason
from cukiln_compilers.nvrtc.compiler import NVRTC
from cukiln_compilers.nvrtc.flags import TILE_KERNELS_REFUSED, enables_tiles, parse_flags
from cukiln_compilers.nvrtc.includes import gather
from cukiln_compilers.nvrtc.install import find_nvrtc
from cukiln_compilers.nvrtc.local import run_nvrtc
from cukiln_compilers.nvrtc.options import NvrtcOptions, check_mode
from cukiln_compilers.nvrtc.request import NvrtcRequest
from cukiln_compilers.options import MODE_VARIABLES, CompileOptions, options_from_environment
from cukiln_compilers.toolkit import Toolkit
from cukiln_core.errors import CannotCache, ConfigurationError, Error, NvrtcError, Reason
from cukiln_core.mode import Optimized
from cukiln_core.replies import Failure
from cukiln_core.requests import Assembly, Label, Request
from cukiln_core.values import has_surrogates


def compile_nvrtc(
    cache: Cache,
    source: str,
    given: NvrtcOptions | None,
    headers: Mapping[str, str] | None,
    name_expressions: Sequence[str],
    options: CompileOptions,
) -> Served:
    """Compiles CUDA C++ through the cache. Raises NvrtcError with the log."""
    as_given = _validated(source, given, dict(headers or {}), name_expressions, options)

    def directly() -> Served:
        if not (toolkit := find_nvrtc()):
            raise FileNotFoundError("this machine has no NVRTC")
        made = run_nvrtc(toolkit, _in_place(as_given), None).made
        return Served.by_stock(Reason.INTERNAL_ERROR, as_given.assembly, made)

    work = Work.begin(as_given.kernel, as_given.route)
    try:
        return cache.count(cache.guard(_NvrtcCompilation(cache, as_given).result, directly), work)
    except (Error, Failure) as error:
        cache.count_failure(work, as_given.assembly, error)
        if isinstance(error, Failure):
            raise NvrtcError(error.log) from None
        raise


class _NvrtcCompilation(Compilation):
    selector = Selector(NVRTC, mode_variables=MODE_VARIABLES)

    def __init__(self, cache: Cache, as_given: NvrtcRequest) -> None:
        self._cache, self._as_given = cache, as_given
        self.label = Label(as_given.kernel, as_given.assembly.target, as_given.assembly.mode)
        self._project_request: NvrtcRequest | None = None
        self._reads_the_clock = self._can_run_in_place = self._has_failed = False

    def result(self) -> Served:
        try:
            served = self._cache.serve(self)
        except Failure:
            if not self._can_run_in_place:
                raise
            self._has_failed = True
            return self._cache.serve(self)
        return served.because(NvrtcReason.CLOCK if self._reads_the_clock else None)

    def request(self, selection: Selection) -> NvrtcRequest:
        """Makes a request that carries a copy of every file that NVRTC may include."""
        if self._has_failed:
            raise CannotCache(NvrtcReason.OWN_FILES, "it failed, and the log must have real paths")
        as_given, flags = self._as_given, parse_flags(self._as_given.extra)
        copy, project_copy, self._reads_the_clock = gather(
            as_given.source,
            as_given.headers,
            flags,
            lambda: self._cache.toolkit_includes(selection),
        )
        if has_surrogates([flags.others, copy.include_folders, *copy.files]):
            raise CannotCache(NvrtcReason.OWN_FILES, "the name of a file is not UTF-8")
        nonce = os.urandom(16).hex() if self._reads_the_clock else ""
        request = with_assembly(as_given, compiler=selection.identity)
        request = request._replace(extra=flags.others, nonce=nonce, **copy._asdict())
        _refuse_tile_kernels(request)
        self._project_request = project_copy and request._replace(**project_copy._asdict())
        self._can_run_in_place = bool(selection.own and request.include_folders)
        return request

    def uncached_request(self, selection: Selection) -> NvrtcRequest:
        self._can_run_in_place = False
        return _in_place(with_assembly(self._as_given, compiler=selection.identity))

    def project_request(self, request: Request) -> NvrtcRequest | None:
        return self._project_request

    def run(
        self, toolkit: Toolkit, request: NvrtcRequest, is_cancelled: IsCancelled | None
    ) -> Made:
        return run_nvrtc(toolkit, request, is_cancelled).made


def _validated(
    source: str,
    given: NvrtcOptions | None,
    headers: dict[str, str],
    name_expressions: Sequence[str],
    options: CompileOptions,
) -> NvrtcRequest:
    """Gives a request that names no NVRTC, and carries no file yet."""
    given = NvrtcOptions() if given is None else given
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
    return NvrtcRequest(assembly, source, given.std, [*given.extra], headers, names, [], {}, "")


def _in_place(as_given: NvrtcRequest) -> NvrtcRequest:
    """Gives a request that carries no file, and searches the real folders in the same order."""
    flags = parse_flags(as_given.extra)
    folders = [f"--include-path={folder}" for folder in flags.folders]
    return as_given._replace(extra=folders + flags.others)


def _refuse_tile_kernels(request: NvrtcRequest) -> None:
    """Raises NvrtcError if the source plainly has a tile kernel.

    NVRTC's output has the last word, but a stored entry may lack its tile kernels.
    """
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

"""Finds a Triton kernel by all that its frontend would read, so that the frontend need not run."""

import contextlib
import sys
from typing import Any

import triton

from cukiln_compilers.compiler import with_assembly
from cukiln_compilers.framework import Cache, Query, Selection
from cukiln_compilers.triton import TritonReason
from cukiln_compilers.triton.capture import BackEnd, FileNamer
from cukiln_compilers.triton.frontend import current_frontend, digest_of
from cukiln_compilers.triton.reach import Reach
from cukiln_compilers.triton.request import ALL_STAGES, TritonRequest, TritonSourceRequest
from cukiln_core.errors import CannotCache
from cukiln_core.requests import Label

_MEMBERS_OF_A_SOURCE = {"attrs", "constants", "ext", "fn", "language", "name", "signature"}


class SourceQuery(Query):
    def __init__(self, cache: Cache, back_end: BackEnd, source: Any) -> None:
        """Raises CannotCache unless a key can hold all that the frontend would read."""
        self._cache, self.back_end, self._source = cache, back_end, source
        self.selector, self.files = (
            back_end.selector,
            FileNamer(cache.file_names(), back_end.capability),
        )
        self._captured = captured = self._capture()
        self.label = Label(captured.kernel, captured.assembly.target, captured.assembly.mode)
        self.entry = cache.frontend_entry(self)

    def request(self, selection: Selection) -> TritonSourceRequest:
        return with_assembly(self._captured, compiler=self.back_end.identity_in(selection))

    def has_foreseen(self, made: TritonRequest) -> bool:
        """Says whether the frontend read only what is in our request, when it `made` this."""
        captured, has_new_files = self._captured, self.files.count > self._named_files
        with contextlib.suppress(CannotCache):
            is_same = made == captured.with_ir(made.ir, made.files) and self._capture() == captured
            return is_same and not has_new_files
        return False

    def _capture(self) -> TritonSourceRequest:
        source, back_end, knobs = self._source, self.back_end, triton.knobs
        if (
            type(source) is not triton.compiler.ASTSource
            or vars(source).keys() != _MEMBERS_OF_A_SOURCE
        ):
            raise CannotCache(TritonReason.UNPROVEN_SOURCE, f"it is a {type(source).__name__}")
        if (frontend := current_frontend()).patch:
            raise CannotCache(TritonReason.UNPROVEN_SOURCE, f"{frontend.patch} is patched")
        if "Layout" in str([*source.signature.values()]):  # Triton evaluates it as Python
            raise CannotCache(
                TritonReason.UNPROVEN_SOURCE, "an argument has one of Gluon's layouts"
            )
        if not back_end.can_key_ptxas:
            raise CannotCache(TritonReason.UNPROVEN_SOURCE, "its ptxas is a script")
        reach = Reach(frontend, self.files.name, self._cache.memo)
        reached = [reach.line("kernel", source.fn)]
        arguments = [reach.line(name, kind) for name, kind in source.signature.items()]
        for title, by_path in (("value", source.constants), ("attributes", source.attrs)):
            arguments += (reach.line(f"{title} of {at}", each) for at, each in by_path.items())
        reached += reach.functions()
        settings = (
            *(sys.implementation.cache_tag, sys.flags.optimize, knobs.runtime.interpret),
            *(knobs.language.fp32_default, knobs.compilation.allow_non_constexpr_globals),
        )
        digest = digest_of([frontend.digest, settings, [*map(self.files.name, frontend.files)]])
        self._named_files = self.files.count
        lowering = ALL_STAGES, back_end.options, back_end.variables, back_end.own_files
        return TritonSourceRequest(
            back_end.assembly,
            source.name[:200],
            *lowering,
            digest,
            arguments,
            reached,
            self.files.real(),
        )

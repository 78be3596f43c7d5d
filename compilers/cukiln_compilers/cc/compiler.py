"""nvcc, gcc and clang as one Compiler, which only clients run."""

import hashlib
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from cukiln_compilers.cc import CcReason
from cukiln_compilers.cc.request import OUTPUTS, ROUTE, CcRequest
from cukiln_compilers.compiler import UnchangeableCompiler, check_outputs
from cukiln_core.entries import Entry, OutputEntry
from cukiln_core.errors import ConfigurationError
from cukiln_core.requests import Key, key_of
from cukiln_core.toolchains import Toolchain

if TYPE_CHECKING:
    from cukiln_compilers.diagnosis import Diagnosis, Farm
    from cukiln_compilers.differences import Difference


class Cc(UnchangeableCompiler[CcRequest]):
    stage, route, program = "cc", ROUTE, "nvcc, gcc or clang"
    request_type = CcRequest
    schema = f"{__package__}.schema:CcBody"
    name_in_misses = "compiler"
    why_unchangeable = "a call of nvcc, gcc or clang has its own compiler and flags"
    takes_timeout = False
    is_checked_by_client = True
    reasons = CcReason
    reasons_outside_hit_rate = frozenset(CcReason)
    reasons_without_upload = (CcReason.NOT_UPLOADED,)

    def diagnose_workers(self, farm: "Farm") -> "Iterator[Diagnosis]":
        from cukiln_compilers.cc.doctor import diagnose

        yield diagnose(farm)

    def objection_to_bundle(self, toolchains: Sequence[Toolchain]) -> str | None:
        from cukiln_compilers.cc.doctor import usual_identities

        theirs = {each.compilers.get(self.stage) for each in toolchains}
        is_ours = any(identity in theirs for identity in usual_identities())
        return None if is_ours else f"another {self.program} than those on PATH"

    def check_upload(self, request: CcRequest, entry: Entry) -> None:
        assert isinstance(entry, OutputEntry)
        check_outputs(entry, OUTPUTS[:1] if request.piece else OUTPUTS)
        if request.piece and hashlib.sha256(entry.main_output).hexdigest() != request.piece:
            raise ConfigurationError("the piece does not have its digest")

    def is_piece(self, request: CcRequest) -> bool:
        return bool(request.piece)

    def keys_of_pieces(self, request: CcRequest, entry: OutputEntry) -> list[Key]:
        digests = entry.outputs.get("pieces", b"").decode(errors="replace").split()
        return [key_of(request.for_piece(digest)) for digest in digests]

    def facts(self, request: CcRequest) -> dict[str, str]:
        from cukiln_compilers.cc.roots import shown

        if request.piece:
            return {"Options": "(a piece of a large output)"}
        return {"Options": " ".join(map(shown, request.arguments))}

    def sources(self, request: CcRequest) -> dict[str, str]:
        return {"Arguments": "\n".join(request.arguments)}

    def differences(self, old: CcRequest, new: CcRequest) -> "list[Difference]":
        from cukiln_compilers.cc.differences import of_cc_requests

        return [*of_cc_requests(old, new)]


COMPILER = CC = Cc()

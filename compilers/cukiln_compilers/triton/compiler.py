"""Triton's back end and its frontend as Compilers."""

import importlib
import os
import re
import sys
import tempfile
import traceback
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from typing import TYPE_CHECKING

from cukiln_compilers.compiler import (
    Allowance,
    Change,
    ClientCompiler,
    Compiler,
    Installation,
    Output,
    check_cubin_entry,
    cubin_entry,
)
from cukiln_compilers.toolkit import Toolkit
from cukiln_compilers.triton import TritonReason
from cukiln_compilers.triton.install import LIBRARY_SYMBOLS, find_triton, triton_at
from cukiln_compilers.triton.request import ALL_STAGES, TritonRequest, TritonSourceRequest
from cukiln_core.entries import Entry, IntermediateEntry, OutputEntry
from cukiln_core.errors import CacheError, ConfigurationError, Reason
from cukiln_core.mode import CodegenMode, Debug
from cukiln_core.replies import Failure
from cukiln_core.toolchains import Toolchain
from cukiln_core.values import Json

if TYPE_CHECKING:
    from cukiln_compilers.diagnosis import Diagnosis, Farm
    from cukiln_compilers.differences import Difference

_LOWERING = f"{__package__}.lowering"
_IMPORT_SECONDS = 120
_CONTROL = "module { tt.func public @control() { tt.return } }"
# From this architecture on, ptxas may give different cubins for one file.
_FIRST_UNREPEATABLE = 100
_REASONS_THAT_MAY_HIT = {TritonReason.UNPROVEN_SOURCE, TritonReason.OWN_PTXAS}
_TEXT_DETAILS = {"source_hash", "tritons_key"}  # of a frontend's entry
_OWN_MODE = "Triton takes its mode from its own variables"
_OWN_RELEASE = "Triton's IR is for the release that wrote it"


def _is_only_ptx(request: TritonRequest) -> bool:
    return "cubin" not in request.stages


class Triton(Compiler[TritonRequest]):
    stage, route, program = "triton", "triton", "Triton"
    request_type = TritonRequest
    schema = f"{__package__}.schema:TritonBody"
    packages = ("triton",)
    wheel_root = ""
    takes_timeout = False
    is_optional = True
    library_symbols = LIBRARY_SYMBOLS
    reasons = TritonReason
    reasons_outside_hit_rate = frozenset(TritonReason) - _REASONS_THAT_MAY_HIT
    reasons_without_upload = (TritonReason.OWN_PTXAS, TritonReason.OWN_LIBRARY)
    is_quick_to_fingerprint = False
    is_slow_to_prepare = True

    def find(self) -> Toolkit | None:
        return find_triton()

    def find_in(self, root: str) -> Toolkit | None:
        return triton_at(os.path.join(root, "triton"))

    def inspect(self, toolkit: Toolkit) -> Installation:
        """Imports it elsewhere, since it may be built for another Python. That also compiles it."""
        import subprocess

        code = f"import sys; sys.path.insert(0, sys.argv[1]); import {_LOWERING}"
        code += f"; {_LOWERING}.require_unpatched()"
        command = [sys.executable, "-P", "-c", code, os.path.dirname(toolkit.program)]
        environment = toolkit.environment() | {"TRITON_BACKENDS_IN_TREE": "1"}
        try:
            ran = subprocess.run(
                command, env=environment, capture_output=True, timeout=_IMPORT_SECONDS
            )
        except subprocess.TimeoutExpired:
            raise Failure(self.stage, f"importing it took over {_IMPORT_SECONDS} s") from None
        if ran.returncode:
            last_line = ran.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            raise Failure(self.stage, last_line or f"importing it gave status {ran.returncode}")
        return Installation(toolkit.identity())

    def queue(self, request: TritonRequest) -> str:
        return "cukiln-triton-on-no-worker" if request.own_files else super().queue(request)

    def require_workers(self, request: TritonRequest, offered: Sequence[Toolchain]) -> None:
        if request.own_files:
            raise CacheError(Reason.NO_WORKER, "no worker has this machine's ptxas or libraries")
        super().require_workers(request, offered)

    def diagnose_workers(self, farm: "Farm") -> "Iterator[Diagnosis]":
        from cukiln_compilers.triton.doctor import diagnose_workers

        if find_spec("triton"):
            yield diagnose_workers(farm, self.stage, self.packages)

    def prepare(self, toolkit: Toolkit) -> Allowance:
        os.environ["TRITON_BACKENDS_IN_TREE"] = "1"  # not those that other packages declare
        sys.path.insert(0, os.path.dirname(toolkit.program))
        importlib.import_module(_LOWERING)
        from triton import knobs

        _ = knobs.nvidia.ptxas, knobs.nvidia.ptxas_blackwell  # Triton asks each its version, once
        return Allowance([toolkit.program], starts_programs=True)

    def run(self, toolkit: Toolkit, request: TritonRequest, options: Json) -> Output:
        from cukiln_compilers.triton.lowering import Lowering

        if request.own_files:  # the wheel's files would give another cubin under this key
            raise Failure(self.stage, "a worker does not have the client's ptxas or libraries")
        os.environ.update(request.variables)
        with tempfile.TemporaryFile("w+", errors="replace") as log:
            os.dup2(log.fileno(), 2)  # MLIR's diagnostics
            try:
                cubin, _, extras = Lowering(request).finish()
            except Exception as error:
                log.seek(0)
                said = "".join(traceback.format_exception_only(error))
                raise Failure(self.stage, said + log.read()) from None
            log.seek(0)
            return Output({"log": log.read(), "extras": extras.decode()}, cubin)

    def entry(self, request: TritonRequest, output: Output, seconds: float) -> OutputEntry:
        return cubin_entry(self.stage, request, output, seconds, may_be_empty=_is_only_ptx(request))

    def check_upload(self, request: TritonRequest, entry: Entry) -> None:
        check_cubin_entry(entry, may_be_empty=_is_only_ptx(request))

    def control_request(self, request: TritonRequest) -> TritonRequest:
        return request._replace(language="triton", stages=ALL_STAGES, ir=_CONTROL, files={})

    def unrepeatable_parts(self, request: TritonRequest) -> Sequence[str]:
        _, target, mode, *_ = request.assembly
        # A debug build may hold the name of its temporary file.
        repeats = int(target.removeprefix("sm_")) < _FIRST_UNREPEATABLE and mode != Debug()
        return () if repeats else ("cubin",)

    def with_mode(self, request: TritonRequest, mode: CodegenMode) -> TritonRequest:
        raise ConfigurationError(_OWN_MODE)

    def with_newest(self, request: TritonRequest, offered: Sequence[Toolchain]) -> TritonRequest:
        raise ConfigurationError(_OWN_RELEASE)

    def with_change(self, request: TritonRequest, change: Change) -> TritonRequest:
        """Leaves the request as it is, which rebuilds what was evicted.

        Only the client's frontend could write the new IR.
        """
        return request

    def facts(self, request: TritonRequest) -> dict[str, str]:
        line = request.ir.partition("tt.func public")[2].partition("\n")[0][:5000]
        arguments = re.findall(r"%([\w.]+): (?:!tt\.)?(\S+)", line)
        signature = ", ".join(f"{name}: {kind.rstrip(',)')}" for name, kind in arguments)
        constants = request.kernel_facts["constants"] if request.kernel_facts else {}
        facts = {"Constants": ", ".join(f"{name}={value}" for name, value in constants.items())}
        return facts | {"Options": ", ".join(request.flags), "Signature": signature}

    def sources(self, request: TritonRequest) -> dict[str, str]:
        return {"Triton IR": re.sub(r"^#loc.*\n?| loc\(.*\)$", "", request.ir, flags=re.M)}

    def are_comparable(self, old: TritonRequest, new: TritonRequest) -> bool:
        return _is_only_ptx(old) == _is_only_ptx(new)

    def differences(self, old: TritonRequest, new: TritonRequest) -> "list[Difference]":
        from cukiln_compilers.triton.differences import of_triton_requests

        return [*of_triton_requests(old, new)]


COMPILER = TRITON = Triton()


class TritonFrontend(ClientCompiler[TritonSourceRequest]):
    """The stage that makes Triton's IR.

    Its entry holds the IR, and in its details the next request's `files` and Triton's key.
    """

    stage, route, program = "triton-frontend", "triton-source", "Triton's frontend"
    own_title = TRITON.title
    request_type = TritonSourceRequest
    schema = f"{__package__}.schema:TritonSourceBody"
    next_stage = TRITON
    takes_timeout = False
    long_fields = (
        ("arguments", "signature", "an argument"),
        ("files", "lines", "the time or size of a source file"),
        ("frontend", "toolchain", "the frontend or its settings"),
        ("reached", "source", "something that the kernel reads"),
    )

    def fits(self, toolchain: Toolchain, request: TritonSourceRequest) -> bool:
        return toolchain.compilers.get(TRITON.stage) == request.assembly.compiler

    def next_request(self, request: TritonSourceRequest, entry: Entry) -> TritonRequest:
        assert isinstance(entry, IntermediateEntry)
        return request.with_ir(entry.content.decode(), entry.details["files"])

    def check_upload(self, request: TritonSourceRequest, entry: Entry) -> None:
        assert isinstance(entry, IntermediateEntry)
        texts = {name for name in _TEXT_DETAILS if isinstance(entry.details.get(name), str)}
        if texts != _TEXT_DETAILS or entry.details.keys() - texts != {"files"}:
            raise ConfigurationError("the details must be files, source_hash and tritons_key")

    def with_mode(self, request: TritonSourceRequest, mode: CodegenMode) -> TritonSourceRequest:
        raise ConfigurationError(_OWN_MODE)

    def with_newest(
        self, request: TritonSourceRequest, offered: Sequence[Toolchain]
    ) -> TritonSourceRequest:
        raise ConfigurationError(_OWN_RELEASE)

    def with_change(self, request: TritonSourceRequest, change: Change) -> TritonSourceRequest:
        return request

    def facts(self, request: TritonSourceRequest) -> dict[str, str]:
        options = ", ".join(request.with_ir("", {}).flags)
        return {"Options": options, "Signature": ", ".join(request.arguments)}

    def sources(self, request: TritonSourceRequest) -> dict[str, str]:
        return {"What the kernel reads": "\n".join(request.reached)}


TRITON.client_frontend = TritonFrontend()

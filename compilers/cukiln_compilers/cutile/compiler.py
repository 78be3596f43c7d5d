"""cuTile Python's frontend as a Compiler. It makes bytecode for the assembler."""

import contextlib
import os
import sys
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from typing import TYPE_CHECKING, TypeGuard

from cukiln_compilers.compiler import (
    Allowance,
    Change,
    Compiler,
    Installation,
    Output,
    newest_with,
    with_assembly,
)
from cukiln_compilers.cutile import CutileReason
from cukiln_compilers.cutile.request import SourceRequest
from cukiln_compilers.files import package_files
from cukiln_compilers.tileiras.compiler import ASSEMBLER
from cukiln_compilers.tileiras.request import TILE_IR_MAGIC, BytecodeRequest
from cukiln_compilers.toolkit import Toolkit
from cukiln_core.entries import Entry, IntermediateEntry
from cukiln_core.errors import CacheError, Reason
from cukiln_core.mode import CodegenMode, debug_info_of
from cukiln_core.replies import Failure
from cukiln_core.requests import IntermediateKey, final_key, key_of
from cukiln_core.toolchains import Toolchain
from cukiln_core.values import Json

if TYPE_CHECKING:
    from cukiln_compilers.diagnosis import Diagnosis, Farm
    from cukiln_compilers.differences import Difference

_PACKAGES_IMPORTED_LATE = ("cuda.tile", "cukiln_compilers", "cukiln_core")


class Frontend(Compiler[SourceRequest]):
    stage, route, program = "frontend", "source", "cuda-tile"
    own_title = "cuTile"
    request_type = SourceRequest
    schema = f"{__package__}.schema:SourceBody"
    next_stage = ASSEMBLER
    reasons = CutileReason

    def find(self) -> Toolkit | None:
        """Gives cuda-tile's files and the assembler's, which decide the version of its bytecode."""
        return _with_own_files(ASSEMBLER.find()) if _is_installed() else None

    def find_in(self, root: str) -> Toolkit | None:
        return _with_own_files(ASSEMBLER.find_in(root)) if _is_installed() else None

    def inspect(self, toolkit: Toolkit) -> Installation:
        from cukiln_compilers.cutile.adapter import probing

        probing.require_sound()
        return Installation(probing.offered_frontend(), probing.describe_frontend(toolkit))

    def describe(self, toolchain: Toolchain) -> str:
        return f"{self.program} {toolchain.frontend}"

    def objection_to_bundle(self, toolchains: Sequence[Toolchain]) -> str | None:
        from cukiln_compilers.cutile.adapter.versions import frontend_version

        theirs, ours = sorted({each.frontend for each in toolchains}), frontend_version()
        return None if ours in theirs else f"cuda-tile {' and '.join(theirs)}, and not {ours}"

    def diagnose_machine(self) -> "Iterator[Diagnosis]":
        from cukiln_compilers.cutile.doctor import diagnose_release

        yield diagnose_release()

    def diagnose_workers(self, farm: "Farm") -> "Iterator[Diagnosis]":
        from cukiln_compilers.cutile.doctor import diagnose_workers

        yield diagnose_workers(farm)

    def queue(self, request: SourceRequest) -> str:
        return _queue(
            request.frontend, request.python, request.checks and request.checks["version"]
        )

    def queues(self, toolchain: Toolchain) -> list[str]:
        versions = (None, toolchain.checks_version) if toolchain.frontend else ()
        return [_queue(toolchain.frontend, toolchain.python, checks) for checks in versions]

    def fits(self, toolchain: Toolchain, request: SourceRequest) -> bool:
        ours = request.frontend, request.python, request.assembly.compiler
        return (toolchain.frontend, toolchain.python, toolchain.assembler) == ours

    def require_workers(self, request: SourceRequest, offered: Sequence[Toolchain]) -> None:
        ASSEMBLER.require_workers(request.second_stage(b""), offered)
        if not any(self.queue(request) in self.queues(each) for each in offered):
            wanted = f"cuda-tile {request.frontend} on Python {request.python}"
            if request.checks:
                wanted += f" with version {request.checks['version']} of the checks"
            raise CacheError(Reason.NO_WORKER, f"no worker has {wanted}")

    def next_request(self, request: SourceRequest, entry: Entry) -> BytecodeRequest | None:
        return request.second_stage(entry.content) if isinstance(entry, IntermediateEntry) else None

    def preload(self) -> None:
        with contextlib.suppress(Exception):  # `inspect` reports a cuda-tile that does not work
            import cukiln_compilers.cutile.adapter.rebuild  # noqa: F401
            from cukiln_compilers.cutile.adapter.patches import find_patches

            self.warm_up()
            find_patches()  # so that a job need only see that nothing has changed

    def prepare(self, toolkit: Toolkit) -> Allowance:
        files = (str(sys.modules[name].__file__) for name in _PACKAGES_IMPORTED_LATE)
        return Allowance([*map(os.path.dirname, files)], starts_programs=False)

    def warm_up(self) -> None:
        from cukiln_compilers.cutile.adapter.warm_up import warm_up

        warm_up()  # in a child, this copies the pages that a compile writes to

    def run(self, toolkit: Toolkit, request: SourceRequest, options: Json) -> Output:
        from cukiln_compilers.cutile.adapter.patches import find_patches
        from cukiln_compilers.cutile.adapter.rebuild import run_request

        if patches := find_patches():
            raise Failure("unavailable", f"the worker's cuda-tile is edited: {patches[0]}")
        return Output(*run_request(request))

    def entry(self, request: SourceRequest, output: Output, seconds: float) -> IntermediateEntry:
        said, bytecode = output
        symbols, warnings, reached = map(said.get, ("symbols", "warnings", "reached"))
        calls = said.get("library_calls", [])
        if not (
            bytecode.startswith(TILE_IR_MAGIC)
            and isinstance(calls, list)
            and all(_is_texts(call, 3) or _is_texts(call, 4) for call in calls)
            and _is_texts(symbols, len(request.signatures))
            and isinstance(warnings, list)
            and all(_is_texts(warning, 2) for warning in warnings)
            and isinstance(reached, list)
            and all(type(index) is int and 0 <= index < len(request.functions) for index in reached)
        ):
            raise Failure(self.stage, "the frontend's result is malformed")
        details = {
            "symbols": symbols,
            "warnings": warnings,  # each is the name of a category, and a message
            "reached": reached,  # the request's functions that the frontend inlined, by index
            "findings": said.get("findings"),  # the ladder's, for each signature if it is checked
        }
        if calls:
            # Each call to the C library that gave a constant: its name, arguments and result.
            details["library_calls"] = calls
        key, next_key = IntermediateKey(key_of(request)), final_key(request.second_stage(bytecode))
        return IntermediateEntry(key, request.assembly, next_key, seconds, bytecode, details)

    def unrepeatable_parts(self, request: SourceRequest) -> Sequence[str]:
        return ("library_calls",)

    def with_target(self, request: SourceRequest, target: str) -> SourceRequest:
        return with_assembly(request, target=target)

    def with_mode(self, request: SourceRequest, mode: CodegenMode) -> SourceRequest:
        if not request.locations:
            return super().with_mode(request, mode)
        if debug_info_of(mode) == "none" and not request.checks:
            request = request._replace(locations=None)
        return with_assembly(request, mode=mode)

    def with_newest(self, request: SourceRequest, offered: Sequence[Toolchain]) -> SourceRequest:
        newest = newest_with(ASSEMBLER.stage, offered, request.frontend)
        if newest.frontend:
            request = request._replace(
                frontend=newest.frontend,
                python=newest.python,
                bytecode_version=newest.bytecode_version,
            )
        return with_assembly(request, compiler=newest.assembler)

    def with_change(self, request: SourceRequest, change: Change) -> SourceRequest:
        from cukiln_compilers.cutile.edits import with_edits

        old, new, is_in_place = change
        if isinstance(old, SourceRequest) and isinstance(new, SourceRequest):
            request = with_edits(request, old, new, is_in_place)
        return super().with_change(request, change)

    def facts(self, request: SourceRequest) -> dict[str, str]:
        from cukiln_compilers.cutile.facts import facts_of

        return facts_of(request)

    def sources(self, request: SourceRequest) -> dict[str, str]:
        texts: dict[str, str] = {}
        for function in request.functions:  # two may have one name
            texts[function["name"]] = texts.get(function["name"], "") + function["text"]
        return texts

    def differences(self, old: SourceRequest, new: SourceRequest) -> "list[Difference]":
        from cukiln_compilers.cutile.differences import of_source_requests

        return of_source_requests(old, new)


def _is_installed() -> bool:
    return bool(find_spec("cuda") and find_spec("cuda.tile"))


def _with_own_files(assembler: Toolkit | None) -> Toolkit | None:
    """Adds cuda-tile's files, so that a worker looks again when it is edited or replaced."""
    if not (assembler and (spec := find_spec("cuda.tile")) and spec.origin):
        return assembler
    own = (p for p in package_files(os.path.dirname(spec.origin)) if p.endswith((".py", ".so")))
    return assembler._replace(files=[*assembler.files, *sorted(own)])


def _queue(frontend: str, python: str, checks_version: int | None) -> str:
    checks = f"-checks{checks_version}" if checks_version else ""
    return f"cukiln-frontend-{frontend}-py{python}{checks}"


def _is_texts(value: object, count: int) -> TypeGuard[list[str]]:
    return isinstance(value, list) and [type(item) for item in value] == [str] * count


COMPILER = FRONTEND = Frontend()

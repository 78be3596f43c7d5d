"""tileiras as a Compiler."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from cukiln_compilers.compiler import (
    Allowance,
    Compiler,
    Installation,
    Output,
    check_cubin_entry,
    cubin_entry,
)
from cukiln_compilers.tileiras import TileirasReason
from cukiln_compilers.tileiras.install import PACKAGES, PATH_VARIABLE, find_toolkit, toolkit_in
from cukiln_compilers.tileiras.request import TILE_IR_MAGIC, BytecodeRequest
from cukiln_compilers.toolkit import Toolkit
from cukiln_compilers.variables import NOT_KEYED, TOOLKIT_ROOTS
from cukiln_core.entries import Entry, OutputEntry
from cukiln_core.errors import CacheError, ConfigurationError, Fault, Reason
from cukiln_core.toolchains import Toolchain
from cukiln_core.values import Json

if TYPE_CHECKING:
    from cukiln_compilers.diagnosis import Diagnosis

_BYTECODE_VERSION = slice(len(TILE_IR_MAGIC), len(TILE_IR_MAGIC) + 2)


class Assembler(Compiler[BytecodeRequest]):
    stage, route, program = "assembler", "bytecode", "tileiras"
    own_title = "cuTile"
    request_type = BytecodeRequest
    schema = f"{__package__}.schema:BytecodeBody"
    long_fields = (("bytecode", "source", "the bytecode"),)
    packages = PACKAGES
    search_variables = (PATH_VARIABLE, "PATH", *TOOLKIT_ROOTS)
    unkeyed_variables = NOT_KEYED["assembler"]
    library_symbols = rb"nvvm[A-Z]\w+"
    reasons = TileirasReason
    targets_a_cpu = True
    runs_source = False

    def find(self) -> Toolkit | None:
        return find_toolkit()

    def find_in(self, root: str) -> Toolkit | None:
        return toolkit_in(root)

    def inspect(self, toolkit: Toolkit) -> Installation:
        from cukiln_compilers.tileiras.assemble import describe_assembler, makes_remarks

        details = describe_assembler(toolkit)
        if toolkit.picker:
            raise ConfigurationError(
                f"{toolkit.picker} picks its toolchain only when it runs, so its cubins cannot be "
                f"cached: set {PATH_VARIABLE} to the real tileiras, or have the script name it by "
                "its absolute path"
            )
        return Installation(toolkit.identity(), details, makes_remarks(toolkit))

    def describe(self, toolchain: Toolchain) -> str:
        return f"{self.program} {toolchain.assembler_release}"

    def obstacle_to_sharing(self, toolkit: Toolkit) -> Fault | None:
        return Fault(TileirasReason.PICKING_SCRIPT, toolkit.picker) if toolkit.picker else None

    def packages_of_version(self, version: str) -> list[str]:
        """Gives pip's requirements for this version of tileiras.

        Its companions are of the same release, and are published no later.
        """
        (own, *companions), release = self.packages, ".".join(version.split(".")[:2])
        exact, most = (f"{release}.*", "") if version == release else (version, f",<={version}")
        return [f"{own}=={exact}", *(f"{name}=={release}.*{most}" for name in companions)]

    def diagnose_machine(self) -> "Iterator[Diagnosis]":
        from cukiln_compilers.tileiras.doctor import diagnose_install

        yield diagnose_install(self.find())

    def require_workers(self, request: BytecodeRequest, offered: Sequence[Toolchain]) -> None:
        identity, target = request.assembly.compiler, request.assembly.target
        if not (fitting := [each for each in offered if self.fits(each, request)]):
            raise CacheError(Reason.NO_WORKER, f"no worker has the assembler {identity[:12]}")
        if target not in (known := fitting[0].targets):
            raise ConfigurationError(
                f"unknown target {target}: the assembler has {', '.join(known)}"
            )

    def preload(self) -> None:
        import cukiln_compilers.tileiras.assemble  # noqa: F401

    def prepare(self, toolkit: Toolkit) -> Allowance:
        return Allowance(toolkit.files, starts_programs=True)

    def run(self, toolkit: Toolkit, request: BytecodeRequest, options: Json) -> Output:
        from cukiln_compilers.tileiras.assemble import assemble

        made = assemble(toolkit, request.bytecode, request.flags, with_remarks=options)
        return Output({"log": made.log, "extras": made.extras.decode()}, made.cubin)

    def entry(self, request: BytecodeRequest, output: Output, seconds: float) -> OutputEntry:
        return cubin_entry(self.stage, request, output, seconds)

    def check_upload(self, request: BytecodeRequest, entry: Entry) -> None:
        check_cubin_entry(entry)

    def toolchain_of(self, request: BytecodeRequest) -> Toolchain:
        """Adds the request's version of bytecode.

        A machine with no tileiras must know which version of bytecode to write.
        """
        version = ".".join(map(str, request.bytecode[_BYTECODE_VERSION]))
        known = super().toolchain_of(request)
        return known._replace(bytecode_version=version, listed_versions=f"{version}\n")

    def control_request(self, request: BytecodeRequest) -> BytecodeRequest | None:
        try:  # only a frontend can write bytecode
            from cukiln_compilers.cutile.adapter.versions import empty_modules
        except ModuleNotFoundError:
            return None
        for _, module in empty_modules():
            if module[_BYTECODE_VERSION] == request.bytecode[_BYTECODE_VERSION]:
                return BytecodeRequest(request.assembly, module, "control")
        return None

    def unrepeatable_parts(self, request: BytecodeRequest) -> Sequence[str]:
        return ("extras",)  # the remarks may differ from one run to the next


COMPILER = ASSEMBLER = Assembler()

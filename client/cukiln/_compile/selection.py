"""Which compiler a compile wants, and which it has got."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from cukiln._lookups import Fault
from cukiln_compilers.compiler import Compiler
from cukiln_compilers.toolkit import Toolkit
from cukiln_core.mode import CodegenMode
from cukiln_core.requests import Assembly
from cukiln_core.toolchains import ANY, Toolchain


class Selector(NamedTuple):
    compiler: Compiler[Any]  # the one that makes the machine code
    frontend: str | None = None
    toolkit: Toolkit | None = None  # where the caller knows better than the compiler's own search
    is_optional: bool = False  # if so, strict mode allows a server that has no such compiler
    mode_variables: Sequence[str] = ()  # those that can set the mode, for a miss's reason

    def required(self, own: "OwnCompiler | None") -> dict[str, str]:
        return {self.compiler.stage: own.identity if own else ANY}


class OwnCompiler(NamedTuple):
    toolkit: Toolkit
    fingerprint: str
    identity: str
    variables: Sequence[str] = ()  # those that are set, and that only this release may read

    def is_unchanged(self) -> bool:
        return self.toolkit.fingerprint() == self.fingerprint


class Selection(NamedTuple):
    """The compilers for one compile. At least one of the two is there."""

    selector: Selector
    own: OwnCompiler | None
    server: Toolchain | Fault
    has_spare: bool = False  # this machine has a compiler, which was passed over for the server's

    @property
    def identity(self) -> str:
        if self.own:
            return self.own.identity
        assert isinstance(self.server, Toolchain)
        return self.server.compilers[self.selector.compiler.stage]

    def assembly(self, target: str, mode: CodegenMode, memcheck: bool = False) -> Assembly:
        return Assembly(self.identity, target, mode, memcheck, self._host())

    def _host(self) -> str:
        """A compiler that puts code for a CPU in the cubin takes its own, unless it is told."""
        if self.own or isinstance(self.server, Fault) or not self.selector.compiler.targets_a_cpu:
            return ""
        import platform

        return "" if platform.machine() == (self.server.host or "x86_64") else platform.machine()

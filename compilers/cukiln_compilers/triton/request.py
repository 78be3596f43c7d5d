"""The requests for a Triton kernel: by its IR, and by all that its frontend would read."""

import re
from collections.abc import Sequence
from typing import Literal, NamedTuple, Self

from cukiln_core.requests import Assembly, flat_json, from_flat_json
from cukiln_core.values import Json

Language = Literal["triton", "gluon"]
# The flags of ptxas that name no file, and print nothing.
PTXAS_OPTIONS_PATTERN = (
    r"^((-O ?[0-3]|-Ofc[ =](0|min|mid|max)|--opt-level[ =][0-3]"
    r"|--?(maxrregcount|register-usage-level|regAllocOptLevel)[ =][0-9]+"
    r"|--?(fmad|allow-expensive-optimizations)[ =](true|false)"
    r"|(-dlcm|-dscm|--def-load-cache|--def-store-cache)[ =][a-z]{2})( |$))*$"
)
PTXAS = "program "  # begins the name of a ptxas among a request's own files
ALL_STAGES = ["ttir", "ttgir", "llir", "ptx", "cubin"]  # of a kernel that is not Gluon's
_SHOWN_OPTIONS = ("num_warps", "num_ctas", "num_stages", "maxnreg", "ptx_options")


class TritonRequest(NamedTuple):
    """A request whose assembly names the whole Triton.

    Its mode only repeats what `variables` say.
    """

    assembly: Assembly
    language: Language
    stages: list[str]  # to run, in order. Without "cubin" if the client will assemble the PTX
    ir: str
    options: dict[str, Json]  # as the back end has parsed them, less `extern_libs`
    variables: dict[str, str]
    files: dict[str, list[int]]  # the time and size of each that keeps its real path
    # The name and hash of each file that is not the wheel's: any `extern_libs` in their order,
    # and then ptxas. No worker has these.
    own_files: Sequence[Sequence[str]] = ()
    kernel_facts: Json = None  # only for the reasons of misses, so it is not in the key

    @property
    def route(self) -> str:
        return "triton"

    @property
    def kernel(self) -> str:
        named = re.search(r'tt\.func public @"?([^\s"(]{1,200})', self.ir)
        return named[1] if named else ""

    @property
    def flags(self) -> list[str]:
        return [f"{name}={value}" for name in _SHOWN_OPTIONS if (value := self.options.get(name))]

    def without_ptxas(self) -> "TritonRequest":
        """Gives the request for the PTX alone, which does not depend on the client's ptxas."""
        libraries = tuple(each for each in self.own_files if not each[0].startswith(PTXAS))
        return self._replace(stages=self.stages[:-1], files={}, own_files=libraries)

    def to_json(self) -> Json:
        members = flat_json(self._asdict())
        for name in ("own_files", "kernel_facts"):  # stored requests and their keys have neither
            if not members[name]:
                del members[name]
        return members

    @classmethod
    def from_json(cls, sent: Json) -> Self:
        return from_flat_json(cls, sent | {"own_files": sent.get("own_files") or ()})


class TritonSourceRequest(NamedTuple):
    """Holds all that decides a kernel's TritonRequest. It has hashes in place of the source."""

    assembly: Assembly
    kernel: str
    stages: list[str]
    options: dict[str, Json]
    variables: dict[str, str]
    own_files: Sequence[Sequence[str]]
    frontend: str  # a hash of the frontend as this process has it, with its settings
    arguments: list[str]  # the type, value and attributes of each
    reached: list[str]  # each function and value that the kernel can read
    files: dict[str, list[int]]  # of all those functions

    @property
    def route(self) -> str:
        return "triton-source"

    def with_ir(self, ir: str, files: dict[str, list[int]]) -> TritonRequest:
        settings = self.options, self.variables, files, self.own_files
        return TritonRequest(self.assembly, "triton", self.stages, ir, *settings)

    def to_json(self) -> Json:
        return flat_json(self._asdict())

    @classmethod
    def from_json(cls, sent: Json) -> Self:
        return from_flat_json(cls, sent)

"""What a compile returns."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from cukiln_core.mode import CodegenMode
from cukiln_core.replies import Outcome
from cukiln_core.requests import Route

if TYPE_CHECKING:
    from cukiln_core.checks.report import CheckReport


@dataclass(frozen=True)
class CompileResult:
    cubin: bytes = field(repr=False)
    symbol: str | None
    """The kernel's name in the cubin. None for ready-made bytecode."""
    log: str
    """What the assembler wrote to its standard error."""
    key: str
    mode: CodegenMode
    route: Route
    outcome: Outcome
    reason: str | None
    """Why the kernel took the bytecode route or was compiled here, if it did."""
    checks: "CheckReport | None" = field(repr=False)
    """Where a checked kernel's checks are. This cubin has its launch checks on the device."""

"""What a compile returns."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from cukiln_core.mode import CodegenMode
from cukiln_core.replies import Outcome

if TYPE_CHECKING:
    from cukiln._compile.served import Served
    from cukiln_compilers.checks.report import CheckReport


@dataclass(frozen=True)
class CompileResult:
    cubin: bytes | None = field(repr=False)
    """None only from NVRTC, for an architecture that is not `sm_XX`."""
    symbol: str | None
    """A cuTile kernel's name in the cubin."""
    log: str
    """What the assembler or NVRTC had to say."""
    key: str
    mode: CodegenMode
    route: Literal["source", "bytecode", "nvrtc"]
    outcome: Outcome
    reason: str | None
    """Why the request left the fast path, if it did."""
    checks: "CheckReport | None" = field(repr=False)
    """Where a checked kernel's checks are. This cubin has its launch checks on the device."""
    ptx: str | None = field(default=None, repr=False)
    lowered_names: dict[str, str] = field(default_factory=dict)


def result_of(
    served: "Served",
    symbol: str | None = None,
    checks: "CheckReport | None" = None,
) -> CompileResult:
    first, final = served.cached.intermediate, served.cached.final
    return CompileResult(
        cubin=final.outputs["cubin"] or None,
        symbol=symbol,
        log=final.log,
        key=served.cached.key,
        mode=final.assembly.mode,
        route="source" if first else "bytecode",
        outcome=served.outcome,
        reason=served.reason and served.reason.value,
        checks=checks,
    )

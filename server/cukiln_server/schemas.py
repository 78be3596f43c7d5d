"""The JSON that the API takes and gives. Whatever passes these checks is safe to key and queue."""

import base64
import binascii
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator

from cukiln_core.limits import MAX_VALUE_DEPTH
from cukiln_core.mode import MODES, debug_info_of
from cukiln_core.replies import Outcome
from cukiln_core.requests import (
    NVRTC_TARGET_PATTERN,
    STANDARD_PATTERN,
    TARGET_PATTERN,
    TILE_IR_MAGIC,
)
from cukiln_core.values import check_value

DIGEST_PATTERN = "^[0-9a-f]{64}$"
_PRECONDITION_OPS = ("add", "sub", "mul", "floordiv", "mod", "lt", "le", "eq", "ne")


def _is_mode(name: str) -> str:
    if name not in MODES:
        raise ValueError(f"the mode must be one of {', '.join(MODES)}")
    return name


def _is_tile_ir(encoded: str) -> str:
    try:
        bytecode = base64.b64decode(encoded, validate=True)
    except binascii.Error as error:
        raise ValueError(f"not base64: {error}") from None
    if not bytecode.startswith(TILE_IR_MAGIC):
        raise ValueError("not Tile IR bytecode: it lacks the magic number")
    return encoded


def _is_precondition(sent: Any, depth: int = 0) -> Any:
    match sent:
        case (
            ["constant", "i64", int()] | ["scalar", "i64", str()] | ["extent", "i64", str(), int()]
        ):
            return sent
        case [str(op), "i64" | "u1", left, right] if op in _PRECONDITION_OPS:
            if depth >= MAX_VALUE_DEPTH:
                raise ValueError(f"values may be nested at most {MAX_VALUE_DEPTH} deep")
            _is_precondition(left, depth + 1)
            _is_precondition(right, depth + 1)
            return sent
    raise ValueError("not a term of a precondition")


Value = Annotated[Any, AfterValidator(check_value), Field(description="A tagged value")]
Name = Annotated[str, Field(max_length=1024, pattern=r"^[^\x00]*$")]
Version = Annotated[str, Field(pattern=r"^[0-9][0-9A-Za-z.+_-]{0,63}$")]
Count = Annotated[int, Field(ge=0, le=10**6)]


class _Sent(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class _Assembly(_Sent):
    assembler: str = Field(pattern=DIGEST_PATTERN, description="From /v1/toolchains")
    target: str = Field(pattern=TARGET_PATTERN)
    mode: Annotated[str, AfterValidator(_is_mode), Field(json_schema_extra={"enum": [*MODES]})]
    memcheck: bool


class _TileAssembly(_Assembly):
    host: Literal["", "x86_64", "aarch64"] = Field(
        "", description="The client's CPU, unless it is the toolchain's `host`"
    )


class BytecodeBody(_TileAssembly):
    bytecode: Annotated[str, AfterValidator(_is_tile_ir), Field(description="Tile IR, in base64")]
    kernel: Name = Field("", description="A label for statistics; not in the key")


def _is_inside_the_tree(path: str) -> str:
    if {"", ".."} & set(path.split("/")):
        raise ValueError("a path must be relative, and stay inside the request's own tree")
    return path


CText = Annotated[str, Field(pattern=r"^[^\x00]*$")]
TreePath = Annotated[Name, AfterValidator(_is_inside_the_tree)]


class NvrtcBody(_Assembly):
    target: str = Field(pattern=f"{NVRTC_TARGET_PATTERN}|^$")
    mode: Literal["O3", "O3+line", "debug"]
    memcheck: Literal[False]
    source: CText
    std: Annotated[str, Field(pattern=STANDARD_PATTERN)] | None
    extra: list[CText]
    headers: dict[Name, CText]
    name_expressions: list[CText]
    include_folders: list[TreePath]
    files: dict[TreePath, Annotated[str, Field(pattern=r"^[\x00-\xff]*$")]]
    nonce: Name


class Parameter(_Sent):
    name: Name
    kind: Literal[
        "POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD", "VAR_POSITIONAL", "KEYWORD_ONLY", "VAR_KEYWORD"
    ]
    default: list[Value] = Field(max_length=1)


class Function(_Sent):
    name: Name
    text: str
    parameters: list[Parameter]
    bindings: dict[Name, Value]


class Enumeration(_Sent):
    name: Name
    module: Name
    qualname: Name
    integers: bool
    members: list[tuple[Name, Value]]


class Signature(_Sent):
    parameters: list[Value]
    calling_convention: Name
    symbol: str | None


class Checks(_Sent):
    version: Annotated[int, Field(ge=1, le=10**6)]
    requires: list[Annotated[Any, AfterValidator(_is_precondition)]]
    deny_in_kernel_checks: bool
    force_device_checks: bool
    disable_hoisting: bool
    verified_at_launch: bool


class SourceBody(_TileAssembly):
    frontend: Version
    python: Version
    bytecode_version: Version
    switches: list[Name]
    hints: Value
    annotations: list[tuple[Name, Value]]
    signatures: list[Signature] = Field(min_length=1)
    functions: list[Function] = Field(min_length=1)
    enums: list[Enumeration]
    locations: list[tuple[str, Annotated[int, Field(ge=1, lt=2**31)]]] | None
    checks: Checks | None

    @model_validator(mode="after")
    def _locations_follow_the_mode(self) -> Self:
        is_placeless = debug_info_of(MODES[self.mode]) == "none" and not self.checks
        wanted = None if is_placeless else len(self.functions)
        if wanted != (None if self.locations is None else len(self.locations)):
            raise ValueError(
                "locations must be null without line info or checks, else one a function"
            )
        return self


class Report(_Sent):
    """What a client saw and the server could not."""

    outcomes: dict[Literal["local_hit", "fallback"], Count]
    reasons: dict[Name, Count] = Field(description="One that this release lacks is not counted")
    uses: dict[Annotated[str, Field(pattern=DIGEST_PATTERN)], Count] = Field(
        {}, description="Local hits, by key"
    )


class Replay(_Sent):
    """What to change in a recorded request."""

    target: Annotated[str, Field(pattern=TARGET_PATTERN)] | None = None
    mode: Annotated[str, AfterValidator(_is_mode)] | None = None
    new_toolchain: bool = False


class Recorded(BaseModel):
    key: str
    kernel: str
    route: str
    target: str
    mode: str
    uses: int


class ToolchainView(BaseModel):
    frontend: str
    python: str
    assembler: str
    assembler_version: str
    bytecode_version: str
    targets: list[str]
    checks_version: int
    listed_versions: str
    nvrtc: str | None
    host: str = Field("", description="The CPU that the assembler runs on")


class Toolchains(BaseModel):
    chosen: ToolchainView | None
    offered: list[ToolchainView]
    purge_epoch: str = Field(description="When it changes, ask /v1/purges what to drop")


class Identity(BaseModel):
    identity: str | None = Field(description="Null if no worker has these very files")


class WorkerView(BaseModel):
    name: str
    slots: int
    toolchain: ToolchainView
    missing_confinement: list[str] = Field(description="Empty when jobs are fully confined")
    gpus: list[str] = Field([], description="The target of each GPU on which it load-checks cubins")


class Stats(BaseModel):
    outcomes: dict[Outcome, int]
    hit_rate: float | None = Field(description="Hits and local hits, as a share of all outcomes")
    reasons: dict[str, int] = Field(description="Why compiles left the fast path")
    frontend_runs: int
    assembler_runs: int
    nvrtc_runs: int
    failed_runs: int
    cubins: int = Field(description="Different cubins ever built")
    workers: list[WorkerView]


class Status(BaseModel):
    status: Literal["ok"] = "ok"


class Problem(BaseModel):
    detail: str

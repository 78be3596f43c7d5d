"""The JSON that the API takes and gives. Each compiler has the schema of its own requests."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from cukiln_compilers.all_compilers import COMPILERS
from cukiln_compilers.schema import DIGEST_PATTERN, Items, Members, ModeName, Name, Strict
from cukiln_core.jobs import VERSION_PATTERN
from cukiln_core.limits import (
    HELD_DIGITS,
    MAX_ADVICE_CHARACTERS,
    MAX_FAILURE_CHARACTERS,
    MAX_HELD_KEYS,
    MAX_LISTED,
    MAX_REPORTED_FAILURES,
    MAX_REPORTED_FALLBACKS,
    MAX_RUN_COMPILES,
)
from cukiln_core.protocol import Role
from cukiln_core.replies import Outcome
from cukiln_core.requests import KEY_START_PATTERN, TARGET_PATTERN
from cukiln_core.tuning import MAX_MESSAGE, TuningRecord
from cukiln_core.wheel_tags import TAG_PATTERN
from cukiln_core.writers import WRITER_PATTERN

Count = Annotated[int, Field(ge=0, le=10**6)]
Digest = Annotated[str, Field(pattern=DIGEST_PATTERN)]
KeyStart = Annotated[str, Field(pattern=f"^{KEY_START_PATTERN}$")]
Label = Annotated[str, Field(max_length=200, pattern=r"^[^\x00]*$")]
Seconds = Annotated[float, Field(ge=0, le=10**9)]
InstallState = Literal["installing", "failed", "unsuitable", "off", "possible"]


class ProgramBody(Strict):
    program: Digest = Field(description="Any digest by which the client recognizes its program")
    variant: Annotated[str, Field(pattern=r"^[ -~]{0,100}$")] = Field(
        description="Such as the target and mode. Only runs of the same variant are prefetched"
    )


class WorkingSetBody(ProgramBody):
    """All the keys that this run has used so far, in order."""

    entry_keys: Items[Digest] = Field(max_length=MAX_LISTED)
    tuning_keys: Items[Digest] = Field(max_length=MAX_LISTED)


class PrefetchBody(ProgramBody):
    held: str = Field(
        "",
        max_length=HELD_DIGITS * MAX_HELD_KEYS,
        description=f"The first {HELD_DIGITS} digits of each key to leave out, run together",
    )


class TuningRecordView(Strict):
    """Configs are named by their position in the sweep."""

    kernel: Name
    compiler: Digest
    configs: int
    best: int
    timings: Items[tuple[int, float, int, float]] = Field(
        description="The config, its mean in microseconds, the samples, and the mean's error margin"
    )
    failures: Items[tuple[int, Name, Annotated[str, Field(max_length=MAX_MESSAGE)]]] = Field(
        description="The config, the name of the exception's class, and its message"
    )
    seconds: float
    compile_seconds: float = Field(0, description="Of the configs that lost")

    def record(self) -> TuningRecord:
        return TuningRecord.from_json(self.model_dump())

    @model_validator(mode="after")
    def _is_well_formed(self) -> Self:
        self.record()
        return self


class TuningBody(Strict):
    record: TuningRecordView
    replaces_older_than: Annotated[float, Field(ge=0, le=10**15)] | None = Field(
        None, description="In seconds. Without it, a record that is already there stands"
    )


class Tuning(BaseModel):
    record: dict[str, Any] | None = Field(description="The TuningRecordView that stands")


class KernelBody(Strict):
    kernel: Label
    route: Label
    target: Label
    mode: Label
    toolchain: Digest | Literal[""] = ""


class FailureBody(KernelBody):
    """A compile that failed in the program, and not on a worker."""

    log: str = Field(max_length=MAX_FAILURE_CHARACTERS)
    reason: Label = Field("", description="If it failed for a fault of the cache")


class FallbacksBody(KernelBody):
    """Describes some of a report's fallbacks, which `outcomes` and `reasons` have counted."""

    reason: Name
    count: Count
    seconds: Seconds


class CompileBody(KernelBody):
    outcome: Outcome | Literal["failed"]
    reason: Label | None
    key: Digest | None
    at: Seconds = Field(description="Since the run began")
    waited: Seconds
    saved: Seconds


class TotalsBody(Strict):
    """Of one compiler or one kernel, over a whole run."""

    name: Label
    outcomes: Members[Outcome | Literal["failed"], Count]
    waited: Seconds
    saved: Seconds


class AdviceBody(Strict):
    seconds: Seconds | None = Field(description="Of the wait that it concerns, if that is known")
    text: str = Field(max_length=MAX_ADVICE_CHARACTERS)


class SweepsBody(Strict):
    sweeps: Count
    seconds: Seconds


class RunBody(Strict):
    """One `cukiln run`, which has just ended."""

    program: Label
    status: int = Field(ge=-255, le=255)
    seconds: Seconds
    waited: Seconds = Field(description="For which at least one compile was under way")
    saved: Seconds
    outcomes: Members[Outcome, Count]
    tuning: Members[Literal["shared", "recorded", "not_recorded", "off"], SweepsBody]
    compiles: Items[CompileBody] = Field(max_length=MAX_RUN_COMPILES)
    failed: Count = 0
    hit_rate: Annotated[float, Field(ge=0, le=1)] | None = None
    compilers: Items[TotalsBody] = Field([], max_length=MAX_RUN_COMPILES)
    kernels: Items[TotalsBody] = Field([], max_length=MAX_RUN_COMPILES)
    advice: Items[AdviceBody] = Field([], max_length=MAX_RUN_COMPILES)


class RunView(BaseModel):
    id: str = Field(description="Its page is /#/runs/ID")


class Report(Strict):
    """What a client saw and the server could not."""

    outcomes: Members[Literal["local_hit", "fallback"], Count]
    reasons: Members[Name, Count] = Field(description="An unknown one is not counted")
    uses: Members[Digest, Count] = Field({}, description="Local hits, by key")
    prefetched: Members[Digest, Count] = Field({}, description="Hits on prefetched entries, by key")
    also_used: Members[Digest, Count] = Field({}, description="Uses that are no outcome, by key")
    tuning: Members[Digest, Count] = Field({}, description="Uses of tuning records, by key")
    working_set: WorkingSetBody | None = None
    failures: Items[FailureBody] = Field([], max_length=MAX_REPORTED_FAILURES)
    fallbacks: Items[FallbacksBody] = Field([], max_length=MAX_REPORTED_FALLBACKS)


class Replay(Strict):
    """What to change in a recorded request."""

    target: Annotated[str, Field(pattern=TARGET_PATTERN)] | None = None
    mode: ModeName | None = None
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
    host: str = Field(description="The CPU that the assembler runs on")
    compilers: dict[str, str] = Field({}, description="The identity of any other, by its stage")


class Toolchains(BaseModel):
    chosen: ToolchainView | None
    offered: list[ToolchainView]
    installs: bool = Field(description="Whether a live worker installs toolchains on demand")
    installers: list[str] = Field(description="The Python and CPU of those workers, as wheel tags")
    purge_epoch: str = Field(description="When it changes, ask /v1/purges what to drop")
    identity: str | None = Field(description="Of the compiler that has the `fingerprint`")
    may_upload: bool = Field(description="Whether the caller may take leases and upload")
    role: Role = Field(description="The caller's")
    is_untrusted: bool


class LeaseBody(Strict):
    lease: Label = Field(description="Its id, from the reply to a compile")
    release: bool = False


class Uploaded(BaseModel):
    stored: bool = Field(description="False if the key had an entry, which stands")


class InstallBody(Strict):
    """A compiler that a client has, and the published packages that it came from."""

    stage: Name
    identity: Digest
    packages: Members[Name, Annotated[str, Field(pattern=VERSION_PATTERN)]] = Field(min_length=1)
    wheel_tags: Items[Annotated[str, Field(pattern=TAG_PATTERN)]] = Field(
        [], max_length=64, description="Those in the WHEEL file of the compiler's own package"
    )

    @model_validator(mode="after")
    def _names_the_compilers_own_packages(self) -> Self:
        allowed = COMPILERS[self.stage].packages if self.stage in COMPILERS else ()
        if others := self.packages.keys() - allowed:
            raise ValueError(f"{min(others)[:64]} is not a package of this stage's compiler")
        return self


class InstallView(BaseModel):
    state: InstallState = Field(
        description="`off` if no live worker installs toolchains, and `possible` only in a dry run"
    )
    detail: str = Field(description="Why it failed, or why its wheel suits no worker")


class WorkerView(BaseModel):
    name: str
    slots: int
    toolchain: ToolchainView
    missing_confinement: list[str] = Field(description="Empty when jobs are fully confined")
    gpus: list[str] = Field(description="The target of each GPU on which it load-checks cubins")


class Stats(BaseModel):
    model_config = ConfigDict(extra="allow")  # STAGE_runs, for any other compiler

    outcomes: dict[Outcome, int]
    hit_rate: float | None = Field(description="Hits and local hits, as a share of all outcomes")
    reasons: dict[str, int] = Field(description="Why compiles left the fast path")
    frontend_runs: int
    assembler_runs: int
    nvrtc_runs: int
    failed_runs: int
    cubins: int = Field(description="Different cubins ever built")
    uploads: int = Field(description="Entries that clients built, and that were stored")
    uploaders: dict[str, int] = Field(description="Recorded uploads by writer, for an admin")
    workers: list[WorkerView]
    mismatched_workers: list[str] = Field(description="Of another protocol, so they get no jobs")


class JobStats(BaseModel):
    outcomes: dict[Outcome, int]
    hit_rate: float | None
    reasons: dict[str, int]
    saved_seconds: float
    compile_seconds: float


class Status(BaseModel):
    status: Literal["ok"] = "ok"


class Problem(BaseModel):
    detail: str


class PurgeBody(Strict):
    """An entry goes if it meets every condition given."""

    key: KeyStart | None = Field(None, description="A key, or a start that only one key has")
    kernel: Name | None = None
    job: Label | None = Field(None, description="All that this CUKILN_JOB has used")
    toolchain: Annotated[str, Field(pattern="^[0-9a-f]{8,64}$")] | None = None
    older_than: Annotated[int, Field(ge=0, le=10**15, description="In seconds")] | None = None
    writer: Annotated[str, Field(pattern=WRITER_PATTERN)] | None = None
    source: bool = Field(False, description="Also erase the requests, and all that quotes them")
    dry_run: bool = False

    @property
    def conditions(self) -> set[str]:
        return self.model_dump(exclude_none=True).keys() - {"source", "dry_run"}

    @model_validator(mode="after")
    def _is_not_everything(self) -> Self:
        if not self.conditions:
            raise ValueError("give a key, a kernel, a job, a toolchain, an age or a writer")
        return self


class Purged(BaseModel):
    keys: int
    stored: int = Field(description="How many of the keys were stored")
    kernels: dict[str, int] = Field(description="Recorded requests, by kernel")
    tuning: int = Field(description="Tuning records")


class PurgedSince(BaseModel):
    epoch: str
    digests: list[str] | None = Field(
        description="The SHA-256 of each key. Null if there are too many: drop every entry"
    )


class Sampled(BaseModel):
    key: str
    kernel: str


class Exported(BaseModel):
    route: str
    request: dict[str, Any]
    toolchains: list[ToolchainView] = Field(description="Those with which a client may ask for it")


class MissView(BaseModel):
    key: str = Field(description="Empty if the server never saw the request")
    kernel: str
    route: str
    job: str
    outcome: Outcome | Literal["failed"]
    count: int = Field(description="Of the requests that were alike")
    kind: str
    reason: str
    created_at: float
    diff: list[str] | None = Field(None, description="The changed lines, if `diffs` was asked for")


class Churn(BaseModel):
    """A kernel that is compiled again and again for one changing constant."""

    kernel: str
    constant: str
    compiles: int


class Misses(BaseModel):
    misses: list[MissView]
    churn: list[Churn]

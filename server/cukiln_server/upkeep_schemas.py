"""The JSON of exporting, verifying and purging."""

from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from cukiln_server.schemas import DIGEST_PATTERN, Name, ToolchainView


class PurgeBody(BaseModel):
    """An entry goes if it meets every condition given."""

    model_config = ConfigDict(extra="forbid", strict=True)

    key: Annotated[str, Field(pattern=DIGEST_PATTERN)] | None = None
    kernel: Name | None = None
    toolchain: Annotated[str, Field(pattern="^[0-9a-f]{8,64}$")] | None = None
    older_than: Annotated[int, Field(ge=0, le=10**15, description="In seconds")] | None = None
    dry_run: bool = False

    @property
    def conditions(self) -> set[str]:
        return self.model_dump(exclude_none=True).keys() - {"dry_run"}

    @model_validator(mode="after")
    def _is_not_everything(self) -> Self:
        if not self.conditions:
            raise ValueError("give a key, a kernel, a toolchain or an age")
        return self


class Purged(BaseModel):
    keys: int
    stored: int = Field(description="How many of the keys Redis held")
    kernels: dict[str, int] = Field(description="Recorded requests, by kernel")


class PurgedSince(BaseModel):
    epoch: str
    keys: list[str] | None = Field(description="Null if there are too many: drop every entry")


class Sampled(BaseModel):
    key: str
    kernel: str


class Exported(BaseModel):
    route: str
    request: dict[str, Any]
    toolchains: list[ToolchainView] = Field(description="Those with which a client may ask for it")

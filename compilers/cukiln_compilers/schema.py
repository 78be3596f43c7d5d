"""The parts that requests' JSON has in common. What passes a schema is safe to key and queue."""

from typing import Annotated, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from cukiln_core.mode import MODES
from cukiln_core.requests import KEY_PATTERN, TARGET_PATTERN

DIGEST_PATTERN = f"^{KEY_PATTERN}$"


def _is_mode(name: str) -> str:
    if name not in MODES:
        raise ValueError(f"the mode must be one of {', '.join(MODES)}")
    return name


Name = Annotated[str, Field(max_length=1024, pattern=r"^[^\x00]*$")]
ModeName = Annotated[str, AfterValidator(_is_mode)]

_Key = TypeVar("_Key")
_Item = TypeVar("_Item")
# These stop at their first bad item, since each error takes a thousand times an item's size.
Items = Annotated[list[_Item], Field(fail_fast=True)]
Members = Annotated[dict[_Key, _Item], Field(fail_fast=True)]


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class AssemblyBody(Strict):
    assembler: str = Field(pattern=DIGEST_PATTERN, description="From /v1/toolchains")
    target: str = Field(pattern=TARGET_PATTERN)
    mode: Annotated[ModeName, Field(json_schema_extra={"enum": [*MODES]})]
    memcheck: bool

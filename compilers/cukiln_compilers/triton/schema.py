"""The JSON of the requests for a Triton kernel."""

import re
from typing import Annotated, Literal

from pydantic import Field, field_validator

from cukiln_compilers.schema import DIGEST_PATTERN, AssemblyBody, Items, Members, Name, Strict
from cukiln_compilers.triton.request import PTXAS_OPTIONS_PATTERN, Language
from cukiln_compilers.triton.variables import KEYED
from cukiln_core.values import Json

_Stage = Literal["ttir", "glir", "ttgir", "llir", "ptx", "cubin"]
_TimeAndSize = Annotated[
    list[Annotated[int, Field(ge=1, lt=2**63)]], Field(min_length=2, max_length=2)
]
_NameAndHash = Annotated[list[Name], Field(min_length=2, max_length=2)]


class _LoweringBody(AssemblyBody):
    target: str = Field(pattern=r"^sm_[0-9]{2,3}$")
    memcheck: Literal[False]
    stages: Items[_Stage] = Field(min_length=1, max_length=5)
    options: Members[Name, bool | int | Name | Items[Name] | None]
    variables: Members[Name, Name]
    files: Members[Name, _TimeAndSize] = Field(description="Each source file's time and size")
    own_files: Items[_NameAndHash] = Field(
        [], description="The name and hash of each ptxas or library that is not the wheel's"
    )

    @field_validator("options")
    @classmethod
    def _name_no_file(cls, options: dict[str, Json]) -> dict[str, Json]:
        if any(map(options.get, ("extern_libs", "ir_override", "instrumentation_mode"))):
            raise ValueError("extern_libs, ir_override and instrumentation_mode must be unset")
        if not re.fullmatch(PTXAS_OPTIONS_PATTERN, str(options.get("ptx_options") or "")):
            raise ValueError("ptx_options holds a flag that workers do not take")
        return options

    @field_validator("variables")
    @classmethod
    def _are_keyed(cls, variables: dict[str, str]) -> dict[str, str]:
        if others := variables.keys() - KEYED:
            raise ValueError(f"workers do not set {min(others)[:64]}")
        return variables


class _KernelFacts(Strict):
    text: str = Field(pattern=DIGEST_PATTERN, description="A hash of the kernel's own text")
    constants: Members[Name, Name]


class TritonBody(_LoweringBody):
    kernel_facts: _KernelFacts | None = Field(None, description="Only for the reasons of misses")
    language: Language
    ir: str = Field(pattern=r"^[^\x00]*$")


class TritonSourceBody(_LoweringBody):
    kernel: Name
    frontend: str = Field(pattern=DIGEST_PATTERN)
    arguments: Items[Name]
    reached: Items[Name]

"""The JSON of a request for the result of nvcc, gcc or clang."""

from typing import Annotated

from pydantic import Field

from cukiln_compilers.schema import DIGEST_PATTERN, AssemblyBody, Items, Members, Name
from cukiln_core.requests import REAL_OR_VIRTUAL_TARGET_PATTERN

_Change = Annotated[list[str], Field(min_length=3, max_length=3)]


class CcBody(AssemblyBody):
    target: str = Field(pattern=f"{REAL_OR_VIRTUAL_TARGET_PATTERN}|^$")
    kernel: Name = Field("", description="A label for statistics; not in the key")
    arguments: Items[str]
    source: str = Field(pattern=DIGEST_PATTERN, description="The digest of the source file")
    facts: Members[Name, str]
    changes: Items[_Change] = Field(description="How this machine differs from earlier entries")
    piece: str = Field(pattern=f"{DIGEST_PATTERN}|^$", description="The SHA-256 of a piece")

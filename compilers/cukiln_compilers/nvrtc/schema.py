"""The JSON of a request to compile CUDA C++."""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from cukiln_compilers.nvrtc.request import STANDARD_PATTERN
from cukiln_compilers.schema import AssemblyBody, Items, Members, Name
from cukiln_core.requests import REAL_OR_VIRTUAL_TARGET_PATTERN


def _is_inside_the_tree(path: str) -> str:
    if {"", ".."} & set(path.split("/")):
        raise ValueError("a path must be relative, and stay inside the request's own tree")
    return path


CText = Annotated[str, Field(pattern=r"^[^\x00]*$")]
TreePath = Annotated[Name, AfterValidator(_is_inside_the_tree)]


class NvrtcBody(AssemblyBody):
    target: str = Field(pattern=f"{REAL_OR_VIRTUAL_TARGET_PATTERN}|^$")
    mode: Literal["O3", "O3+line", "debug"]
    memcheck: Literal[False]
    source: CText
    std: Annotated[str, Field(pattern=STANDARD_PATTERN)] | None
    extra: Items[CText]
    headers: Members[Name, CText]
    name_expressions: Items[CText]
    include_folders: Items[TreePath]
    files: Members[TreePath, Annotated[str, Field(pattern=r"^[\x00-\xff]*$")]]
    nonce: Name

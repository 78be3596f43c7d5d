"""The JSON of a request to assemble bytecode."""

import base64
import binascii
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from cukiln_compilers.schema import AssemblyBody, Name
from cukiln_compilers.tileiras.request import TILE_IR_MAGIC


def _is_tile_ir(encoded: str) -> str:
    try:
        bytecode = base64.b64decode(encoded, validate=True)
    except binascii.Error as error:
        raise ValueError(f"not base64: {error}") from None
    if not bytecode.startswith(TILE_IR_MAGIC):
        raise ValueError("not Tile IR bytecode: it lacks the magic number")
    return encoded


class TileAssemblyBody(AssemblyBody):
    host: Literal["", "x86_64", "aarch64"] = Field(
        "", description="The client's CPU, unless it is the toolchain's `host`"
    )


class BytecodeBody(TileAssemblyBody):
    bytecode: Annotated[str, AfterValidator(_is_tile_ir), Field(description="Tile IR, in base64")]
    kernel: Name = Field("", description="A label for statistics; not in the key")

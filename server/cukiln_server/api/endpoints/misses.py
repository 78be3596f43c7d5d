"""The endpoint that says why requests missed."""

from typing import Annotated

import fastapi
from fastapi import APIRouter, Query
from pydantic import Field

from cukiln_compilers.schema import DIGEST_PATTERN
from cukiln_core.limits import MAX_LISTED
from cukiln_server.api.components import components_of
from cukiln_server.auth.token_cache import require_role
from cukiln_server.db.misses import newest
from cukiln_server.schemas import Misses

_Text = Annotated[str | None, Query(pattern=r"^[^\x00]*$")]

router = APIRouter()


@router.get("/v1/misses")
async def get_misses(
    http: fastapi.Request,
    key: Annotated[
        list[Annotated[str, Field(pattern=DIGEST_PATTERN)]], Query(default_factory=list)
    ],
    kernel: _Text = None,
    job: _Text = None,
    limit: Annotated[int, Query(ge=1, le=MAX_LISTED)] = 100,
) -> Misses:
    """The newest misses, each with what set it apart from the nearest earlier request."""
    require_role(http, "compile")  # a reason quotes names and constants of the source
    found = await components_of(http).write_buffer.read(newest, key, kernel, job, limit)
    return Misses(**found)

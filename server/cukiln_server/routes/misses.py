"""The route that says why requests missed."""

from typing import Annotated

import fastapi
from fastapi import APIRouter, Query
from pydantic import BaseModel, Field

from cukiln_core.limits import MAX_LISTED
from cukiln_server.access import require_role
from cukiln_server.misses import newest
from cukiln_server.routes.shared import farm_of
from cukiln_server.schemas import DIGEST_PATTERN

_Text = Annotated[str | None, Query(pattern=r"^[^\x00]*$")]

router = APIRouter()


class MissView(BaseModel):
    key: str
    kernel: str
    job: str
    kind: str
    reason: str
    created_at: float


class Churn(BaseModel):
    """A kernel that is compiled again and again for one changing constant."""

    kernel: str
    constant: str
    compiles: int


class Misses(BaseModel):
    misses: list[MissView]
    churn: list[Churn]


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
    found = await farm_of(http).ledger.read(lambda sql: newest(sql, key, kernel, job, limit))
    return Misses(**found)

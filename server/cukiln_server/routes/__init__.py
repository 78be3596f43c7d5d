"""The HTTP API."""

from fastapi import APIRouter

from cukiln_server.routes import upkeep, compiling, misses, records, status
from cukiln_server.schemas import Problem

router = APIRouter(responses={"4XX": {"model": Problem}, 503: {"model": Problem}})
for _part in (compiling, status, records, misses):
    router.include_router(_part.router)

"""The HTTP API."""

from fastapi import APIRouter

from cukiln_server.routes import compiling, misses, records, status, upkeep
from cukiln_server.schemas import Problem

router = APIRouter(responses={"4XX": {"model": Problem}, 503: {"model": Problem}})
for _part in (compiling, status, records, misses, upkeep):
    router.include_router(_part.router)

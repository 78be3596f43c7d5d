"""One look at the whole farm, from which /metrics and the dashboard both draw."""

import asyncio
from typing import NamedTuple

import fastapi

from cukiln_server import figures, schemas
from cukiln_server.dashboard.queries import misses_by_kind
from cukiln_server.database import Totals
from cukiln_server.gauges import Gauges, Memory
from cukiln_server.routes.shared import farm_of


class Survey(NamedTuple):
    totals: Totals
    stats: schemas.Stats
    misses: dict[str, int]
    jobs: dict[str, int] | None
    memory: Memory | None


async def take_survey(http: fastapi.Request) -> Survey:
    farm = farm_of(http)
    gauges: Gauges = http.app.state.gauges
    await farm.roster.refresh()
    workers = farm.roster.workers
    totals, misses, jobs, memory = await asyncio.gather(
        farm.ledger.totals(),
        farm.ledger.read(misses_by_kind),
        gauges.jobs(workers),
        gauges.memory(),
    )
    return Survey(totals, figures.stats_of(totals, workers), misses, jobs, memory)

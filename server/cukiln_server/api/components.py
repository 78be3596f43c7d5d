"""What the endpoints are given, and what they have in common."""

from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Annotated, Any

import fastapi
from fastapi import Path, Query, Response
from fastapi.responses import StreamingResponse

from cukiln_compilers.schema import DIGEST_PATTERN
from cukiln_core.requests import Key
from cukiln_core.settings import ServiceSettings
from cukiln_server.db.database import Database
from cukiln_server.db.write_buffer import WriteBuffer
from cukiln_server.headers import BINARY
from cukiln_server.maintenance.purges import Purges
from cukiln_server.scheduler.jobs import Jobs
from cukiln_server.scheduler.leases import Leases
from cukiln_server.scheduler.single_flight import Flights
from cukiln_server.scheduler.speculation import Speculation
from cukiln_server.scheduler.toolchain_catalog import ToolchainCatalog
from cukiln_server.scheduler.worker_registry import WorkerRegistry
from cukiln_server.stats.health import HealthCheck
from cukiln_server.storage.entry_cache import EntryCache

GIVES_BYTES: dict[str, Any] = {
    "response_class": Response,
    "responses": {200: {"content": {BINARY: {}}}},
}
KeyInPath = Annotated[Key, Path(pattern=DIGEST_PATTERN)]
TextInQuery = Annotated[str | None, Query(pattern=r"^[^\x00]*$")]
VariablesInQuery = Annotated[
    str, Query(pattern="^[A-Z_,]{0,200}$", description="The variables that set the mode, if any")
]


@dataclass(frozen=True)
class Components:
    cache: EntryCache
    registry: WorkerRegistry
    catalog: ToolchainCatalog
    flights: Flights
    leases: Leases
    write_buffer: WriteBuffer
    jobs: Jobs
    purges: Purges
    health: HealthCheck
    database: Database
    speculation: Speculation
    settings: ServiceSettings  # with the URLs of the Redis instances that are in use


def components_of(http: fastapi.Request) -> Components:
    components: Components = http.app.state.components
    return components


def streamed(lines: AsyncIterator[bytes]) -> Response:
    # The header keeps nginx from holding heartbeats back.
    return StreamingResponse(lines, media_type=BINARY, headers={"X-Accel-Buffering": "no"})

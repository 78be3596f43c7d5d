"""The ASGI application: the routes, the guards in front of them, and one form for every error."""

from importlib.metadata import version

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic.json_schema import models_json_schema
from sqlalchemy.exc import SQLAlchemyError
from starlette.types import ASGIApp

from cukiln_server import metrics, schemas
from cukiln_server.access import Keyring
from cukiln_server.bodies import describe_problems
from cukiln_server.dashboard import data, page
from cukiln_server.farm import Farm
from cukiln_server.gauges import Gauges
from cukiln_server.guards import HEALTH_PATHS, Guards
from cukiln_server.hits import ServeHits
from cukiln_server.request_ids import IdentifyRequests
from cukiln_server.routes import router
from cukiln_server.upkeep_schemas import PurgeBody


def create_app(farm: Farm, guards: Guards, gauges: Gauges) -> ASGIApp:
    return IdentifyRequests(guards.around(ServeHits(_routed(farm, guards.keyring, gauges), farm)))


def _routed(farm: Farm, keyring: Keyring, gauges: Gauges) -> FastAPI:
    # No /docs: its page would load scripts from outside.
    app = FastAPI(title="cuKiln", version=version("cukiln"), docs_url=None, redoc_url=None)
    app.state.farm = farm
    app.state.keyring = keyring
    app.state.gauges = gauges
    app.include_router(router)
    for part in (metrics, data, page):
        app.include_router(part.router, responses=router.responses)

    @app.exception_handler(RequestValidationError)
    async def refuse_parameters(_: Request, error: RequestValidationError) -> JSONResponse:
        return JSONResponse({"detail": describe_problems(error.errors())}, 422)

    @app.exception_handler(SQLAlchemyError)
    async def admit_sql_fault(_: Request, __: SQLAlchemyError) -> JSONResponse:
        return JSONResponse({"detail": "the database cannot be read"}, 503)

    bodies = (
        schemas.SourceBody,
        schemas.BytecodeBody,
        schemas.NvrtcBody,
        schemas.Report,
        schemas.Replay,
        PurgeBody,
    )
    _, described = models_json_schema(
        [(body, "validation") for body in bodies], ref_template="#/components/schemas/{model}"
    )
    spec = app.openapi()
    spec["components"]["schemas"].update(described["$defs"])
    spec["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
    spec["security"] = [{"token": []}]
    for path in HEALTH_PATHS:
        spec["paths"][path]["get"]["security"] = []
    return app

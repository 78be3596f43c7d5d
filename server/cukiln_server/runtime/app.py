"""The ASGI application: the endpoints, the guards before them, and one form for every error."""

from collections.abc import Callable
from functools import cache, partial
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic.json_schema import models_json_schema
from redis.exceptions import RedisError
from sqlalchemy.exc import SQLAlchemyError
from starlette.types import ASGIApp

from cukiln_compilers.all_compilers import BY_FOLDER
from cukiln_core.errors import CacheError, ConfigurationError
from cukiln_server.api.components import Components
from cukiln_server.api.endpoints import (
    compiling,
    maintenance,
    prefetch,
    records,
    status,
    toolchains,
    tuning,
    uploads,
)
from cukiln_server.api.hits import ServeHits
from cukiln_server.api.request_ids import IdentifyRequests
from cukiln_server.api.validation import describe_problems
from cukiln_server.auth.guards import HEALTH_PATHS, Guards
from cukiln_server.auth.token_cache import TokenCache
from cukiln_server.dashboard import endpoints, page
from cukiln_server.schemas import (
    InstallBody,
    LeaseBody,
    PrefetchBody,
    Problem,
    PurgeBody,
    Replay,
    Report,
    RunBody,
    TuningBody,
)
from cukiln_store.store import StoreError

_PROBLEMS: dict[type[Exception], Callable[[Any], tuple[int, str]]] = {
    RequestValidationError: lambda error: (422, describe_problems(error.errors())),
    ConfigurationError: lambda error: (422, str(error)),
    CacheError: lambda error: (503, error.detail),
    SQLAlchemyError: lambda _: (503, "the database cannot be read"),
    RedisError: lambda _: (503, "the queue cannot be reached"),
    StoreError: lambda error: (503, str(error)),
}


def create_app(components: Components, token_cache: TokenCache) -> ASGIApp:
    hits = ServeHits(_with_endpoints(components, token_cache), components)
    return IdentifyRequests(Guards(hits, token_cache, page.FILES))


def _with_endpoints(components: Components, token_cache: TokenCache) -> FastAPI:
    # No /docs: its page would load scripts from outside.
    app = FastAPI(
        title="cuKiln",
        summary="A compile server with a shared cache for GPU kernels",
        version=version("cukiln"),
        docs_url=None,
        redoc_url=None,
    )
    app.state.components = components
    app.state.token_cache = token_cache
    for part in (
        compiling,
        uploads,
        prefetch,
        tuning,
        toolchains,
        status,
        records,
        maintenance,
        endpoints,
        page,
    ):
        app.include_router(
            part.router, responses={"4XX": {"model": Problem}, 503: {"model": Problem}}
        )
    for kind in _PROBLEMS:
        app.add_exception_handler(kind, _as_problem)
    app.openapi = cache(partial(_describe, app))  # type: ignore[method-assign]
    return app


def _describe(app: FastAPI) -> dict[str, Any]:
    """Makes the OpenAPI text, which takes too long to make at every start."""
    bodies = [compiler.request_model() for compiler in BY_FOLDER.values()] + [
        InstallBody,
        LeaseBody,
        PrefetchBody,
        PurgeBody,
        Replay,
        Report,
        RunBody,
        TuningBody,
    ]
    _, described = models_json_schema(
        [(body, "validation") for body in bodies], ref_template="#/components/schemas/{model}"
    )
    spec = FastAPI.openapi(app)
    spec["components"]["schemas"].update(described["$defs"])
    spec["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
    spec["security"] = [{"token": []}]
    for path in HEALTH_PATHS:
        spec["paths"][path]["get"]["security"] = []
    return spec


async def _as_problem(_: Request, error: Exception) -> JSONResponse:
    describe = next(_PROBLEMS[kind] for kind in type(error).__mro__ if kind in _PROBLEMS)
    status_code, detail = describe(error)
    return JSONResponse({"detail": detail}, status_code)

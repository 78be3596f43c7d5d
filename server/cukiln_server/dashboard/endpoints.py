"""The dashboard's data. A key opens an entry, so only operators see keys."""

import asyncio
import re
from collections.abc import Callable
from typing import Annotated, Any

import fastapi
from fastapi import APIRouter, HTTPException, Path, Response

from cukiln_compilers.all_compilers import COMPILERS
from cukiln_core.entries import CachedResult
from cukiln_core.requests import Key
from cukiln_core.values import canonical_json
from cukiln_server.api.components import GIVES_BYTES, KeyInPath, components_of
from cukiln_server.auth.token_cache import (
    has_role,
    is_operator,
    needs_no_worker,
    require_operator,
    require_trusted,
)
from cukiln_server.dashboard import entries, figures, lists, run_page
from cukiln_server.dashboard.problems import problems
from cukiln_server.dashboard.view import View
from cukiln_server.db.requests import keys_beginning
from cukiln_server.db.tables import FACETS, Row
from cukiln_server.headers import BINARY
from cukiln_store.shared_cache import read_result

_ON_THE_OVERVIEW = 6
_Text = Annotated[str, Path(pattern=r"^[^\x00]{1,200}$")]

router = APIRouter(prefix="/v1/dashboard", tags=["private"])  # only the page may rely on these


@router.get("/health")
async def get_health(http: fastapi.Request) -> Response:
    """The farm as it is now, and what this caller may open. It needs no SQL."""
    components, token = components_of(http), http.user
    health, is_trusted = await components.health.take(), not token.job_prefix
    found = problems(health, components.settings, needs_no_worker(http))
    return _json(
        problems=[
            each._asdict() | ({} if is_operator(http) else {"command": ""}) for each in found
        ],
        may={
            "browse": is_trusted,
            "explain": is_trusted and has_role(token, "compile"),
            "operate": is_operator(http),
        },
        workers=[
            {
                name: getattr(worker, name)
                for name in ("name", "slots", "gpus", "missing_confinement")
            }
            | {"compilers": _compilers_of(worker.toolchains)}
            for worker in health.workers
        ],
        jobs=health.queue and health.queue.jobs,
        memory=health.memory and health.memory._asdict(),
        store=health.store and health.store._asdict(),
        toolchains={
            identity: COMPILERS[stage].describe(toolchain)
            for toolchain in components.catalog.all()
            for stage, identity in toolchain.compilers.items()
            if stage in COMPILERS
        },
    )


@router.get("/overview")
async def get_overview(http: fastapi.Request) -> Response:
    """The figures, and the start of each list that the caller may open."""
    require_trusted(http, "read")  # it names other jobs and their kernels
    view, operates = (
        View.of(http.query_params, _ON_THE_OVERVIEW)._replace(offset=0),
        is_operator(http),
    )

    def everything(connection: Any) -> Row:
        page = figures.overview(connection, view)
        page |= {"miss_kinds": lists.miss_kinds(connection, view)}
        page |= {"runs": lists.runs(connection, view)}
        if has_role(http.user, "compile"):
            page["misses"] = lists.misses(connection, view, operates)
        if operates:
            page["uploaders"] = entries.uploaders(connection, view)
        failures = lists.failures(connection, view)
        return page | {"failures": failures if operates else {"total": failures["total"]}}

    return await _reading(http, everything)


@router.get("/by/{facet}")
async def list_values(http: fastapi.Request, facet: _Text) -> Response:
    require_trusted(http, "read")
    if facet not in FACETS:
        raise HTTPException(404, "There is no such list.")
    return await _reading(http, figures.breakdown, View.of(http.query_params), facet)


@router.get("/misses")
async def list_misses(http: fastapi.Request) -> Response:
    require_trusted(http, "compile")
    return await _reading(http, lists.misses, View.of(http.query_params), is_operator(http))


@router.get("/failures")
async def list_failures(http: fastapi.Request) -> Response:
    require_operator(http)
    return await _reading(http, lists.failures, View.of(http.query_params))


@router.get("/runs")
async def list_runs(http: fastapi.Request) -> Response:
    require_trusted(http, "read")
    return await _reading(http, lists.runs, View.of(http.query_params))


@router.get("/runs/{run_id}")
async def describe_run(http: fastapi.Request, run_id: _Text) -> Response:
    rights = has_role(http.user, "compile"), is_operator(http)
    run = await components_of(http).write_buffer.read(run_page.describe, run_id, *rights)
    if not (run and run["job"].startswith(http.user.job_prefix or "")):
        raise HTTPException(404, "No run has this id. It may be older than the server keeps.")
    return _json(**run)


@router.get("/tuning")
async def list_tuning_records(http: fastapi.Request) -> Response:
    require_operator(http)
    return await _reading(http, lists.tuning_records, View.of(http.query_params))


@router.get("/entries")
async def search_entries(http: fastapi.Request) -> Response:
    require_operator(http)
    return await _reading(http, entries.search, View.of(http.query_params))


@router.get("/entries/{start}")
async def describe_entry(http: fastapi.Request, start: _Text) -> Response:
    """By its key, or the start of it. `contents` is null once the cache has lost it."""
    require_operator(http)
    read = components_of(http).write_buffer.read
    is_a_start = re.fullmatch(entries.KEY_START, start := start.lower())
    if len(keys := await read(keys_beginning, start) if is_a_start else []) != 1:
        how_many = "Several entries have" if keys else "No entry has"
        raise HTTPException(404, f"{how_many} a key that begins so. Give at least 4 of its digits.")
    found = await read(entries.entry, keys[0])
    cached, from_source = [await _result(http, found[name]) for name in ("key", "source_key")]
    return _json(**found, contents=cached and entries.contents_of(cached, from_source))


@router.get("/entries/{key}/source")
async def get_source(http: fastapi.Request, key: KeyInPath) -> Response:
    require_operator(http)
    return await _reading(http, lambda sql: {"texts": [*entries.sources(sql, key).items()]})


@router.get("/entries/{key}/outputs/{name}", **GIVES_BYTES)
async def download_output(http: fastapi.Request, key: KeyInPath, name: _Text) -> Response:
    """Gives one bare output of an entry. This is not counted as a hit."""
    require_operator(http)
    if not ((cached := await _result(http, key)) and (output := cached.final.outputs.get(name))):
        raise HTTPException(404, "the cache has no such output for this key")
    return Response(output, media_type=BINARY)


async def _result(http: fastapi.Request, key: Key) -> CachedResult | None:
    stored = await read_result(components_of(http).cache.shared, key)  # looking is no use of it
    return await asyncio.to_thread(CachedResult.from_bytes, stored, key) if stored else None


def _compilers_of(toolchains: list[Any]) -> list[str]:
    offered = ((c, each) for each in toolchains for c in COMPILERS.values() if c.queues(each))
    return [*dict.fromkeys(compiler.describe(toolchain) for compiler, toolchain in offered)]


async def _reading(
    http: fastapi.Request, query: Callable[..., Row], *arguments: object
) -> Response:
    return _json(**await components_of(http).write_buffer.read(query, *arguments))


def _json(**members: object) -> Response:
    headers = {"Cache-Control": "no-store"}
    return Response(canonical_json(members), media_type="application/json", headers=headers)

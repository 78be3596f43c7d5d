"""The endpoints that say which compilers the farm has, and ask it for more."""

import fastapi
from fastapi import APIRouter, HTTPException, Response

from cukiln_compilers.all_compilers import COMPILERS
from cukiln_core.jobs import Install
from cukiln_core.toolchains import ANY
from cukiln_server import schemas
from cukiln_server.api.bodies import documented, read_body
from cukiln_server.api.components import KeyInPath, components_of
from cukiln_server.auth.token_cache import require_trusted, writer_of

_FINAL_STAGES = [stage for stage, compiler in COMPILERS.items() if not compiler.next_stage]

router = APIRouter()


@router.get("/v1/toolchains")
async def get_toolchains(
    http: fastapi.Request,
    frontend: str | None = None,
    assembler: str = ANY,
    nvrtc: str | None = None,
    fingerprint: str = "",
) -> schemas.Toolchains:
    """Picks the toolchain for a client that has this cuda-tile and these compilers, or "any"."""
    registry = components_of(http).registry
    await registry.refresh()
    required = {stage: each for stage, each in http.query_params.items() if stage in _FINAL_STAGES}
    chosen = components_of(http).catalog.choose(frontend, required or {"assembler": assembler})
    return schemas.Toolchains(
        chosen=chosen and chosen.to_json(),
        offered=[toolchain.to_json() for toolchain in registry.toolchains],
        installs=bool(registry.installers),
        installers=registry.installers,
        purge_epoch=components_of(http).purges.epoch,
        identity=registry.identity(fingerprint),
        may_upload=bool(writer_of(http)),
        role=http.user.role,
        is_untrusted=bool(http.user.job_prefix),
    )


@router.get("/v1/toolkit-includes/{nvrtc}")
async def get_toolkit_includes(http: fastapi.Request, nvrtc: KeyInPath) -> Response:
    """What each header of this NVRTC's toolkit includes, for a client that has no copy of them."""
    published = await components_of(http).catalog.published(f"toolkit-includes:{nvrtc}")
    if not published:
        raise HTTPException(404, "no worker has published the headers of this NVRTC")
    return Response(published, media_type="application/json")


@router.post("/v1/installs", openapi_extra=documented(schemas.InstallBody))
async def add_install(http: fastapi.Request, dry_run: bool = False) -> schemas.InstallView:
    """Asks the workers to install a compiler. They offer it only if it has this identity."""
    require_trusted(http, "compile")
    wanted = Install(**(await read_body(http, schemas.InstallBody)).model_dump())
    state, detail = await components_of(http).registry.ask_to_install(wanted, dry_run)
    return schemas.InstallView(state=state, detail=detail)

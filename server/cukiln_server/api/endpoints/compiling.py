"""The endpoints that give entries: from the cache, or once they have been built."""

from typing import Annotated, Any, Literal

import fastapi
from fastapi import APIRouter, HTTPException, Query, Response

from cukiln_compilers.all_compilers import BY_FOLDER
from cukiln_compilers.compiler import Compiler
from cukiln_compilers.schema import DIGEST_PATTERN
from cukiln_core.replies import LeaseWanted
from cukiln_server.api.bodies import documented, read_request
from cukiln_server.api.compile_call import CallOptions, CompileCall
from cukiln_server.api.components import GIVES_BYTES, KeyInPath, VariablesInQuery
from cukiln_server.api.hits import ENTRIES_PATH

_Timeout = Annotated[
    float | None,
    Query(gt=0, allow_inf_nan=False, description="Stop waiting after this much assembler time"),
]
_Priority = Annotated[
    Literal["launch", "prewarm"], Query(description="Prewarming takes only idle workers")
]
_Program = Annotated[
    str | None,
    Query(pattern=DIGEST_PATTERN, description="On a miss, compile the rest of this program ahead"),
]
_Position = Annotated[int, Query(ge=0, description="How many keys the program has used so far")]
_Lease = Annotated[
    LeaseWanted | None, Query(description="When the caller offers to build and upload the entry")
]

router = APIRouter()


@router.get(ENTRIES_PATH + "{key}", **GIVES_BYTES)
async def get_entries(key: KeyInPath) -> Response:
    """The entries that answer the request with this key."""
    raise HTTPException(404, "no entry has this key")  # ServeHits has answered if one has


def _add_endpoint(compiler: Compiler[Any]) -> None:
    async def compile(
        http: fastapi.Request,
        timeout: _Timeout = None,
        priority: _Priority = "launch",
        program: _Program = None,
        position: _Position = 0,
        mode_set_by: VariablesInQuery = "",
        lease: _Lease = None,
    ) -> Response:
        is_prewarm = priority == "prewarm"
        options = CallOptions(timeout, is_prewarm, program, position, mode_set_by, lease)
        return await CompileCall(http, await read_request(http, compiler), options).answer()

    async def without_timeout(
        http: fastapi.Request,
        priority: _Priority = "launch",
        program: _Program = None,
        position: _Position = 0,
        mode_set_by: VariablesInQuery = "",
        lease: _Lease = None,
    ) -> Response:
        return await compile(http, None, priority, program, position, mode_set_by, lease)

    router.post(
        f"/v1/compile/{compiler.route}",
        name=f"compile_{compiler.route}",
        description=f"Compiles with {compiler.program}. The reply is lines of JSON, then entries.",
        openapi_extra=documented(compiler.request_model()),
        **GIVES_BYTES,
    )(compile if compiler.takes_timeout else without_timeout)


for _compiler in BY_FOLDER.values():
    _add_endpoint(_compiler)

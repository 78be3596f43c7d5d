"""The page's files. They hold no data, so they need no token."""

from collections.abc import Awaitable, Callable
from importlib.metadata import distribution
from pathlib import Path

from fastapi import APIRouter, Request, Response
from fastapi.responses import FileResponse

_STATIC = Path(__file__).with_name("static")
_PLOTLY = Path(str(distribution("plotly").locate_file("plotly/package_data/plotly.min.js")))
FILES = {
    "/": _STATIC / "index.html",
    "/static/plotly.min.js": _PLOTLY,
    **{f"/static/{path.name}": path for path in _STATIC.iterdir()},
}
_HEADERS = {
    # Plotly writes its own styles. No script but ours can run, and nothing leaves this server.
    "Content-Security-Policy": "default-src 'self'; style-src 'self' 'unsafe-inline'; "
    "img-src 'self' data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def _sending(path: Path) -> Callable[[Request], Awaitable[Response]]:
    async def send(request: Request) -> Response:
        whole = FileResponse(path, headers=_HEADERS, stat_result=path.stat())
        # A browser that keeps Plotly's 5 MB also keeps the code that it has compiled from them.
        if request.headers.get("if-none-match") == (etag := whole.headers["etag"]):
            return Response(status_code=304, headers=_HEADERS | {"ETag": etag})
        return whole

    return send


router = APIRouter(include_in_schema=False)
for _url, _path in FILES.items():
    router.add_api_route(_url, _sending(_path))

"""The page's files. They hold no data, so they need no token."""

from collections.abc import Awaitable, Callable
from importlib.metadata import distribution
from pathlib import Path

from fastapi import APIRouter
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


def _sending(path: Path) -> Callable[[], Awaitable[FileResponse]]:
    async def send() -> FileResponse:
        return FileResponse(path, headers=_HEADERS)

    return send


router = APIRouter(include_in_schema=False)
for _url, _path in FILES.items():
    router.add_api_route(_url, _sending(_path))

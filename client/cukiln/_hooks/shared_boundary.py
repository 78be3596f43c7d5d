"""Gives the hooks of one program one boundary, and so one wait budget and one warning."""

from cukiln._compile.boundary import Boundary
from cukiln._settings import Settings

_open: dict[Settings, Boundary] = {}


def boundary_for(settings: Settings) -> Boundary:
    key = settings._replace(started_at=0)
    return _open.get(key) or _open.setdefault(key, Boundary(settings))


def close_boundary(settings: Settings) -> None:
    if boundary := _open.pop(settings._replace(started_at=0), None):
        boundary.close()

"""The client's CUKILN_* variables, parsed once for each client."""

import os
import time
from collections.abc import Iterator
from typing import Literal, NamedTuple, cast
from urllib.parse import urlsplit

from cukiln_compilers import FRAMEWORKS, HOOKED, Framework
from cukiln_compilers.files import absolute, status
from cukiln_core.errors import ConfigurationError
from cukiln_core.limits import DEFAULT_PORT, MAX_JOB_LENGTH, WAIT_BUDGET_SECONDS
from cukiln_core.setting_formats import PathMap, amount, choice, is_on, parse_path_map

# `cukiln run` sets these for its processes.
STARTED_AT_VARIABLE = "_CUKILN_STARTED_AT"
RUN_LOG_VARIABLE = "_CUKILN_RUN_LOG"
RECORDING_VARIABLE = "_CUKILN_RECORDING"
# A process with another id was forked after cuKiln was set up.
FIRST_PID = os.getpid()

Tuning = Literal["off", "share", "refresh"]

_TUNINGS: tuple[Tuning, ...] = ("off", "share", "refresh")
_FRONTENDS = tuple(framework.folder for framework in HOOKED)
_MAX_WAIT_SECONDS = 900
_DEFAULT_CACHE_BYTES = 2 << 30


class Settings(NamedTuple):
    url: str | None  # None for no server at all
    token: str | None
    job_label: str
    strict: bool
    cache_dir: str | None
    cache_bytes: int
    path_map: PathMap
    wait_seconds: float = WAIT_BUDGET_SECONDS
    recording_dir: str = ""  # under `cukiln run --export`
    warns: bool = True
    cache_dir_problem: str = ""  # why there is no local cache, though it is not off
    bundles: tuple[str, ...] = ()
    stages_from_server: tuple[str, ...] = ()  # whose compiler is taken even if this machine has one
    prefetches: bool = False  # if so, the server also learns what this program uses
    uploads: bool = True  # as far as the server allows
    tuning: Tuning = "off"
    shares_graphs: bool = False
    frontends: tuple[str, ...] = ()  # those to hook, or none for all of them
    started_at: float = 0  # when this process began, or the `cukiln run` above it
    is_installed: bool = True  # False for checked kernels in a program that never asked for cuKiln
    is_cache_private: bool = False  # a folder that the user has named may be meant for sharing

    def hooks(self, frontend: str) -> bool:
        return frontend in (self.frontends or _FRONTENDS)

    def with_shims(self) -> list[Framework]:
        return [each for each in HOOKED if each.has_shims and self.hooks(each.folder)]


def read_settings(url: str | None = None, token: str | None = None) -> Settings:
    token = token or _text("CUKILN_TOKEN") or None
    if token and not (token.isascii() and token.isprintable()):
        raise ConfigurationError("the token (CUKILN_TOKEN) may hold only printable ASCII")
    if len(job_label := _text("CUKILN_JOB")) > MAX_JOB_LENGTH or not job_label.isprintable():
        raise ConfigurationError(f"CUKILN_JOB must be up to {MAX_JOB_LENGTH} printable characters")
    bundles = tuple(map(absolute, filter(None, _text("CUKILN_BUNDLES").split(os.pathsep))))
    cache_dir, cache_dir_problem = _cache_dir(_text("CUKILN_CACHE_DIR"))
    cache_bytes = _cache_bytes(_text("CUKILN_CACHE_SIZE"))
    if bundles and not _text("CUKILN_CACHE_DIR") and not _can_be_written(cache_dir):
        cache_bytes, cache_dir_problem = 0, ""  # as in a read-only image
    return Settings(
        url=_validated_url(url or _text("CUKILN_URL") or f"http://127.0.0.1:{DEFAULT_PORT}"),
        token=token,
        job_label=job_label,
        strict=is_on(os.environ, "CUKILN_STRICT"),
        cache_dir=cache_dir,
        cache_dir_problem=cache_dir_problem,
        cache_bytes=cache_bytes,
        is_cache_private=not _text("CUKILN_CACHE_DIR"),
        path_map=parse_path_map(_text("CUKILN_PATH_MAP")),
        bundles=bundles,
        stages_from_server=tuple(_stages_from_server()),
        wait_seconds=_wait_seconds(_text("CUKILN_WAIT_SECONDS")),
        recording_dir=_text(RECORDING_VARIABLE),
        prefetches=_is_on_unless_off("CUKILN_PREFETCH"),
        uploads=_is_on_unless_off("CUKILN_UPLOAD"),
        tuning=choice(os.environ, "CUKILN_TUNING", _TUNINGS) or "off",
        shares_graphs=choice(os.environ, "CUKILN_GRAPHS", ("off", "share")) == "share",
        frontends=_frontends(_text("CUKILN_FRONTENDS")),
        started_at=float(os.environ.get(STARTED_AT_VARIABLE) or time.time()),
    )


def _text(name: str) -> str:
    return os.environ.get(name, "").strip()


def _is_on_unless_off(name: str) -> bool:
    return not _text(name) or is_on(os.environ, name)


def _stages_from_server() -> Iterator[str]:
    for framework in FRAMEWORKS:
        variable = framework.choice_variable
        if variable and choice(os.environ, variable, ("own", "server")) == "server":
            yield framework.load("compiler").COMPILER.stage


def _wait_seconds(given: str) -> float:
    try:
        return cast(float, amount(_MAX_WAIT_SECONDS).parse(given)) if given else WAIT_BUDGET_SECONDS
    except ValueError as error:
        raise ConfigurationError(f"CUKILN_WAIT_SECONDS: {error}") from None


def _frontends(given: str) -> tuple[str, ...]:
    names = tuple(filter(None, (name.strip() for name in given.lower().split(","))))
    if (given and not names) or set(names) - set(_FRONTENDS):
        allowed = ", ".join(_FRONTENDS)
        raise ConfigurationError(f"CUKILN_FRONTENDS must list some of {allowed}, not {given!r}")
    return names


def _validated_url(url: str) -> str | None:
    if url.lower() == "off":
        return None
    try:
        parts = urlsplit(url)
        is_usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_usable = False
    if not (is_usable and url.isascii() and url.isprintable()) or set(url) & set("@?# "):
        raise ConfigurationError(
            "the server's URL (CUKILN_URL) must look like http://HOST:PORT or https://HOST/PATH, "
            "in ASCII, with no user, query or space; or be 'off'"
        )
    return url.rstrip("/")


def _cache_dir(given: str) -> tuple[str | None, str]:
    """Gives the local cache's folder, or None and the reason why there is none."""
    if given.lower() == "off":
        return None, ""
    default = os.path.join(_text("XDG_CACHE_HOME") or "~/.cache", "cukiln")
    if (folder := os.path.expanduser(given or default)).startswith("~"):
        return None, f"there is no home folder for {folder}, so set CUKILN_CACHE_DIR"
    return os.path.normpath(absolute(folder)), ""


def _can_be_written(folder: str | None) -> bool:
    while folder and not status(folder):
        folder = os.path.dirname(folder)
    return bool(folder and os.access(folder, os.W_OK))


def _cache_bytes(given: str) -> int:
    if given and not given.isdecimal():
        raise ConfigurationError(f"CUKILN_CACHE_SIZE must be a number of bytes, not {given!r}")
    return int(given or _DEFAULT_CACHE_BYTES)

"""The settings of servers and workers, each declared once.

A declaration gives the flag, the CUKILN_* variable, the check, the help and the row in the manual.
It is not pydantic-settings, since `cukiln --help` builds these flags in an install that has no
pydantic, and every command would pay 0.15 s to import it.
"""

import os
from pathlib import Path
from typing import Annotated, NamedTuple

from cukiln_core.cores import usable_cores
from cukiln_core.jobs import Lease
from cukiln_core.limits import DEFAULT_PORT
from cukiln_core.setting_formats import STORE, SWITCH, Format, amount, number, path, url

_CORES = usable_cores()
_DATA_DIR = Path(os.environ.get("XDG_DATA_HOME") or "~/.local/share", "cukiln")
_REDIS, _POSTGRES = url("redis", "rediss", "unix"), url("postgresql", "postgres")
_BOTH, _SQL = "serve, worker", "serve, token"


class Setting(NamedTuple):
    commands: str
    format: Format
    meaning: str
    default_in_words: str = ""  # where the value itself would not say enough


# fmt: off
class ServiceSettings(NamedTuple):
    host: Annotated[str, Setting("serve", Format("HOST", str),
        "The address to listen on. Beyond loopback the server needs tokens")] = "127.0.0.1"
    port: Annotated[int, Setting("serve", number(0, 65535),
        "The port to listen on; 0 picks a free one")] = DEFAULT_PORT
    workers: Annotated[int, Setting("serve", number(0, 1024),
        "The slots of the server's own worker; 0 for no worker", "one for each core")] = _CORES
    slots: Annotated[int, Setting("worker", number(1, 1024),
        "How many jobs of each stage run at once", "one for each core")] = _CORES
    data_dir: Annotated[Path, Setting("serve, worker, token, toolchain", path("FOLDER"),
        "Holds cukiln.sqlite, the store, the embedded Redis's files, and added toolchains",
        "$XDG_DATA_HOME/cukiln, or ~/.local/share/cukiln")] = _DATA_DIR
    database_url: Annotated[str | None, Setting(_SQL, _POSTGRES,
        "A postgresql:// URL, with libpq's options as a query", "SQLite")] = None
    redis_cache_url: Annotated[str | None, Setting(_BOTH, _REDIS,
        "The Redis for entries: redis://, rediss:// or unix://, with redis-py's options as a query",
        "embedded")] = None
    redis_queue_url: Annotated[str | None, Setting(_BOTH, _REDIS,
        "The Redis for jobs. Give both URLs or neither", "embedded")] = None
    cache_mb: Annotated[int, Setting("serve", number(1, 1 << 24),
        "The embedded Redis's memory for entries. The least recently used go first")] = 1024
    store_url: Annotated[str | None, Setting("serve", STORE,
        "The durable store behind Redis: a folder, an s3://, gs:// or az:// URL, or off",
        "store/ in the data folder, or off with --database-url")] = None
    store_gb: Annotated[float, Setting("serve", amount(1 << 20),
        "The durable store's size. The least recently used go first")] = 20
    memory_mb: Annotated[int, Setting("serve", number(0, 1 << 24),
        "The server's own memory for recently used entries")] = 128
    retention_days: Annotated[int, Setting("serve", number(0, 36500),
        "Runs and counts older than this, and requests unused for as long, are deleted hourly. "
        "Entries stay", "0, for ever")] = 0
    queue_limit: Annotated[int, Setting("serve", number(1, 100_000),
        "How many different kernels one server works on at once")] = 256
    require_tokens: Annotated[bool, Setting("serve", SWITCH,
        "Requires tokens on loopback too. Set it to serve other users, or behind a proxy",
        "off")] = False
    tls_cert: Annotated[Path | None, Setting("serve", path("FILE"),
        "A PEM chain; the server then speaks only HTTPS", "none")] = None
    tls_key: Annotated[Path | None, Setting("serve", path("FILE"),
        "The chain's unencrypted key", "in the chain's file")] = None
    job_seconds: Annotated[float, Setting(_BOTH, number(1, 600),
        "The time limit for one job")] = 300
    job_memory_mb: Annotated[int, Setting(_BOTH, number(64, 1 << 24),
        "The address space for each process of a job")] = 8192
    drain_seconds: Annotated[int, Setting(_BOTH, number(0, 3600),
        "How long SIGTERM waits for running work")] = 30
    allow_unconfined: Annotated[bool, Setting(_BOTH, SWITCH,
        "Takes source and NVRTC jobs even if the sandbox probe fails. It is implied for "
        "a server with embedded Redis that requires no tokens", "off")] = False
    install_toolchains: Annotated[bool | None, Setting(_BOTH, SWITCH,
        "Has this worker install a client's published compiler, if no worker has it",
        "on for a server that requires no tokens, and off elsewhere")] = None
    toolchain_mb: Annotated[int, Setting(_BOTH, number(1, 1 << 24),
        "Disk space for toolchains installed on demand. The least recently used go first")] = 4096
    lease: Lease = Lease()  # every process of a farm must have the same

    @property
    def toolchain_dir(self) -> Path:
        return self.data_dir.expanduser() / "toolchains"

    @property
    def durable_store(self) -> str | None:
        """Servers that share a database must share their store too, so they get no default."""
        default = "off" if self.database_url else str(self.data_dir.expanduser() / "store")
        return None if (url := self.store_url or default) == "off" else url

    def __repr__(self) -> str:
        return "ServiceSettings(...)"  # the URLs may hold passwords
# fmt: on


SETTINGS: dict[str, Setting] = {
    name: declared.__metadata__[0]
    for name, declared in ServiceSettings.__annotations__.items()
    if hasattr(declared, "__metadata__")
}

"""A server's settings, as `cukiln serve` has parsed them."""

from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class ServiceSettings:
    host: str
    port: int
    data_dir: Path
    database_url: str | None = field(repr=False)  # None for SQLite
    redis_urls: tuple[str, str] | None = field(repr=False)  # cache and queue; None to embed them
    cache_bytes: int
    memory_bytes: int
    retention_days: int  # 0 for ever
    queue_limit: int
    require_tokens: bool
    tls_cert: Path | None
    tls_key: Path | None
    drain_seconds: int

"""The SQL record. Times are seconds since 1970. A test holds this equal to the migrations."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, cast

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite

from cukiln_core.replies import OUTCOMES
from cukiln_core.requests import Key

Row = dict[str, Any]

FACETS = ("job", "kernel", "route", "target", "mode", "toolchain")  # what the dashboard filters by
_KEY_BYTES = 32
_KEYS_AT_ONCE = 200

metadata = sa.MetaData()


class Facets(NamedTuple):
    """All of a request's but the job. One that is not known is empty."""

    kernel: str = ""
    route: str = ""
    target: str = ""
    mode: str = ""
    toolchain: str = ""


# Each request that a job or an upload answered, whole, so that any entry can be built again.
requests = sa.Table(
    "requests",
    metadata,
    sa.Column("key", sa.String(64), primary_key=True),
    sa.Column("route", sa.String, nullable=False),
    sa.Column("kernel", sa.String, nullable=False, index=True),
    sa.Column("assembler", sa.String(64), nullable=False),
    sa.Column("target", sa.String, nullable=False),
    sa.Column("mode", sa.String, nullable=False),
    sa.Column("memcheck", sa.Boolean, nullable=False),
    sa.Column("body", sa.LargeBinary, nullable=False),  # the request's JSON, compressed with zlib
    sa.Column("bytecode_key", sa.String(64), nullable=False, index=True),
    # These two describe the main output, whatever its name is.
    sa.Column("cubin_sha256", sa.String(64), nullable=False),
    sa.Column("cubin_bytes", sa.Integer, nullable=False),
    sa.Column("created_at", sa.Double, nullable=False, index=True),
    sa.Column("seconds", sa.Double, nullable=False, server_default="0"),  # of its own stage
    sa.Column("purged_at", sa.Double),  # unless it has been built since
    sa.Column("names", sa.String, nullable=False, server_default="", index=True),  # case-folded
    sa.Column("writer", sa.String),  # of its own entry as last built; null for an older worker's
    # With what the dashboard filters by, so that counting uploads reads no row.
    sa.Index("ix_requests_writer", "created_at", "writer", "route", "target", "mode", "assembler"),
)

# Each run of a compiler. For an upload, `worker` names its writer.
runs = sa.Table(
    "runs",
    metadata,
    sa.Column("id", sa.String(32), primary_key=True),
    sa.Column("key", sa.String(64), nullable=False, index=True),
    sa.Column("stage", sa.String, nullable=False, index=True),
    sa.Column("worker", sa.String, nullable=False),
    sa.Column("seconds", sa.Double, nullable=False),
    sa.Column("failure", sa.Text),
    sa.Column("ended_at", sa.Double, nullable=False),
)
_has_failed = runs.c.failure.is_not(None)
sa.Index("ix_runs_failed", runs.c.ended_at, sqlite_where=_has_failed, postgresql_where=_has_failed)

# Outcomes and reasons by the minute. Nothing adds to it, and retention empties it: see `usage`.
counts = sa.Table(
    "counts",
    metadata,
    sa.Column("minute", sa.BigInteger, primary_key=True),
    sa.Column("kind", sa.String, primary_key=True),
    sa.Column("name", sa.String, primary_key=True),
    sa.Column("count", sa.BigInteger, nullable=False),
)

# The whole farm's totals, by day. rollups.py has the kinds.
rollups = sa.Table(
    "rollups",
    metadata,
    sa.Column("span", sa.Integer, primary_key=True),  # in minutes
    sa.Column("kind", sa.String, primary_key=True),
    sa.Column("name", sa.String, primary_key=True),
    sa.Column("minute", sa.BigInteger, primary_key=True),  # the span's first
    sa.Column("count", sa.BigInteger, nullable=False),
)

tokens = sa.Table(
    "tokens",
    metadata,
    sa.Column("name", sa.String, primary_key=True),
    sa.Column("sha256", sa.String(64), nullable=False, unique=True),
    sa.Column("role", sa.String, nullable=False),
    sa.Column("created_at", sa.Double, nullable=False),
    sa.Column("expires_at", sa.Double),
    sa.Column("job_prefix", sa.String),  # this and the next are set for an untrusted one
    sa.Column("max_jobs", sa.Integer),
    sa.Column("may_upload", sa.Boolean, nullable=False, server_default=sa.false()),
)

# How often each request was served, by the client's CUKILN_JOB, which may be empty.
uses = sa.Table(
    "uses",
    metadata,
    sa.Column("job", sa.String, primary_key=True),
    sa.Column("key", sa.String(64), primary_key=True, index=True),
    sa.Column("count", sa.BigInteger, nullable=False),
    sa.Column("last_used_at", sa.Double, nullable=False),
    sa.Column("is_untrusted", sa.Boolean, nullable=False, server_default=sa.false()),
)

# The release that each assembler prints, kept for when its workers have gone.
assemblers = sa.Table(
    "assemblers",
    metadata,
    sa.Column("identity", sa.String(64), primary_key=True),
    sa.Column("release", sa.String, nullable=False),
)

# Each request that was not a hit, and why. A row stands for `count` that were alike.
misses = sa.Table(
    "misses",
    metadata,
    sa.Column("id", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True),
    sa.Column("key", sa.String(64), nullable=False, index=True),
    sa.Column("created_at", sa.Double, nullable=False, index=True),
    sa.Column("kernel", sa.String, nullable=False, index=True),
    sa.Column("job", sa.String, nullable=False, index=True),
    sa.Column("kind", sa.String, nullable=False),  # one of a small set, to count by
    sa.Column("reason", sa.Text, nullable=False),
    sa.Column("compared_with", sa.String(64)),  # the key of the nearest earlier request
    # Copied from the request, and in the index, so that a filter needs no join.
    *(sa.Column(facet, sa.String, nullable=False, server_default="") for facet in FACETS[2:]),
    sa.Column("outcome", sa.String, nullable=False, server_default="compiled"),  # or "failed"
    sa.Column("count", sa.Integer, nullable=False, server_default="1"),
    sa.Index("ix_misses_kind", "kind", "created_at", *FACETS[2:], "count"),
)

# The log of purges. Numbered without gaps, so that a reader cannot miss one.
purges = sa.Table(
    "purges",
    metadata,
    sa.Column("number", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("epoch", sa.String(32), nullable=False),  # random: a new database repeats numbers
    sa.Column("purged", sa.LargeBinary, nullable=False),  # the keys, 32 bytes each
    sa.Column("created_at", sa.Double, nullable=False),
)

# Each toolchain that a worker has offered. A client needs it for its keys, even with no worker.
toolchains = sa.Table(
    "toolchains",
    metadata,
    sa.Column("sha256", sa.String(64), primary_key=True),  # of the body
    sa.Column("body", sa.Text, nullable=False),  # JSON
    sa.Column("default_at", sa.Double, nullable=False),  # when it last was a worker's own, or 0
)

# What workers have published of their compilers, compressed with zlib.
published = sa.Table(
    "published",
    metadata,
    sa.Column("topic", sa.String, primary_key=True),
    sa.Column("content", sa.LargeBinary, nullable=False),
)

# What autotuning sweeps found. Clients write these, so they are kept apart from entries.
tuning_records = sa.Table(
    "tuning_records",
    metadata,
    sa.Column("key", sa.String(64), primary_key=True),
    sa.Column("kernel", sa.String, nullable=False),
    sa.Column("compiler", sa.String(64), nullable=False),
    sa.Column("body", sa.Text, nullable=False),  # JSON
    sa.Column("created_at", sa.Double, nullable=False),
)

# The keys that a run of a program used, in order, as its client reported them.
working_sets = sa.Table(
    "working_sets",
    metadata,
    sa.Column("token", sa.String(64), primary_key=True),  # its SHA-256; empty without one
    sa.Column("program", sa.String(64), primary_key=True),
    sa.Column("job", sa.String, primary_key=True),
    sa.Column("variant", sa.String, primary_key=True),
    sa.Column("sha256", sa.String(64), primary_key=True),  # of the two lists
    sa.Column("entry_keys", sa.LargeBinary, nullable=False),
    sa.Column("tuning_keys", sa.LargeBinary, nullable=False),
    sa.Column("used_at", sa.Double, nullable=False),
    sa.Index("ix_working_sets_job", "token", "job"),
)

# What the durable store holds. It can be rebuilt from the store, and no hit reads it.
stored_entries = sa.Table(
    "stored_entries",
    metadata,
    sa.Column("key", sa.String(64), primary_key=True),
    sa.Column("compiler", sa.String(64), nullable=False),
    sa.Column("size", sa.Integer, nullable=False),
    sa.Column("created_at", sa.Double, nullable=False),
    sa.Column("used_at", sa.Double, nullable=False, index=True),
    sa.Column("writer", sa.String),
)


def _by_facet(name: str, *columns: sa.Column[Any]) -> sa.Table:
    """Declares a table of sums by facet. usage.py says what a grain and a span are."""
    return sa.Table(
        name,
        metadata,
        sa.Column("grain", sa.String, primary_key=True),
        sa.Column("span", sa.Integer, primary_key=True),
        sa.Column("minute", sa.BigInteger, primary_key=True),
        *(sa.Column(facet, sa.String, primary_key=True) for facet in FACETS),
        *columns,
        *(sa.Index(f"ix_{name}_{f}", "grain", "span", f, "minute") for f in FACETS[:2]),
    )


def _required(kind: Any, *names: str) -> Iterator[sa.Column[Any]]:
    return (sa.Column(name, kind, nullable=False) for name in names)


# Requests by outcome, and the compile time that they saved and took, in microseconds.
usage = _by_facet("usage", *_required(sa.BigInteger, *OUTCOMES, "saved", "built"))
# Reasons, and the buckets of latency and of the wait in the queue.
usage_counts = _by_facet(
    "usage_counts",
    sa.Column("kind", sa.String, primary_key=True),
    sa.Column("name", sa.String, primary_key=True),
    *_required(sa.BigInteger, "count"),
)

# The sums of all that retention has deleted, so that no metric's counter falls.
retired = sa.Table(
    "retired",
    metadata,
    sa.Column("kind", sa.String, primary_key=True),
    sa.Column("name", sa.String, primary_key=True),
    *_required(sa.BigInteger, "count"),
)

# Each request that got no result. `worker` is empty if it failed in the program's own frontend.
failures = sa.Table(
    "failures",
    metadata,
    sa.Column("id", sa.String(32), primary_key=True),
    sa.Column("created_at", sa.Double, nullable=False, index=True),
    *_required(sa.String, *FACETS, "key", "stage", "worker"),
    *_required(sa.Text, "log"),
)

# Each `cukiln run`, as its client reported it.
program_runs = sa.Table(
    "program_runs",
    metadata,
    sa.Column("id", sa.String(32), primary_key=True),
    sa.Column("started_at", sa.Double, nullable=False, index=True),
    *_required(sa.String, "job", "program"),
    *_required(sa.Boolean, "is_trusted"),  # whether its token may add to its label
    *_required(sa.Integer, "status", *OUTCOMES),
    *_required(sa.Double, "seconds", "waited", "saved"),
    *_required(sa.LargeBinary, "body"),  # its lists: JSON, compressed with zlib
    sa.Column("failed", sa.Integer, nullable=False, server_default="0"),
    sa.Column("hit_rate", sa.Double),
    sa.Index("ix_program_runs_job", "job", "started_at"),
)
# The kernels, targets, reasons and so on that occur in each.
program_run_facets = sa.Table(
    "program_run_facets",
    metadata,
    sa.Column("facet", sa.String, primary_key=True),
    sa.Column("value", sa.String, primary_key=True),
    sa.Column("run", sa.String(32), primary_key=True, index=True),
)


def packed(keys: Iterable[str]) -> bytes:
    return bytes.fromhex("".join(keys))


def unpacked(keys: bytes) -> list[Key]:
    return cast(list[Key], keys.hex(" ", _KEY_BYTES).split())


def in_chunks(keys: Sequence[str]) -> Iterator[Sequence[str]]:
    """Splits keys for an IN clause.

    Each length of list is another statement, and sqlite3 keeps 128 for a connection.
    """
    return (keys[at : at + _KEYS_AT_ONCE] for at in range(0, len(keys), _KEYS_AT_ONCE))


def begins(digest: sa.ColumnElement[str], start: str) -> sa.ColumnElement[bool]:
    """Gives the condition that a digest begins so. It is a range, so that an index serves it."""
    return digest.between(start.ljust(2 * _KEY_BYTES, "0"), start.ljust(2 * _KEY_BYTES, "f"))


def under_prefix(label: sa.ColumnElement[str], prefix: str | None) -> sa.ColumnElement[bool]:
    # Not LIKE, which ignores case in SQLite.
    return sa.func.substr(label, 1, len(prefix)) == prefix if prefix else sa.true()


def insert_for(database: sa.Connection | sa.Engine) -> Any:
    """Gives the `insert` that knows ON CONFLICT."""
    return postgresql.insert if database.dialect.name == "postgresql" else sqlite.insert


def storable(text: str) -> str:
    """Replaces what SQL cannot store.

    One surrogate or NUL would make Postgres refuse the whole batch.
    """
    return text.replace("\0", "?").encode(errors="replace").decode()


def adding(database: sa.Connection | sa.Engine, table: sa.Table) -> Any:
    """Gives an insert that adds its figures to those of a row that is already there."""
    insert = insert_for(database)(table)
    sums = {c.name: c + insert.excluded[c.name] for c in table.c if not c.primary_key}
    return insert.on_conflict_do_update(index_elements=table.primary_key, set_=sums)


def rows_of(connection: sa.Connection, query: sa.Executable) -> list[Row]:
    return [row._asdict() for row in connection.execute(query)]

"""Statistics that can be filtered, the runs of programs, and failures with their kernel and job."""

import time
from collections import Counter, defaultdict
from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0010"
down_revision = "0009"

_OUTCOMES = ("compiled", "joined", "hit", "local_hit", "fallback")
_FACETS = ("job", "kernel", "route", "target", "mode", "toolchain")
_DAY = 1440


def upgrade() -> None:
    figures = (*_OUTCOMES, "saved", "built")
    usage = _table_by_facet("usage", *(_required(name, sa.BigInteger) for name in figures))
    kind, name = (sa.Column(each, sa.String, primary_key=True) for each in ("kind", "name"))
    counts = _table_by_facet("usage_counts", kind, name, _required("count", sa.BigInteger))
    op.create_table(
        "retired",
        sa.Column("kind", sa.String, primary_key=True),
        sa.Column("name", sa.String, primary_key=True),
        _required("count", sa.BigInteger),
    )
    op.create_table(
        "failures",
        sa.Column("id", sa.String(32), primary_key=True),
        sa.Column("created_at", sa.Double, nullable=False, index=True),
        *(_required(each, sa.String) for each in (*_FACETS, "key", "stage", "worker")),
        _required("log", sa.Text),
    )
    op.create_table(
        "program_runs",
        sa.Column("id", sa.String(32), primary_key=True),
        sa.Column("started_at", sa.Double, nullable=False, index=True),
        *(_required(each, sa.String) for each in ("job", "program")),
        _required("is_trusted", sa.Boolean),
        *(_required(each, sa.Integer) for each in ("status", *_OUTCOMES)),
        *(_required(each, sa.Double) for each in ("seconds", "waited", "saved")),
        _required("body", sa.LargeBinary),
    )
    op.create_index("ix_program_runs_job", "program_runs", ["job", "started_at"])
    op.create_table(
        "program_run_facets",
        *(sa.Column(each, sa.String, primary_key=True) for each in ("facet", "value")),
        sa.Column("run", sa.String(32), primary_key=True, index=True),
    )
    op.add_column("misses", sa.Column("compared_with", sa.String(64)))
    _give_misses_their_facets()
    op.add_column("requests", sa.Column("purged_at", sa.Double))
    op.add_column("requests", sa.Column("names", sa.String, nullable=False, server_default=""))
    op.drop_index("ix_requests_cost", "requests")
    _fold_names()
    op.create_index("ix_requests_names", "requests", ["names"])
    _copy_statistics(usage, counts)
    op.execute(
        "INSERT INTO failures SELECT id, ended_at, '', '', '', '', '', '', key, stage, worker, "
        "failure FROM runs WHERE failure IS NOT NULL"
    )


def _required(name: str, kind: Any) -> sa.Column[Any]:
    return sa.Column(name, kind, nullable=False)


def _table_by_facet(name: str, *columns: sa.Column[Any]) -> sa.Table:
    table = op.create_table(
        name,
        sa.Column("grain", sa.String, primary_key=True),
        sa.Column("span", sa.Integer, primary_key=True),
        sa.Column("minute", sa.BigInteger, primary_key=True),
        *(sa.Column(facet, sa.String, primary_key=True) for facet in _FACETS),
        *columns,
    )
    for facet in ("job", "kernel"):
        op.create_index(f"ix_{name}_{facet}", name, ["grain", "span", facet, "minute"])
    return table


def _give_misses_their_facets() -> None:
    sources = {"route": "route", "target": "target", "mode": "mode", "toolchain": "assembler"}
    for facet in sources:
        op.add_column("misses", sa.Column(facet, sa.String, nullable=False, server_default=""))
    copies = ", ".join(f"{facet} = requests.{source}" for facet, source in sources.items())
    op.execute(f"UPDATE misses SET {copies} FROM requests WHERE requests.key = misses.key")
    op.drop_index("ix_misses_kind", "misses")
    op.create_index("ix_misses_kind", "misses", ["kind", "created_at", *sources])


def _fold_names() -> None:
    """In Python, since SQLite knows the case of ASCII alone."""
    connection = op.get_bind()
    update = sa.text("UPDATE requests SET names = :names WHERE kernel = :kernel")
    for kernel in connection.scalars(sa.text("SELECT DISTINCT kernel FROM requests")).all():
        connection.execute(update, {"names": kernel.casefold(), "kernel": kernel})


def _copy_statistics(usage: sa.Table, counts: sa.Table) -> None:
    """They know their job by the day, and nothing else of what a filter asks."""
    old = sa.text(
        "SELECT span, minute, kind, name, count FROM rollups UNION ALL "
        "SELECT 1, minute, kind, name, count FROM counts WHERE minute > :recent"
    )
    figures: dict[tuple[str, int, int, str], Counter[str]] = defaultdict(Counter)
    others, nothing = [], dict.fromkeys(_FACETS, "")
    recent = {"recent": int(time.time()) // 60 - 2 * _DAY}
    for span, minute, kind, name, count in op.get_bind().execute(old, recent):
        figure, _, job = name.partition(":")
        if kind in ("job", "saved") or (kind == "outcome" and span != _DAY):
            for grain in ("job", "both"):
                figures[grain, span, minute, job][figure or kind] += count
        if kind in ("outcome", "saved"):
            for grain in ("neither", "kernel"):
                figures[grain, span, minute, ""][figure or kind] += count
        if kind in ("reason", "latency"):
            where = nothing | {"grain": "neither", "span": span, "minute": minute}
            others.append(where | {"kind": kind, "name": name, "count": count})
    rows = [
        nothing
        | {"grain": grain, "span": span, "minute": minute, "job": job}
        | {name: sums[name] for name in (*_OUTCOMES, "saved", "built")}
        for (grain, span, minute, job), sums in figures.items()
    ]
    op.bulk_insert(usage, rows)
    op.bulk_insert(counts, others)

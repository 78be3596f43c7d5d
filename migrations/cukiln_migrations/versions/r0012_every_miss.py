"""Room for the requests that joined, fell back or failed, and for a run's failures."""

import sqlalchemy as sa
from alembic import op

revision = "0012"
down_revision = "0011"

_FACETS = ("route", "target", "mode", "toolchain")


def upgrade() -> None:
    _number_the_misses()
    filters = ["route", "target", "mode", "assembler"]
    op.create_index("ix_requests_writer", "requests", ["created_at", "writer", *filters])
    op.add_column(
        "program_runs", sa.Column("failed", sa.Integer, nullable=False, server_default="0")
    )
    op.add_column("program_runs", sa.Column("hit_rate", sa.Double))
    requests = "NULLIF(hit + local_hit + joined + compiled + fallback, 0)"
    op.execute(f"UPDATE program_runs SET hit_rate = 1.0 * (hit + local_hit) / {requests}")


def _number_the_misses() -> None:
    """A fallback has no key, and SQLite cannot change a primary key in place."""
    op.create_table(
        "numbered_misses",
        sa.Column("id", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True),
        sa.Column("key", sa.String(64), nullable=False),
        sa.Column("created_at", sa.Double, nullable=False),
        *(sa.Column(name, sa.String, nullable=False) for name in ("kernel", "job", "kind")),
        sa.Column("reason", sa.Text, nullable=False),
        sa.Column("compared_with", sa.String(64)),
        *(sa.Column(facet, sa.String, nullable=False, server_default="") for facet in _FACETS),
        sa.Column("outcome", sa.String, nullable=False, server_default="compiled"),
        sa.Column("count", sa.Integer, nullable=False, server_default="1"),
    )
    kept = ", ".join(["key, created_at, kernel, job, kind, reason, compared_with", *_FACETS])
    op.execute(f"INSERT INTO numbered_misses ({kept}) SELECT {kept} FROM misses")
    op.drop_table("misses")
    op.rename_table("numbered_misses", "misses")
    for column in ("key", "created_at", "kernel", "job"):
        op.create_index(f"ix_misses_{column}", "misses", [column])
    op.create_index("ix_misses_kind", "misses", ["kind", "created_at", *_FACETS, "count"])

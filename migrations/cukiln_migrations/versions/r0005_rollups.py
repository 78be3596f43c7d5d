"""Counts by hour and by day, the cost of each request, and the dashboard's indexes."""

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"


def upgrade() -> None:
    op.create_table(
        "rollups",
        sa.Column("span", sa.Integer, primary_key=True),
        sa.Column("kind", sa.String, primary_key=True),
        sa.Column("name", sa.String, primary_key=True),
        sa.Column("minute", sa.BigInteger, primary_key=True),
        sa.Column("count", sa.BigInteger, nullable=False),
    )
    for span, kinds in ((60, "'outcome'"), (1440, "'outcome', 'reason'")):
        start = f"minute / {span} * {span}"
        op.execute(
            f"INSERT INTO rollups SELECT {span}, kind, name, {start}, sum(count) FROM counts "
            f"WHERE kind IN ({kinds}) GROUP BY kind, name, {start}"
        )
    op.add_column("requests", sa.Column("seconds", sa.Double, nullable=False, server_default="0"))
    op.execute(
        "UPDATE requests SET seconds = coalesce((SELECT max(runs.seconds) FROM runs "
        "WHERE runs.key = requests.key AND runs.failure IS NULL), 0)"
    )
    failed = sa.text("failure IS NOT NULL")
    op.create_index("ix_requests_cost", "requests", ["kernel", "seconds"])
    op.create_index("ix_requests_created_at", "requests", ["created_at"])
    op.create_index("ix_runs_stage", "runs", ["stage"])
    op.create_index(
        "ix_runs_failed", "runs", ["ended_at"], sqlite_where=failed, postgresql_where=failed
    )
    op.create_index("ix_uses_key", "uses", ["key"])
    op.create_index("ix_misses_kind", "misses", ["kind", "created_at"])

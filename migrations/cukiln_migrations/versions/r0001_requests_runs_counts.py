"""Requests, runs and counts."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None

_MODES = "'debug', 'O0', 'O1', 'O2', 'O3', 'O0+line', 'O1+line', 'O2+line', 'O3+line'"


def upgrade() -> None:
    op.create_table(
        "requests",
        sa.Column("key", sa.String(64), primary_key=True),
        sa.Column("route", sa.String, nullable=False),
        sa.Column("kernel", sa.String, nullable=False, index=True),
        sa.Column("assembler", sa.String(64), nullable=False),
        sa.Column("target", sa.String, nullable=False),
        sa.Column("mode", sa.String, nullable=False),
        sa.Column("memcheck", sa.Boolean, nullable=False),
        sa.Column("body", sa.LargeBinary, nullable=False),
        sa.Column("bytecode_key", sa.String(64), nullable=False, index=True),
        sa.Column("cubin_sha256", sa.String(64), nullable=False),
        sa.Column("cubin_bytes", sa.Integer, nullable=False),
        sa.Column("created_at", sa.Double, nullable=False),
        sa.CheckConstraint(f"mode IN ({_MODES})", name="requests_mode"),
    )
    op.create_table(
        "runs",
        sa.Column("id", sa.String(32), primary_key=True),
        sa.Column("key", sa.String(64), nullable=False, index=True),
        sa.Column("stage", sa.String, nullable=False),
        sa.Column("worker", sa.String, nullable=False),
        sa.Column("seconds", sa.Double, nullable=False),
        sa.Column("failure", sa.Text),
        sa.Column("ended_at", sa.Double, nullable=False),
    )
    op.create_table(
        "counts",
        sa.Column("minute", sa.BigInteger, primary_key=True),
        sa.Column("kind", sa.String, primary_key=True),
        sa.Column("name", sa.String, primary_key=True),
        sa.Column("count", sa.BigInteger, nullable=False),
    )

"""Tuning records, and the keys that each program has used."""

import sqlalchemy as sa
from alembic import op

revision = "0008"
down_revision = "0007"


def upgrade() -> None:
    op.create_table(
        "tuning_records",
        sa.Column("key", sa.String(64), primary_key=True),
        sa.Column("kernel", sa.String, nullable=False),
        sa.Column("compiler", sa.String(64), nullable=False),
        sa.Column("body", sa.Text, nullable=False),
        sa.Column("created_at", sa.Double, nullable=False),
    )
    op.create_table(
        "working_sets",
        sa.Column("token", sa.String(64), primary_key=True),
        sa.Column("program", sa.String(64), primary_key=True),
        sa.Column("job", sa.String, primary_key=True),
        sa.Column("variant", sa.String, primary_key=True),
        sa.Column("sha256", sa.String(64), primary_key=True),
        sa.Column("entry_keys", sa.LargeBinary, nullable=False),
        sa.Column("tuning_keys", sa.LargeBinary, nullable=False),
        sa.Column("used_at", sa.Double, nullable=False),
    )
    op.create_index("ix_working_sets_job", "working_sets", ["token", "job"])

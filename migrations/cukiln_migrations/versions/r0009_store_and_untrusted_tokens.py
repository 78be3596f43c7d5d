"""The index of the durable store, and the limits of tokens."""

import sqlalchemy as sa
from alembic import op

revision = "0009"
down_revision = "0008"


def upgrade() -> None:
    op.create_table(
        "stored_entries",
        sa.Column("key", sa.String(64), primary_key=True),
        sa.Column("compiler", sa.String(64), nullable=False),
        sa.Column("size", sa.Integer, nullable=False),
        sa.Column("created_at", sa.Double, nullable=False),
        sa.Column("used_at", sa.Double, nullable=False, index=True),
    )
    op.add_column("tokens", sa.Column("expires_at", sa.Double))
    op.add_column("tokens", sa.Column("job_prefix", sa.String))
    op.add_column("tokens", sa.Column("max_jobs", sa.Integer))
    op.add_column(
        "uses", sa.Column("is_untrusted", sa.Boolean, nullable=False, server_default=sa.false())
    )

"""The toolchains that workers have offered, and what they have published of them."""

import sqlalchemy as sa
from alembic import op

revision = "0007"
down_revision = "0006"


def upgrade() -> None:
    op.create_table(
        "toolchains",
        sa.Column("sha256", sa.String(64), primary_key=True),
        sa.Column("body", sa.Text, nullable=False),
        sa.Column("default_at", sa.Double, nullable=False),
    )
    op.create_table(
        "published",
        sa.Column("topic", sa.String, primary_key=True),
        sa.Column("content", sa.LargeBinary, nullable=False),
    )

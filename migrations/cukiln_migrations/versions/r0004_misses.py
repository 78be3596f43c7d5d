"""Why each miss happened."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    op.create_table(
        "misses",
        sa.Column("key", sa.String(64), primary_key=True),
        sa.Column("created_at", sa.Double, primary_key=True, index=True),
        sa.Column("kernel", sa.String, nullable=False, index=True),
        sa.Column("job", sa.String, nullable=False, index=True),
        sa.Column("kind", sa.String, nullable=False),
        sa.Column("reason", sa.Text, nullable=False),
    )
    op.create_table(
        "assemblers",
        sa.Column("identity", sa.String(64), primary_key=True),
        sa.Column("release", sa.String, nullable=False),
    )

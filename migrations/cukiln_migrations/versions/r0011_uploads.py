"""The right to upload, which no existing token gains, and the writer of each entry."""

import sqlalchemy as sa
from alembic import op

revision = "0011"
down_revision = "0010"


def upgrade() -> None:
    op.add_column(
        "tokens", sa.Column("may_upload", sa.Boolean, nullable=False, server_default=sa.false())
    )
    op.add_column("requests", sa.Column("writer", sa.String))
    op.add_column("stored_entries", sa.Column("writer", sa.String))

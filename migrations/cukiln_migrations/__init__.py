"""The SQL schema's Alembic revisions. A released revision is never edited."""

from pathlib import Path

import sqlalchemy as sa

_FOLDER = Path(__file__).parent


class UnknownRevision(Exception):
    """The database is at a revision that this release does not have."""


def upgrade(connection: sa.Connection) -> None:
    """Applies the revisions that are due. Raises UnknownRevision."""
    if _revision_of(connection) == _newest_revision():
        return
    from alembic import command  # slow to import, and seldom needed
    from alembic.config import Config
    from alembic.util import CommandError

    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(_FOLDER).replace("%", "%%"))
    try:
        command.upgrade(config, "head")
    except CommandError as error:
        raise UnknownRevision(error) from error


def _revision_of(connection: sa.Connection) -> str | None:
    if not sa.inspect(connection).has_table("alembic_version"):
        return None
    revision: str | None = connection.scalar(sa.text("SELECT version_num FROM alembic_version"))
    return revision


def _newest_revision() -> str:
    """Gives the number of the last revision.

    Each revision's file is named r<revision>_<subject>.py.
    """
    return max(file.name[1:].partition("_")[0] for file in _FOLDER.glob("versions/r*.py"))

"""Opens SQLite or Postgres, and brings it up to this release's schema."""

from pathlib import Path

import sqlalchemy as sa

import cukiln_migrations
from cukiln_core.errors import ConfigurationError
from cukiln_server.db import tables

_MIGRATION_LOCK = int.from_bytes(b"cukiln")
# libpq would wait for many minutes on a host that has vanished. A URL's own values win.
_POSTGRES_LIMITS = {"connect_timeout": "5", "tcp_user_timeout": "10000", "keepalives_idle": "5"}


def open_engine(location: Path | str) -> sa.Engine:
    """Opens the database, and migrates it. `location` is a SQLite file or a postgresql:// URL."""
    try:
        engine = _sqlite(location) if isinstance(location, Path) else _postgres(location)
    except ConfigurationError:  # it is a ValueError too, and already names its cause
        raise
    except (sa.exc.ArgumentError, ValueError):  # the cause may quote a piece of the password
        raise ConfigurationError("the database's URL is malformed, or has a bad port") from None
    try:
        with engine.begin() as connection:
            if engine.name == "postgresql":  # servers that start together take turns
                connection.execute(sa.select(sa.func.pg_advisory_xact_lock(_MIGRATION_LOCK)))
            cukiln_migrations.upgrade(connection)
    except (sa.exc.DBAPIError, cukiln_migrations.UnknownRevision) as error:
        engine.dispose()
        cause = getattr(error, "orig", f"a newer cuKiln wrote it ({error})")
        raise _refusal("open", engine, cause) from None
    return engine


def require_writable(engine: sa.Engine) -> None:
    """Raises ConfigurationError unless the database takes our writes.

    A replica, or a role with too few rights, passes the migrations if none is due.
    """
    try:
        with engine.begin() as connection:
            connection.execute(tables.requests.delete().where(sa.false()))
            connection.execute(tables.tokens.select())
    except sa.exc.DBAPIError as error:
        raise _refusal("use", engine, error.orig) from None


def _refusal(action: str, engine: sa.Engine, cause: object) -> ConfigurationError:
    name = engine.url.database if engine.name == "sqlite" else "the database"
    return ConfigurationError(f"cannot {action} {name}: {str(cause).splitlines()[0]}")


def sqlite_file(data_dir: Path) -> Path:
    try:
        data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise ConfigurationError(f"cannot use {data_dir}: {error.strerror}") from error
    return data_dir / "cukiln.sqlite"


def _sqlite(path: Path) -> sa.Engine:
    url = sa.URL.create("sqlite", database=str(path))
    engine = sa.create_engine(url, connect_args={"isolation_level": None}, hide_parameters=True)
    # sqlite3 would leave DDL outside transactions, and a killed migration half done.
    sa.event.listen(engine, "begin", _begin)
    sa.event.listen(engine, "connect", lambda c, _: c.execute("PRAGMA journal_mode=WAL"))
    # Otherwise source that a purge has erased would stay readable in the file's free pages.
    sa.event.listen(engine, "connect", lambda c, _: c.execute("PRAGMA secure_delete=ON"))
    return engine


def _begin(connection: sa.Connection) -> None:
    # One that reads first and then writes would fail at once if another had written in between.
    is_writing = connection.get_execution_options().get("is_writing")
    connection.exec_driver_sql("BEGIN IMMEDIATE" if is_writing else "BEGIN")


def _postgres(given: str) -> sa.Engine:
    url = sa.make_url(given)
    query = {**_POSTGRES_LIMITS, **url.query}
    # psycopg's own option, which takes no text. PgBouncer may need `none`.
    threshold = str(query.pop("prepare_threshold", "5")).lower()
    if not (threshold.isdecimal() or threshold == "none"):
        raise ConfigurationError("prepare_threshold in the database's URL must be a number or none")
    return sa.create_engine(
        url.set(drivername="postgresql+psycopg", query=query),
        connect_args={"prepare_threshold": None if threshold == "none" else int(threshold)},
        pool_pre_ping=True,
        hide_parameters=True,
    )

import hashlib
import json
import sqlite3
import zlib
from contextlib import closing

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

import cukiln
from cukiln_compilers.cutile.request import SourceRequest
from cukiln_core.requests import key_of
from cukiln_server.db import tables
from cukiln_server.db.engine import open_engine
from tests.support.kernels import filling, signature
from tests.support.service import Service


def test_the_migrations_make_the_tables_that_the_code_uses(tmp_path):
    for _ in range(2):
        open_engine(tmp_path / "db").dispose()
    engine = sa.create_engine(f"sqlite:///{tmp_path / 'db'}", poolclass=sa.NullPool)
    with engine.connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), tables.metadata) == []


def test_a_later_releases_database_is_refused_untouched(tmp_path):
    open_engine(tmp_path / "db").dispose()
    with closing(sqlite3.connect(tmp_path / "db")) as database, database:
        database.execute("UPDATE alembic_version SET version_num = '9999'")
    with pytest.raises(cukiln.ConfigurationError, match="a newer cuKiln wrote it"):
        open_engine(tmp_path / "db")


def test_sql_holds_the_whole_request_and_the_cubins_digest(online, client, cold):
    result = client.compile(cold(), signature(), "sm_90")
    query = "SELECT body, kernel, target, cubin_sha256 FROM requests WHERE key = ?"
    [(body, *facts)] = online.sql(query, result.key)
    assert key_of(SourceRequest.from_json(json.loads(zlib.decompress(body)))) == result.key
    assert facts == ["kernel", "sm_90", hashlib.sha256(result.cubin).hexdigest()]


def test_hits_and_compiles_go_on_while_sql_is_locked(online, new_client, cold):
    kernel = cold()
    with online.expect_runs(frontend=1, assembler=1):
        with closing(sqlite3.connect(online.data_dir / "cukiln.sqlite")) as database:
            database.execute("BEGIN EXCLUSIVE")
            outcomes = [new_client().compile(kernel, signature(), "sm_90").outcome for _ in "12"]
        assert outcomes == ["compiled", "hit"]


def test_stats_count_each_thing_once(tmp_path, new_client, cold, write):
    with Service(tmp_path, "--workers", "1") as service:
        assert service.stats()["hit_rate"] is None
        kernel = cold()
        with new_client(service.url) as first, new_client(service.url) as second:
            for client in (first, second, second):
                client.compile(kernel, signature(), "sm_90")
            first.compile(write(filling("ct.static_eval(hash(1))")).kernel, signature(), "sm_90")
            with pytest.raises(Exception, match="nowhere"):
                first.compile(write(filling("nowhere")).kernel, signature(), "sm_90")
        stats = service.stats()
    assert len(stats.pop("workers")) == 1
    assert stats == {
        "uploads": 0,
        "outcomes": {"compiled": 2, "joined": 0, "hit": 1, "local_hit": 1, "fallback": 0},
        "hit_rate": 0.5,
        "reasons": {"static expression not provably pure": 1},
        "frontend_runs": 2,
        "assembler_runs": 2,
        "nvrtc_runs": 0,
        "triton_runs": 0,
        "cc_runs": 0,
        "inductor_runs": 0,
        "helion_runs": 0,
        "uploaders": {},
        "failed_runs": 1,
        "cubins": 2,
        "mismatched_workers": [],
    }

import os
import re
import sqlite3
import subprocess
import time
from contextlib import closing

import psutil
import pytest
import redis

from cukiln._cli.main import build_parser
from cukiln_core.errors import ConfigurationError
from cukiln_core.settings import SETTINGS, ServiceSettings
from cukiln_server.db.engine import open_engine
from cukiln_server.runtime.redis_connections import check_external
from cukiln_worker.queue.connections import check_settings
from tests.support.network import unused_url
from tests.support.programs import ROOT
from tests.support.service import CUKILN, Service, of_the_living, wait_until

NOWHERE = unused_url().removeprefix("http://")
SECRET = "hunter2"


def redis_at(url):
    return {"CUKILN_REDIS_CACHE_URL": url, "CUKILN_REDIS_QUEUE_URL": url}


def serve(folder, variables):
    variables = {"CUKILN_PORT": "0", "CUKILN_WORKERS": "0", "CUKILN_DATA_DIR": folder} | variables
    return subprocess.run(
        [*CUKILN, "serve"], env=os.environ | variables, capture_output=True, text=True, timeout=60
    )


@pytest.mark.parametrize(
    ("variables", "said"),
    [
        ({"CUKILN_PORT": "eighty"}, "not a number from 0 to 65535 (the flag, or CUKILN_PORT)"),
        ({"CUKILN_REQUIRE_TOKENS": "maybe"}, "CUKILN_REQUIRE_TOKENS"),
        ({"CUKILN_REQUIRE_TOKENS": "yes"}, "cukiln token create"),
        ({"CUKILN_HOST": "0.0.0.0"}, "cukiln token create"),
        ({"CUKILN_TLS_CERT": os.devnull}, "must be a PEM chain"),
        ({"CUKILN_TLS_KEY": os.devnull}, "--tls-key needs --tls-cert"),
        ({"CUKILN_REDIS_CACHE_URL": f"redis://:{SECRET}@{NOWHERE}"}, "or neither"),
        (redis_at(f"redis://:{SECRET}@{NOWHERE}"), "cannot use the cache's Redis"),
        (redis_at(f"redis://:{SECRET}/x@{NOWHERE}"), "percent-encoded"),
        ({"CUKILN_DATABASE_URL": f"postgresql://u:{SECRET}@{NOWHERE}/d"}, "cannot open the data"),
        ({"CUKILN_DATABASE_URL": f"postgresql://u:x@{SECRET}@{NOWHERE}/d"}, "percent-encoded"),
        ({"CUKILN_DATABASE_URL": f"mysql://u:{SECRET}@{NOWHERE}/d"}, "postgresql://"),
        ({"CUKILN_DATABASE_URL": f"postgresql://{NOWHERE}/d?port={SECRET}"}, "bad port"),
        ({"CUKILN_STORE_URL": "s3:/bucket"}, "CUKILN_STORE_URL"),
    ],
)
def test_a_bad_setting_stops_the_start_and_shows_no_secret(tmp_path, variables, said):
    ran = serve(tmp_path, variables)
    assert ran.returncode == 2
    assert said in ran.stderr
    assert SECRET not in ran.stdout + ran.stderr


def test_a_queue_that_evicts_is_refused(service, tmp_path):
    with service.redis("cache") as cache:
        url = f"unix://{cache.config_get('unixsocket')['unixsocket']}"
    assert "noeviction" in serve(tmp_path, redis_at(url)).stderr


@pytest.mark.parametrize(
    ("rules", "url", "said"),
    [
        ("resetchannels", "unix://limited:hunter2@{}", "refuses PUBLISH"),
        ("-@scripting", "unix://limited:hunter2@{}", "refuses EVAL"),
        ("resetkeys ~cukiln:*", "unix://limited:hunter2@{}", "refuses DEL"),
        ("", "unix://{}?db=99", "has no database 99"),
        ("", "unix://{}?decode_responses=true", "decode_responses"),
        ("", f"rediss://:hunter2@{NOWHERE}?ssl_ca_certs={{}}.pem", "which is ssl_ca_certs"),
    ],
    ids=lambda text: text.partition("@127.")[0],  # without the port, which differs in each process
)
def test_servers_and_workers_refuse_a_redis_that_can_never_work(redis_url, rules, url, said):
    url = url.format(redis_url.removeprefix("unix://"))
    with redis.Redis.from_url(redis_url) as admin:
        admin.execute_command("ACL SETUSER limited reset on >hunter2 ~* &* +@all", *rules.split())
    for check in (lambda: check_external(redis_url, url), lambda: check_settings(url, "queue")):
        with pytest.raises(ConfigurationError, match=said) as caught:
            check()
        assert "the queue's Redis" in str(caught.value) and SECRET not in str(caught.value)


def test_a_database_whose_tokens_are_damaged_is_named(tmp_path):
    open_engine(file := tmp_path / "cukiln.sqlite").dispose()
    with closing(sqlite3.connect(file)) as database:
        [[page]] = database.execute("SELECT rootpage FROM sqlite_master WHERE name = 'tokens'")
        [[size]] = database.execute("PRAGMA page_size")
    with file.open("r+b") as damaged:
        damaged.seek((page - 1) * size)
        damaged.write(bytes(size))
    ran = serve(tmp_path, {})
    assert ran.returncode == 2 and f"{file}: database disk image is malformed" in ran.stderr


def test_a_flag_wins_over_its_variable(monkeypatch):
    monkeypatch.setenv("CUKILN_PORT", "unusable")
    monkeypatch.setenv("CUKILN_QUEUE_LIMIT", " 7 ")
    arguments = build_parser().parse_args(["serve", "--port", "9"])
    assert (arguments.port, arguments.queue_limit, arguments.require_tokens) == (9, 7, False)


def test_the_manuals_table_has_every_setting_and_help_shows_no_secret():
    table = (ROOT / "docs/settings.md").read_text()
    variables = os.environ | redis_at(f"redis://:{SECRET}@{NOWHERE}")
    helps = "".join(
        subprocess.check_output([*CUKILN, command, "--help"], env=variables, text=True)
        for command in ("serve", "worker")
    )
    assert SECRET not in helps
    assert set(re.findall(r"\[(--[\w-]+)", helps)) == set(
        re.findall(r"^\| `(--[\w-]+)", table, re.M)
    )


def test_the_manuals_rows_are_those_that_the_settings_declare():
    rows = [
        f"| `--{name.replace('_', '-')}` | {setting.commands} | "
        f"{setting.default_in_words or ServiceSettings._field_defaults[name]} | {setting.meaning} |"
        for name, setting in SETTINGS.items()
    ]
    table = "\n".join(rows)
    assert table in (ROOT / "docs/settings.md").read_text(), f"the table should be:\n{table}"


def test_no_child_inherits_a_secret(tmp_path):
    with Service(tmp_path, "--workers", "1", PGPASSWORD=SECRET, CUKILN_TOKEN=SECRET) as service:
        [worker] = service.running("worker")
        everyones = of_the_living(service.descendants(), psutil.Process.environ)
        below = of_the_living(worker.children(recursive=True), psutil.Process.environ)
        assert len(everyones) > len(below) > 0
        assert SECRET not in str(everyones) and "REDIS" not in str(below)


def test_retention_removes_only_old_records(tmp_path):
    open_engine(tmp_path / "cukiln.sqlite").dispose()
    with closing(sqlite3.connect(tmp_path / "cukiln.sqlite")) as database, database:
        for name, days in (("old", 31), ("new", 29)):
            row = {"name": name, "at": int(time.time()) - days * 86_400}
            for values in (
                "counts VALUES (:at / 60, 'reason', :name, 1)",
                "runs VALUES (:name, '', 'assembler', '', 1, NULL, :at)",
                "requests VALUES (:name, '', '', '', '', 'O3', 0, x'', '', '', 0, :at, 0, 0, '',"
                " NULL)",
                "rollups VALUES (60, 'outcome', :name, :at / 60, 1)",
            ):
                database.execute(f"INSERT INTO {values}", row)
    kept = (
        "SELECT name FROM counts UNION ALL SELECT id FROM runs UNION ALL SELECT key FROM requests"
        " UNION ALL SELECT name FROM rollups"
    )
    with Service(tmp_path, "--workers", "0", "--retention-days", "30") as service:
        wait_until(lambda: service.sql(kept) == [("new",)] * 4)

"""Who may upload, whom an entry names, and how all that one writer wrote is purged."""

import contextlib
import sqlite3
import subprocess
import uuid

import pytest

from cukiln_core.jobs import entry_name
from cukiln_core.requests import digest_of_key
from tests.server.test_tokens import token
from tests.support import programs
from tests.support.nvrtc import storing
from tests.support.requests import last_line, toolchain_of
from tests.support.service import CUKILN, Service, wait_until
from tests.support.uploads import (
    ask,
    create_token,
    fetch,
    is_stored_by,
    triton_stages,
    upload,
    with_nvrtc,
)


@pytest.fixture(scope="module")
def farm(tmp_path_factory):
    folder = tmp_path_factory.mktemp("farm")
    tokens = {
        "admin": create_token(folder, "admin", "--role", "admin"),
        "compile": create_token(folder, "compile"),
        "read": create_token(folder, "read", "--role", "read"),
        "untrusted": create_token(folder, "untrusted", "--max-jobs", "1"),
        "honest": create_token(folder, "honest", "--upload"),
    }
    with Service(folder, "--workers", "1", "--require-tokens", "--memory-mb", "0") as service:
        service.http.headers.update(tokens["admin"])
        service.tokens = tokens
        yield service


@pytest.fixture
def leaked(farm):
    """Gives the name and the header of a new token that may upload."""
    headers = create_token(farm.data_dir, name := uuid.uuid4().hex, "--upload")
    wait_until(lambda: farm.http.get("/v1/toolchains", headers=headers).is_success)
    return name, headers


def write_sql(farm, statement, *parameters):
    farm.stats()
    file = farm.data_dir / "cukiln.sqlite"
    with contextlib.closing(sqlite3.connect(file, timeout=30)) as database, database:
        database.execute(statement, parameters)


def evict_from_redis(farm, key):
    farm.stored_file(key)
    with farm.redis() as cache:
        cache.delete(entry_name(key))


def evict(farm, key):
    farm.stored_file(key).unlink()
    evict_from_redis(farm, key)
    write_sql(farm, "DELETE FROM stored_entries WHERE key = ?", key)


def purge(farm, *flags):
    secret = farm.tokens["admin"]["Authorization"].split()[1]
    variables = programs.environment(CUKILN_URL=farm.url, CUKILN_TOKEN=secret)
    said = subprocess.check_output([*CUKILN, "purge", *flags], env=variables, text=True)
    return " ".join(said.split())


@pytest.mark.parametrize("who", ["admin", "compile", "read", "untrusted"])
def test_no_token_may_upload_unless_it_was_made_for_that(farm, who):
    built, headers = with_nvrtc(), farm.tokens[who]
    assert not farm.http.get("/v1/toolchains", headers=headers).json()["may_upload"]
    assert upload(farm, built, headers).status_code == 403
    assert not ask(farm, built.request, headers, lease="always").is_success
    assert fetch(farm, built.key) is None


def test_an_upload_names_its_token_to_every_reader(farm):
    built, headers = with_nvrtc(), farm.tokens["honest"]
    assert farm.http.get("/v1/toolchains", headers=headers).json()["may_upload"]
    assert is_stored_by(farm, built, headers)
    assert fetch(farm, built.key, farm.tokens["read"]).final.writer == "token honest"
    listed = token(farm.data_dir, "list").stdout.splitlines()
    assert ["may upload" in line for line in listed if line.split()[0] in ("admin", "honest")] == [
        False,
        True,
    ]


@pytest.mark.parametrize("flags", ["--role read", "--job-prefix fork/", "--max-jobs 2"])
def test_a_reader_or_an_untrusted_token_cannot_be_given_the_right(tmp_path, flags):
    refused = token(tmp_path, "create", "name", "--upload", *flags.split())
    assert (refused.returncode, refused.stdout) == (2, "")
    assert "cannot have --upload" in refused.stderr
    assert "No tokens" in token(tmp_path, "list").stdout


@pytest.mark.parametrize("change", ["role = 'read'", "job_prefix = 'test', max_jobs = 1"])
def test_the_server_does_not_believe_a_row_that_gives_them_the_right(farm, leaked, change):
    name, headers = leaked
    write_sql(farm, f"UPDATE tokens SET {change} WHERE name = ?", name)
    wait_until(lambda: upload(farm, with_nvrtc(), headers).status_code == 403)


def test_an_upload_that_outlasts_its_token_is_refused(farm, leaked):
    (name, headers), built = leaked, with_nvrtc()

    def revoked_midway():
        yield built.body[:100]
        token(farm.data_dir, "revoke", name).check_returncode()
        wait_until(lambda: farm.http.get("/v1/stats", headers=headers).status_code == 401)
        yield built.body[100:]

    assert upload(farm, built, headers, revoked_midway()).status_code == 401
    assert fetch(farm, built.key) is None


def test_a_purge_takes_all_that_a_revoked_token_wrote_whatever_sql_has_lost(farm, leaked):
    name, headers = leaked
    usual, only_in_redis, only_stored, misrecorded, evicted = theirs = [
        with_nvrtc() for _ in range(5)
    ]
    rebuilt, anothers = with_nvrtc(), with_nvrtc()
    assert all(is_stored_by(farm, built, headers) for built in (*theirs, rebuilt))
    evict_from_redis(farm, only_stored.key)
    for built in (only_in_redis, misrecorded):
        farm.stored_file(built.key).unlink()
    for built in (only_in_redis, only_stored, misrecorded):
        write_sql(farm, "DELETE FROM stored_entries WHERE key = ?", built.key)
    for built in (only_in_redis, only_stored):
        write_sql(farm, "DELETE FROM requests WHERE key = ?", built.key)
    write_sql(farm, "UPDATE requests SET writer = NULL WHERE key = ?", misrecorded.key)
    evict(farm, evicted.key)
    evict(farm, rebuilt.key)
    assert all(is_stored_by(farm, built, farm.tokens["honest"]) for built in (rebuilt, anothers))
    write_sql(farm, "UPDATE requests SET writer = ? WHERE key = ?", f"token {name}", rebuilt.key)
    token(farm.data_dir, "revoke", name).check_returncode()
    farm.wait_until_clients_are_told_of_purges()
    epoch = farm.http.get("/v1/toolchains").json()["purge_epoch"]

    assert "Would purge keys 5" in purge(farm, "--token", name, "--dry-run")
    assert fetch(farm, usual.key)
    assert "Purged keys 5" in purge(farm, "--token", name)
    assert [fetch(farm, built.key) for built in theirs] == [None] * 5
    assert {fetch(farm, built.key).final.writer for built in (rebuilt, anothers)} == {
        "token honest"
    }
    told = wait_until(
        lambda: farm.http.get("/v1/purges", params={"since": epoch}).json()["digests"]
    )
    assert set(told) == {digest_of_key(built.key) for built in theirs}


def test_a_writer_is_one_condition_among_others_and_spares_what_is_not_theirs(farm, leaked):
    name, headers = leaked
    named, other = with_nvrtc(storing().replace("store", f"k{name}")), with_nvrtc()
    namesake = with_nvrtc(named.request.source, target="sm_80")
    assert all(is_stored_by(farm, built, headers) for built in (named, other))
    assert is_stored_by(farm, namesake, farm.tokens["honest"])
    failure = {"kernel": name, "route": "", "target": "", "mode": "", "log": "kept"}
    farm.http.post("/v1/reports", json={"outcomes": {}, "reasons": {}, "failures": [failure]})
    record = {"kernel": name, "compiler": "c" * 64, "configs": 1, "best": 0, "seconds": 1.0}
    record |= {"timings": [[0, 1.0, 1, 0.0]], "failures": []}
    farm.http.post(f"/v1/tuning/{named.key[::-1]}", json={"record": record}).raise_for_status()

    assert "keys 0" in purge(farm, "--token", name, "--older-than", "1h")
    assert "keys 0" in purge(farm, "--token", name, "--toolchain", "d" * 8)
    assert "keys 1" in purge(farm, "--token", name, "--kernel", f"k{name}")
    assert [bool(fetch(farm, each.key)) for each in (named, other, namesake)] == [False, True, True]
    assert "tuning" not in purge(farm, "--writer", f"token {name}", "--source")
    assert farm.http.get(f"/v1/requests/{other.key}").status_code == 404
    assert farm.sql("SELECT log FROM failures WHERE kernel = ?", name) == [("kept",)]


def test_each_stage_is_purged_by_its_own_writer(farm, leaked):
    (name, headers), honest = leaked, farm.tokens["honest"]
    (their_first, last), (first, their_last) = triton_stages(), triton_stages()
    for built, whose in (
        (last, honest),
        (their_first, headers),
        (their_last, headers),
        (first, honest),
    ):
        assert is_stored_by(farm, built, whose)
    assert "keys 2" in purge(farm, "--token", name)
    found = [bool(fetch(farm, each.key)) for each in (their_first, last, first, their_last)]
    assert found == [False, True, False, False]


def test_a_worker_does_not_replace_an_upload_that_overtakes_it(farm, leaked):
    slow = "template <int N> __device__ int f(int x) { return f<N - 1>(x) * x + N; }\n"
    slow += "template <> __device__ int f<0>(int x) { return x; }\n"
    slow += "".join(
        f"__global__ void k{n}(int* p) {{ *p = f<150>(p[{n}]); }}\n" for n in range(150)
    )
    quick = with_nvrtc(compiler=toolchain_of(farm).compilers["nvrtc"])
    built = quick._replace(request=quick.request._replace(source=storing(before=slow)))
    built = built.but(key=built.key)
    with (
        farm.redis("queue") as queue,
        farm.http.stream("POST", "/v1/compile/nvrtc", json=built.request.to_json()) as reply,
    ):
        wait_until(lambda: queue.exists(f"cukiln:attempts:{built.key}"))
        assert is_stored_by(farm, built, leaked[1])
        reply.read()
    assert "outcome" in last_line(reply)[0]
    wait_until(lambda: len(farm.sql("SELECT id FROM runs WHERE key = ?", built.key)) == 2, 120)
    assert fetch(farm, built.key).final.writer == f"token {leaked[0]}"

    verdict = last_line(farm.http.post(f"/v1/requests/{built.key}/verify"))[1]
    assert f"cubin (uploaded by token {leaked[0]})" in verdict.decode()


def test_with_no_worker_a_farm_is_ready_once_someone_may_upload(tmp_path):
    admin = create_token(tmp_path, "admin", "--role", "admin")
    with Service(tmp_path, "--workers", "0", "--require-tokens") as farm:

        def state():
            [problem] = farm.http.get("/v1/dashboard/health", headers=admin).json()["problems"]
            return farm.http.get("/readyz").status_code, problem["is_fault"]

        assert state() == (503, True)
        create_token(tmp_path, "ci", "--upload")
        wait_until(lambda: state() == (200, False))
        (queue := farm.redis_process("queue")).suspend()
        try:
            assert farm.http.get("/readyz").status_code == 503
        finally:
            queue.resume()

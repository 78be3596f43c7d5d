"""What each release stored must open, whole. A release's folder is never edited or made again.

Each holds what a server and a client left after compiling `kernel.py` by the source and bytecode
routes and a CUDA C++ kernel, and `facts.json`: what they said of it at the time. Release 2 also
autotuned a Triton kernel. Release 3 also ran `programs.py`, torch.compile and Helion's plug-in, and
its facts describe each of its `entries`. `cache-after-import` is what importing `includes.bundle`
left in a local cache.
"""

import contextlib
import hashlib
import json
import lzma
import os
import shutil
import sqlite3
import sys
from pathlib import Path

import pytest

import cukiln
from cukiln._bundles.format import decode_bundle
from cukiln._disk import Disk
from cukiln_compilers.all_compilers import COMPILERS, REQUEST_CLASSES
from cukiln_core.entries import ENTRY_MAGIC, CachedResult, IntermediateEntry
from cukiln_core.requests import digest_of_key, key_of
from cukiln_core.tuning import LocalRecord
from cukiln_core.values import canonical_json
from cukiln_server.db.engine import open_engine
from tests.frozen.programs import BUILD, CUTILE_SWEEP, TRITON_SWEEP, WITH_INCLUDES
from tests.support import network, programs, releases
from tests.support.kernels import load, signature
from tests.support.requests import last_line, toolchain_of
from tests.support.runs import Run, command
from tests.support.service import Service
from tests.support.tuning import build_mock_gpu

TILEIRAS_OF_THE_RELEASES = "13.5.37"  # its hash is in their keys
TRITON_OF_THE_RELEASES = "3.6.0"  # and so is the hash of its wheel for Python 3.11
ROUTES = ("source", "bytecode", "nvrtc")
RELEASES = sorted(path.name for path in Path(__file__).parent.glob("release-*"))
_TABLES = "SELECT name FROM sqlite_master WHERE type = 'table' AND name != 'alembic_version'"

quick = pytest.mark.quick


def since(number):
    """Runs a test for that release and for the later ones."""
    return pytest.mark.parametrize("stored", RELEASES[number - 1 :], indirect=True, scope="module")


@pytest.fixture(scope="module")
def stored(request):
    return Path(__file__).with_name(request.param)


@pytest.fixture(scope="module")
def facts(stored):
    return json.loads((stored / "facts.json").read_text())


@pytest.fixture(scope="module")
def reopened(stored, facts, tmp_path_factory):
    """A server with the release's database and durable store, and an empty Redis."""
    folder = shutil.copytree(stored, tmp_path_factory.mktemp("reopened"), dirs_exist_ok=True)
    with Service(folder, "--workers=0", "--require-tokens") as service:
        service.http.headers.update(bearing(facts["token"]))
        service.first_stats = service.stats()  # the tests' own requests will be counted too
        yield service


@pytest.fixture(scope="module")
def with_only_redis(tmp_path_factory):
    flags = "--workers=0", "--store-url=off", "--memory-mb=0"
    with Service(tmp_path_factory.mktemp("redis"), *flags) as service:
        yield service


@pytest.fixture
def no_compilers(monkeypatch):
    for compiler in COMPILERS.values():
        monkeypatch.setattr(type(compiler), "find", lambda _: None)


@pytest.fixture
def with_only_the_bundle(stored, tmp_path, monkeypatch):
    """Runs a command with no server, in a copy of the release's folder."""
    monkeypatch.chdir(folder := shutil.copytree(stored, tmp_path / "project"))

    def run(*words, **variables):
        variables |= {"CUKILN_URL": "off", "CUKILN_BUNDLES": stored / "kernels.bundle"}
        variables |= {"CUKILN_PATH_MAP": f"{folder}=release", "PWD": folder, "CUKILN_STRICT": 0}
        flags, environment = ["--share-tuning"], programs.environment(**variables)
        ran = Run(words, flags, tmp_path / "summary.json", environment).finish()
        assert ran.status == 0, ran.errors
        return ran

    return run


def tileiras_of_the_releases():
    return releases.older_tileiras(TILEIRAS_OF_THE_RELEASES) / "nvidia/cu13/bin/tileiras"


def bearing(token):
    return {"Authorization": f"Bearer {token}"}


def recorded(stored, route):
    return json.loads((stored / "requests" / f"{route}.json").read_text())


def as_json(record):
    return json.loads(json.dumps(record.to_json()))


def digest(cubin):
    return hashlib.sha256(cubin).hexdigest()


def requests_of(stored, facts):
    """Gives the route and the JSON of each recorded request, by its key."""
    named = {key: (route, recorded(stored, route)) for route, key in facts["keys"].items()}
    others = {key: each["route"] for key, each in facts.get("entries", {}).items()}
    return {key: named.get(key) or (others[key], recorded(stored, key)) for key in others | named}


def used_keys(facts):
    return set(facts.get("used") or facts["keys"].values())


def assert_whole(facts, read_result, is_local=False):
    """Compares the result that `read_result` gives for each key with what the release said."""
    for route, key in facts["keys"].items():
        assert digest(read_result(key).final.outputs["cubin"]) == facts["cubins"][route]
    entries = facts.get("entries", {})
    for key in used_keys(facts) & entries.keys():
        cached = read_result(key)
        for entry in filter(None, (cached.intermediate, cached.final)):
            said = entries[entry.key]
            if isinstance(entry, IntermediateEntry):
                found = digest(entry.content), digest(canonical_json(entry.details)), entry.next_key
                assert found == (said["content"], said["details"], said["next_key"])
            else:
                outputs = [(name, digest(output)) for name, output in entry.outputs.items()]
                assert outputs == [*said["outputs"].items()]
            # A client's own copy of what it uploaded names no writer.
            assert entry.writer == said["writer"] or (is_local and entry.writer is None)


def served_by(service):
    return lambda key: CachedResult.from_bytes(service.http.get(f"/v1/entries/{key}").content, key)


def rows_in(file):
    with contextlib.closing(sqlite3.connect(file)) as database:
        database.row_factory = sqlite3.Row
        tables = [name for (name,) in database.execute(_TABLES).fetchall()]
        return {name: [*map(dict, database.execute(f"SELECT * FROM {name}"))] for name in tables}


@quick
@since(1)
def test_migrating_keeps_every_row(stored, tmp_path):
    before = rows_in(file := Path(shutil.copy(stored / "cukiln.sqlite", tmp_path)))
    open_engine(file).dispose()
    after = rows_in(file)
    assert "writer" in after["requests"][0], "it was not migrated"
    for table, rows in before.items():
        for row in rows:
            assert any(row.items() <= kept.items() for kept in after[table]), table


@quick
@since(1)
def test_only_a_token_that_was_given_the_right_may_upload(reopened, facts):
    for name in facts.keys() & {"token", "untrusted_token", "upload_token"}:
        headers, may = bearing(facts[name]) | {"CuKiln-Job": "fork/1"}, name == "upload_token"
        assert reopened.http.get("/v1/toolchains", headers=headers).json()["may_upload"] == may
        assert (reopened.http.post("/v1/uploads/nvrtc", headers=headers).status_code != 403) == may


@quick
@since(1)
def test_the_database_keeps_its_tokens_counts_requests_misses_and_purges(reopened, stored, facts):
    assert {name: reopened.first_stats[name] for name in facts["stats"]} == facts["stats"]
    for key, (route, sent) in requests_of(stored, facts).items():
        assert key_of(REQUEST_CLASSES[route].from_json(sent)) == key
        assert reopened.http.get(f"/v1/requests/{key}").json().items() >= sent.items()
    listed = reopened.http.get("/v1/requests?job=release").json()
    assert {each["key"] for each in listed} == used_keys(facts)
    misses = reopened.http.get("/v1/misses").json()["misses"]
    assert sorted(miss["reason"] for miss in misses) == facts["misses"]
    purged = reopened.http.get("/v1/purges").json()["digests"]
    assert purged == [*map(digest_of_key, facts["purged"])]


@quick
@since(2)
def test_the_durable_store_and_the_later_tables_are_whole(reopened, stored, facts):
    http = reopened.http
    user = bearing(facts.get("upload_token", facts["token"])) | {"CuKiln-Job": "release"}
    chosen = http.get("/v1/toolchains").json()["chosen"]
    assert chosen["assembler"] == recorded(stored, "source")["assembler"]
    prefetched = http.post("/v1/prefetch", json=facts["working_sets"][-1], headers=user).content
    for route in ROUTES:
        assert (stored / "redis" / facts["keys"][route]).read_bytes() in prefetched
    assert_whole(facts, served_by(reopened))
    for key, record in facts["tuning"].items():
        assert http.get(f"/v1/tuning/{key}").json()["record"] == record
    page = http.get(f"/v1/dashboard/runs/{facts['run']}").raise_for_status().text
    assert all(key in page for key in facts["keys"].values())
    for label, status in (("release", 403), ("fork/1", 200)):
        headers = bearing(facts["untrusted_token"]) | {"CuKiln-Job": label}
        assert http.get("/v1/misses", headers=headers).status_code == status


@quick
@since(3)
def test_a_purge_finds_what_a_token_uploaded(reopened, facts):
    asked = {"writer": "token builder", "dry_run": True}
    purged = reopened.http.post("/v1/purges", json=asked).raise_for_status().json()
    writers = [each["writer"] for each in facts["entries"].values()]
    assert purged["keys"] == writers.count(asked["writer"])


@quick
@since(1)
def test_redis_entries_are_served(with_only_redis, stored, facts):
    with with_only_redis.redis() as cache:
        cache.flushall()
        cache.mset({f"cukiln:entry:{f.name}": f.read_bytes() for f in (stored / "redis").iterdir()})
    assert_whole(facts, served := served_by(with_only_redis))
    for key, (route, sent) in requests_of(stored, facts).items():
        if route != "triton-source":  # which is only ever looked up
            line, entries = last_line(with_only_redis.http.post(f"/v1/compile/{route}", json=sent))
            assert (line["outcome"], entries) == ("hit", served(key).to_bytes())


@quick
@since(1)
def test_the_local_cache_gives_its_entries_and_notes(stored, facts, tmp_path, monkeypatch):
    def name_of(topic):
        return digest(canonical_json(topic))

    disk = Disk(str(shutil.copytree(stored / "local-cache", tmp_path / "cache")), 1 << 30)
    # The note on the farm is filed under its URL, which is not this test's to use.
    kind, _, *rest = facts["farm_note"]
    note, url = disk.read(name_of(facts["farm_note"])), network.unused_url()
    disk.write(name_of([kind, url, *rest]), note)
    monkeypatch.setenv("CUKILN_CACHE_DIR", disk.folder)
    monkeypatch.setenv("CUTILE_TILEIRAS_PATH", str(tileiras_of_the_releases()))
    monkeypatch.setenv("CUKILN_PATH_MAP", f"{stored}=release")
    with cukiln.Client(url) as client:  # only the note can tell it the source route's key
        result = client.compile(load(stored / "kernel.py").kernel, signature(), "sm_90")
    assert (result.outcome, result.key) == ("local_hit", facts["keys"]["source"])
    assert_whole(facts, lambda key: CachedResult.read(key, disk.read), is_local=True)
    for key, record in facts.get("tuning", {}).items():
        assert as_json(LocalRecord.from_bytes(disk.read(key), key).record) == record


@quick
@since(1)
def test_a_bundle_serves_a_program_that_has_no_server_and_no_compiler(
    stored, facts, tmp_path, monkeypatch, no_compilers
):
    monkeypatch.setenv("CUKILN_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("CUKILN_PATH_MAP", f"{stored}=release")
    assert command("import", stored / "kernels.bundle").returncode == 0
    imported = Disk(str(tmp_path / "cache"), 0).read_imported
    assert_whole(facts, lambda key: CachedResult.read(key, imported))
    with (stored / "kernels.bundle").open("rb") as file:
        bundle = decode_bundle(file)
    items = {item.key: item for item in bundle.items}
    assert items.keys() == used_keys(facts)
    assert {key: as_json(each) for key, each in bundle.tuning.items()} == facts.get("tuning", {})
    with cukiln.Client(network.unused_url()) as client:
        results = {
            "source": client.compile(load(stored / "kernel.py").kernel, signature(), "sm_90"),
            "bytecode": client.compile_tileir(
                items[facts["keys"]["bytecode"]].request.bytecode, "sm_90"
            ),
            "nvrtc": client.compile_nvrtc(
                recorded(stored, "nvrtc")["source"], cukiln.NvrtcOptions("sm_90")
            ),
        }
    for route, result in results.items():
        expected = "local_hit", facts["keys"][route], facts["cubins"][route]
        assert (result.outcome, result.key, digest(result.cubin)) == expected


@quick
@since(3)
@pytest.mark.parametrize("is_imported", [False, True])
def test_a_bundle_tells_a_machine_without_nvrtc_what_the_toolkit_includes(
    stored, facts, is_imported, tmp_path, monkeypatch, no_compilers
):
    monkeypatch.setenv("CUKILN_CACHE_DIR", str(tmp_path / "cache"))
    if is_imported:
        shutil.copytree(stored / "cache-after-import", tmp_path / "cache")
    else:
        bundle = tmp_path / "includes.bundle"
        bundle.write_bytes(lzma.decompress((stored / "includes.bundle.xz").read_bytes()))
        monkeypatch.setenv("CUKILN_BUNDLES", str(bundle))
    folder = shutil.copytree(stored / "include", tmp_path / "include")  # outside any project
    (folder / "unused.h").touch()  # only the bundle can say that the toolkit does not include it
    options = cukiln.NvrtcOptions("sm_90", extra=[f"-I{folder}"])
    with cukiln.Client("off") as client:
        result = client.compile_nvrtc(WITH_INCLUDES, options)
    assert {"key": result.key, "cubin": digest(result.cubin)} == facts["with_includes"]


@since(3)
def test_a_record_still_answers_a_cutile_sweep(with_only_the_bundle, tmp_path):
    gpu = build_mock_gpu(tmp_path) | {"GPU_PREFERS_WIDE": 1}  # so that measuring would give 32
    assembler = {"CUTILE_TILEIRAS_PATH": tileiras_of_the_releases()}
    ran = with_only_the_bundle(sys.executable, "-c", CUTILE_SWEEP, **gpu | assembler)
    assert (ran.said, ran.tuning, [*ran.outcomes]) == ([16], {"shared": 1}, ["local_hit"])


@since(3)
def test_a_record_and_a_source_entry_still_answer_a_triton_sweep(with_only_the_bundle, tmp_path):
    gpu = build_mock_gpu(tmp_path) | {"GPU_PREFERS_WIDE": 1}  # so that measuring would give 4
    path = releases.path_with(releases.triton(TRITON_OF_THE_RELEASES))
    triton = {"PYTHONPATH": path, "TRITON_CACHE_DIR": tmp_path / "triton"}
    ran = with_only_the_bundle(sys.executable, "-c", TRITON_SWEEP, **gpu | triton)
    if sys.version_info[:2] != (3, 11):  # its Triton is another compiler, and must get nothing
        assert (ran.said, ran.tuning) == ([4], {"recorded": 1})
        return
    assert (ran.said, ran.tuning, [*ran.outcomes]) == ([1], {"shared": 1}, ["local_hit"])
    # Had the frontend run, it would have left a source entry under another key.
    assert not any(Disk(os.environ["CUKILN_CACHE_DIR"], 0).names_of(ENTRY_MAGIC))


@since(3)
def test_a_call_of_gcc_still_finds_its_pieces_after_a_changed_header(with_only_the_bundle, facts):
    ran = with_only_the_bundle(*BUILD.split(), PATH="/usr/bin")
    files = {Path(path): expected for path, expected in facts["gcc"]["files"].items()}
    if not all(file.exists() and digest(file.read_bytes()) == files[file] for file in files):
        assert ran.outcomes == {"fallback": 1}, "another gcc must get nothing"
        return
    assert ran.outcomes == {"local_hit": 1}
    assert "it is large" in ran.errors
    assert digest(Path("large.o").read_bytes()) == facts["gcc"]["object"]
    assert Path("large.d").read_text() == facts["gcc"]["dependencies"]


@quick
@since(1)
@pytest.mark.parametrize("route", ROUTES)
def test_a_recorded_request_keeps_its_key_and_still_compiles(service, stored, facts, route):
    sent, today = recorded(stored, route), toolchain_of(service)
    assert key_of(REQUEST_CLASSES[route].from_json(sent)) == facts["keys"][route]
    sent["assembler"] = today.nvrtc if route == "nvrtc" else today.assembler
    sent |= {name: getattr(today, name) for name in ("frontend", "python") if name in sent}
    line, entries = last_line(service.http.post(f"/v1/compile/{route}", json=sent))
    assert "outcome" in line, line
    answer = CachedResult.from_bytes(entries, key := key_of(REQUEST_CLASSES[route].from_json(sent)))
    assert answer.final.outputs["cubin"].startswith(b"\x7fELF")
    assert (
        key != facts["keys"][route]
        or digest(answer.final.outputs["cubin"]) == facts["cubins"][route]
    )

"""What each release stored must open, whole. A release's folder is never edited or made again.

Each holds what a server and a client left after compiling `kernel.py` by the source and bytecode
routes and a CUDA C++ kernel, and `facts.json`: what they said of it at the time. Where those name
tuning records, the same run also autotuned a Triton kernel.
"""

import hashlib
import json
import shutil
import subprocess
from pathlib import Path

import pytest

import cukiln
from cukiln._bundles.format import decode_bundle
from cukiln._disk import Disk
from cukiln_compilers.all_compilers import COMPILERS, REQUEST_CLASSES
from cukiln_core.entries import CachedResult, decode_entry
from cukiln_core.requests import digest_of_key, key_of
from cukiln_core.tuning import LocalRecord
from cukiln_core.values import canonical_json
from tests.support import network, releases
from tests.support.kernels import load, signature
from tests.support.requests import last_line, toolchain_of
from tests.support.service import CUKILN, Service

pytestmark = pytest.mark.quick

TILEIRAS_OF_THE_RELEASES = "13.5.37"  # its hash is in their keys
ROUTES = ("source", "bytecode", "nvrtc")
RELEASES = sorted(path.name for path in Path(__file__).parent.glob("release-*"))


@pytest.fixture(scope="module", params=RELEASES)
def stored(request):
    return Path(__file__).with_name(request.param)


@pytest.fixture(scope="module")
def facts(stored):
    return json.loads((stored / "facts.json").read_text())


@pytest.fixture(scope="module")
def reopened(stored, facts, tmp_path_factory):
    folder = tmp_path_factory.mktemp("reopened")
    shutil.copy(stored / "cukiln.sqlite", folder)
    with Service(folder, "--workers", "0", "--require-tokens") as service:
        service.http.headers["Authorization"] = f"Bearer {facts['token']}"
        yield service


def recorded(stored, route):
    return json.loads((stored / "requests" / f"{route}.json").read_text())


def as_json(record):
    return json.loads(json.dumps(record.to_json()))


def digest(cubin):
    return hashlib.sha256(cubin).hexdigest()


def test_no_token_of_an_earlier_release_may_upload(reopened, facts):
    assert not reopened.http.get("/v1/toolchains").json()["may_upload"]
    assert reopened.http.post("/v1/uploads/nvrtc").status_code == 403
    assert reopened.sql("SELECT DISTINCT may_upload FROM tokens") == [(0,)]


def test_the_database_keeps_its_tokens_counts_requests_misses_and_purges(reopened, stored, facts):
    stats = reopened.stats()
    assert {name: stats[name] for name in facts["stats"]} == facts["stats"]
    for route, key in facts["keys"].items():
        assert key_of(REQUEST_CLASSES[route].from_json(recorded(stored, route))) == key
        kept = reopened.http.get(f"/v1/requests/{key}").json()
        assert kept.items() >= recorded(stored, route).items()
    listed = reopened.http.get("/v1/requests?job=release").json()
    assert {each["key"] for each in listed} == set(facts["keys"].values())
    misses = reopened.http.get("/v1/misses").json()["misses"]
    assert sorted(miss["reason"] for miss in misses) == facts["misses"]
    purged = reopened.http.get("/v1/purges").json()["digests"]
    assert purged == [*map(digest_of_key, facts["purged"])]


@pytest.mark.parametrize("release", RELEASES[1:])
def test_the_durable_store_and_the_later_tables_are_whole(release, tmp_path):
    stored = shutil.copytree(Path(__file__).with_name(release), tmp_path / "data")
    facts = json.loads((stored / "facts.json").read_text())
    flags = "--workers=0", "--require-tokens", f"--store-url={stored / 'store'}"
    with Service(stored, *flags) as service:
        http = service.http
        http.headers["Authorization"] = f"Bearer {facts['token']}"
        http.headers["CuKiln-Job"] = "release"
        chosen = http.get("/v1/toolchains").json()["chosen"]
        assert chosen["assembler"] == recorded(stored, "source")["assembler"]
        prefetched = http.post("/v1/prefetch", json=facts["working_sets"][-1]).content
        for route in ROUTES:
            assert (stored / "redis" / facts["keys"][route]).read_bytes() in prefetched
        for route, key in facts["keys"].items():
            cached = CachedResult.from_bytes(http.get(f"/v1/entries/{key}").content, key)
            assert digest(cached.final.outputs["cubin"]) == facts["cubins"][route]
        for key, record in facts["tuning"].items():
            assert http.get(f"/v1/tuning/{key}").json()["record"] == record
        page = http.get(f"/v1/dashboard/runs/{facts['run']}").raise_for_status().text
        assert all(key in page for key in facts["keys"].values())
        http.headers["Authorization"] = f"Bearer {facts['untrusted_token']}"
        for job, status in (("release", 403), ("fork/1", 200)):
            assert http.get("/v1/misses", headers={"CuKiln-Job": job}).status_code == status


def test_redis_entries_are_served(stored, facts, tmp_path):
    with Service(tmp_path, "--workers", "0") as service, service.redis() as cache:
        for file in (stored / "redis").iterdir():
            cache.set(f"cukiln:entry:{file.name}", file.read_bytes())
        for route, key in facts["keys"].items():
            looked_up = service.http.get(f"/v1/entries/{key}").content
            assert (
                digest(CachedResult.from_bytes(looked_up, key).final.outputs["cubin"])
                == facts["cubins"][route]
            )
            line, sent = last_line(
                service.http.post(f"/v1/compile/{route}", json=recorded(stored, route))
            )
            assert (line["outcome"], sent) == ("hit", looked_up)


def test_the_local_cache_gives_its_entries_and_notes(stored, facts, tmp_path, monkeypatch):
    def name_of(topic):
        return digest(canonical_json(topic))

    disk = Disk(str(shutil.copytree(stored / "local-cache", tmp_path / "cache")), 1 << 30)
    # The note on the farm is filed under its URL, which is not this test's to use.
    kind, _, *rest = facts["farm_note"]
    note, url = disk.read(name_of(facts["farm_note"])), network.unused_url()
    disk.write(name_of([kind, url, *rest]), note)
    monkeypatch.setenv("CUKILN_CACHE_DIR", disk.folder)
    assembler = releases.older_tileiras(TILEIRAS_OF_THE_RELEASES) / "nvidia/cu13/bin/tileiras"
    monkeypatch.setenv("CUTILE_TILEIRAS_PATH", str(assembler))
    monkeypatch.setenv("CUKILN_PATH_MAP", f"{stored}=release")
    with cukiln.Client(url) as client:  # only the note can tell it the source route's key
        result = client.compile(load(stored / "kernel.py").kernel, signature(), "sm_90")
    assert (result.outcome, result.key) == ("local_hit", facts["keys"]["source"])
    for route, key in facts["keys"].items():
        entry = decode_entry(disk.read(key), key)
        if route == "source":
            entry = decode_entry(disk.read(entry.next_key), entry.next_key)
        assert digest(entry.outputs["cubin"]) == facts["cubins"][route]
    for key, record in facts.get("tuning", {}).items():
        assert as_json(LocalRecord.from_bytes(disk.read(key), key).record) == record


def test_a_bundle_serves_a_program_that_has_no_server_and_no_compiler(
    stored, facts, tmp_path, monkeypatch
):
    monkeypatch.setenv("CUKILN_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("CUKILN_PATH_MAP", f"{stored}=release")
    subprocess.run([*CUKILN, "import", stored / "kernels.bundle"], check=True, capture_output=True)
    for compiler in COMPILERS.values():
        monkeypatch.setattr(type(compiler), "find", lambda _: None)
    with (stored / "kernels.bundle").open("rb") as file:
        bundle = decode_bundle(file)
    items = {item.key: item for item in bundle.items}
    assert items.keys() == set(facts["keys"].values())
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

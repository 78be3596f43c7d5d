"""Bundles, verification and purging, on a service of their own."""

import hashlib
import io
import os
import re
import subprocess
import uuid
from pathlib import Path

import pytest

import cukiln
from cukiln._bundles.format import DamagedBundle, Item, decode_bundle, encode_bundle
from cukiln._disk import Disk
from cukiln_core.entries import ENTRY_MAGIC, CachedResult, decode_entry, encode_entry
from cukiln_core.jobs import entry_name
from cukiln_core.limits import MAX_LISTED
from cukiln_core.requests import digest_of_key
from tests.stories.test_ci import command
from tests.support import network
from tests.support.entries import ASSEMBLY, cubin_entry
from tests.support.kernels import filling, load, signature
from tests.support.service import CUKILN, Service, wait_until


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    with Service(tmp_path_factory.mktemp("maintenance"), "--workers", "1") as service:
        yield service


@pytest.fixture
def exported(own, new_client, cold, tmp_path):
    kernel, job, path = cold(), str(uuid.uuid4()), tmp_path / "kernels.bundle"
    result = new_client(own.url, CUKILN_JOB=job).compile(kernel, signature(), "sm_90")
    ran = command("export", path, "--url", own.url, "--job", job)
    assert ran.returncode == 0, ran.stderr
    assert hashlib.sha256(path.read_bytes()).hexdigest() in ran.stdout
    return kernel, result, path


def purge(service, **conditions):
    return service.http.post("/v1/purges", json=conditions).raise_for_status().json()


def test_a_node_with_no_server_and_no_tileiras_starts(exported, new_client, tmp_path, monkeypatch):
    kernel, result, path = exported
    folder, digest = tmp_path / "node", hashlib.sha256(path.read_bytes()).hexdigest()
    assert command("import", path, "--sha256", digest, CUKILN_CACHE_DIR=folder).returncode == 0
    Disk(str(folder), 10).write("evicts", b"all")
    monkeypatch.setattr("cukiln_compilers.tileiras.compiler.find_toolkit", lambda: None)
    node = new_client(network.unused_url(), CUKILN_CACHE_DIR=folder, CUKILN_STRICT=1)
    served = node.compile(kernel, signature(), "sm_90")
    assert (served.outcome, served.cubin) == ("local_hit", result.cubin)


def test_bytecode_and_nvrtc_are_bundled_and_verified(own, new_client, write, tmp_path):
    purge(own, older_than=0)
    job, path, folder = str(uuid.uuid4()), tmp_path / "mixed.bundle", tmp_path / "node"
    kernel = write(filling("ct.static_eval(hash(7))")).kernel
    source = f'extern "C" __global__ void fill(int *x) {{ *x = 7; }}  // {job}'

    def compile_both(client):
        return [
            client.compile(kernel, signature(), "sm_90"),
            client.compile_nvrtc(source, cukiln.NvrtcOptions(arch="sm_90")),
        ]

    built = compile_both(new_client(own.url, CUKILN_JOB=job))
    assert [result.route for result in built] == ["bytecode", "nvrtc"]
    assert "identical  2" in command("verify", "--url", own.url).stdout
    assert command("export", path, "--url", own.url, "--job", job, "--no-requests").returncode == 0
    assert job.encode() not in path.read_bytes()
    assert command("import", path, CUKILN_CACHE_DIR=folder).returncode == 0
    served = compile_both(new_client(network.unused_url(), CUKILN_CACHE_DIR=folder))
    assert [(r.outcome, r.cubin) for r in served] == [("local_hit", r.cubin) for r in built]


def test_a_bad_bundle_is_refused_whole(exported, tmp_path):
    path, folder = exported[2], tmp_path / "node"
    sound = path.read_bytes()
    bundle = decode_bundle(io.BytesIO(sound))
    [item] = bundle.items
    cached = bundle.encoded_result(item)
    outside = encode_entry(
        CachedResult.from_bytes(cached, item.key).final._replace(key="../outside")
    )
    bundle = bundle._replace(results=io.BytesIO(sound + outside))
    malformed = [
        b"".join(encode_bundle(bundle._replace(items=[item, bad])))
        for bad in (
            item._replace(size=item.size - 1),
            item._replace(key="0" * 64),
            item._replace(request=item.request._replace(python="2.7")),
            Item("../outside", None, len(sound), len(outside)),
        )
    ]
    for bad in (b"", sound[:-1], sound + b"\n", sound.replace(b" 1\n", b" 2\n", 1), *malformed):
        with pytest.raises(DamagedBundle):
            decode_bundle(io.BytesIO(bad))
    for content, flags in ((malformed[0], ()), (sound, ("--sha256", "0" * 64))):
        path.write_bytes(content)
        ran = command("import", path, *flags, CUKILN_CACHE_DIR=folder)
        assert (ran.returncode, "is refused" in ran.stderr, folder.exists()) == (1, True, False)


def test_a_bundle_is_written_through_and_read_from_what_is_no_plain_file(own, exported, tmp_path):
    exporting = [*CUKILN, "export", "--url", own.url, "--top", "1"]
    os.mkfifo(pipe := tmp_path / "pipe")
    with subprocess.Popen([*CUKILN, "import", pipe], stdout=subprocess.DEVNULL) as importing:
        subprocess.run([*exporting, pipe], check=True, capture_output=True)
    assert (importing.returncode, pipe.is_fifo()) == (0, True)

    (link := tmp_path / "link").symlink_to(target := tmp_path / "target")
    with target.open("wb") as output:  # so the summary must go elsewhere
        subprocess.run([*exporting, link], check=True, stdout=output, stderr=subprocess.PIPE)
    with target.open("rb") as file:
        assert (link.is_symlink(), len(decode_bundle(file).items)) == (True, 1)


def test_a_damaged_bundle_that_is_larger_than_memory_is_refused(exported):
    os.truncate(path := exported[2], 900 << 20)
    limited = ["prlimit", f"--as={500 << 20}", *CUKILN, "import", path]
    ran = subprocess.run(limited, capture_output=True, text=True)
    assert (ran.returncode, ran.stderr.endswith("its checksum does not match\n")) == (1, True)


def test_importing_into_a_server_replays(own, exported):
    _, result, path = exported
    assert purge(own, key=result.key)["stored"] == 2
    with own.expect_runs(frontend=1, assembler=1):
        assert command("import", path, "--url", own.url).returncode == 0
    stored = own.http.get(f"/v1/entries/{result.key}").content
    assert CachedResult.from_bytes(stored, result.key).final.outputs["cubin"] == result.cubin


def test_verify_finds_a_wrong_cubin_and_leaves_it(own, new_client, cold):
    purge(own, older_than=0)
    key = new_client(own.url).compile(cold(), signature(), "sm_90").key
    with own.expect_runs(frontend=1, assembler=1):
        ran = command("verify", "--url", own.url)
    assert (ran.returncode, "identical  1" in ran.stdout) == (0, True), ran.stderr
    with own.redis() as cache:
        second = decode_entry(cache.get(entry_name(key)), key).next_key
        sound = decode_entry(cache.get(entry_name(second)), second)
        cache.set(
            entry_name(second), wrong := encode_entry(sound._replace(outputs={"cubin": b"wrong"}))
        )
        ran = command("verify", "--url", own.url)
        assert (ran.returncode, f"{key}: cubin" in ran.stderr) == (1, True)
        assert (cache.get(entry_name(second)), len(cache.keys(entry_name("*")))) == (wrong, 2)


def test_a_purge_reaches_memory_and_local_caches(own, new_client, cold, tmp_path, an_hour_passes):
    doomed = load(tmp_path / "k.py", filling().replace("def kernel", "def doomed")).doomed
    spared, client = cold(), new_client(own.url)
    key, _ = (client.compile(kernel, signature(), "sm_90").key for kernel in (doomed, spared))
    assembler = own.http.get("/v1/toolchains").json()["chosen"]["assembler"]
    assert purge(own, kernel="doomed", toolchain=assembler[:12], dry_run=True)["stored"] == 2
    assert purge(own, kernel="doomed", toolchain="0" * 12)["keys"] == 0
    assert purge(own, older_than=3600)["keys"] == 0
    assert own.http.post("/v1/purges", json={}).status_code == 422
    assert own.http.get(f"/v1/entries/{key}").status_code == 200
    ran = command("purge", "--url", own.url, "--kernel", "doomed")
    assert re.search(r"stored +2", ran.stdout), ran.stderr
    assert own.http.get(f"/v1/entries/{key}").status_code == 404
    wait_until(lambda: digest_of_key(key) in own.http.get("/v1/purges").json()["digests"])
    an_hour_passes()
    with cukiln.Client(own.url) as later:
        outcomes = [
            later.compile(k, signature(), "sm_90").outcome for k in (doomed, spared, doomed)
        ]
    assert outcomes == ["compiled", "local_hit", "local_hit"]


def test_a_client_too_far_behind_drops_its_entries_and_keeps_its_metadata(
    own, new_client, cold, an_hour_passes
):
    def epoch():
        return own.http.get("/v1/toolchains").json()["purge_epoch"]

    def told_since(seen):
        return own.http.get("/v1/purges", params={"since": seen}).json()["digests"]

    with new_client(own.url) as client:
        client.compile(kernel := cold(), signature(), "sm_90")
    files = [*Path(os.environ["CUKILN_CACHE_DIR"]).glob("files/*/*")]
    notes = [file for file in files if not file.read_bytes().startswith(ENTRY_MAGIC)]
    with own.redis() as cache:
        keys = [f"{number:08x}" * 8 for number in range(MAX_LISTED + 1)]
        cache.mset({entry_name(key): cubin_entry(key) for key in keys})
    epochs = [epoch()]
    for conditions in ({"toolchain": ASSEMBLY.compiler}, {"key": "b" * 64}):
        purge(own, **conditions)
        epochs.append(wait_until(lambda: (now := epoch()) not in epochs and now))
    assert [told_since(each) for each in epochs] == [None, [digest_of_key("b" * 64)], []]
    an_hour_passes()
    with cukiln.Client(own.url) as later:
        assert later.compile(kernel, signature(), "sm_90").outcome == "hit"
    assert notes and all(file.exists() for file in notes)

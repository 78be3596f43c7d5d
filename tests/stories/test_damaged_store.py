"""Damage to stored entries is named and repaired, and purged things stay gone."""

import asyncio
import contextlib
import os
import shutil
import sqlite3
import zlib

import pytest

import cukiln
from cukiln_core.jobs import entry_name
from cukiln_core.requests import key_of
from cukiln_server.db.database import Database
from cukiln_server.db.engine import open_engine
from cukiln_server.storage.indexed_store import IndexedStore
from cukiln_store.folder_store import FolderStore
from cukiln_store.known_purges import EPOCH_NAME
from cukiln_store.store import StoreError
from tests.stories.test_durable_store import KEYS, made_up
from tests.support.assemblers import wrapper
from tests.support.nvrtc import storing
from tests.support.requests import last_line, source_request, toolchain_of
from tests.support.runs import command
from tests.support.service import Service, wait_until


def put_a_folder_there(file):
    file.unlink()
    (file / "inside").mkdir(parents=True)


def put_a_loop_there(file):
    file.unlink()
    file.symlink_to(file.name)


def put_a_pipe_there(file):
    file.unlink()
    os.mkfifo(file)


DAMAGES = (
    lambda file: file.write_bytes(b""),
    lambda file: file.write_bytes(file.read_bytes()[:-9]),
    lambda file: file.write_bytes(file.read_bytes()[:-1] + bytes([file.read_bytes()[-1] ^ 1])),
    lambda file: file.unlink(),
    put_a_folder_there,
    put_a_loop_there,
    put_a_pipe_there,
    lambda file: os.truncate(file, 1 << 33),
)


@pytest.fixture(scope="module")
def _own(tmp_path_factory):
    with Service(tmp_path_factory.mktemp("damaged"), "--workers=1") as service:
        yield service


@pytest.fixture
def own(_own):
    _own.http.post("/v1/purges", json={"older_than": 0}).raise_for_status()
    return _own


@pytest.fixture
def build(own, new_client):
    def build(source):
        client = new_client(own.url, CUKILN_STRICT=1)
        return client.compile_nvrtc(source, cukiln.NvrtcOptions(arch="sm_90"))

    return build


def holds(file, content):
    with contextlib.suppress(OSError):
        return file.stat().st_size == len(content) and file.read_bytes() == content
    return False


def test_verify_names_and_repairs_every_kind_of_damage(own, build):
    files = [own.stored_file(build(storing()).key) for _ in range(len(DAMAGES) + 2)]
    contents = [file.read_bytes() for file in files]
    *only_in_the_store, in_redis, in_both = files
    for damage, file in zip(DAMAGES, only_in_the_store, strict=True):
        damage(file)
    in_both.write_bytes(b"")
    with own.redis() as cache:
        cache.mset({entry_name(file.name): b"damaged" for file in (in_redis, in_both)})
        ran = command("verify", CUKILN_URL=own.url)
        assert cache.get(entry_name(in_redis.name)) == contents[-2]
    assert ran.returncode == 1 and ran.stdout.split()[-2:] == ["repaired", str(len(files))]
    assert all(file.name in ran.stderr for file in files)
    assert all(map(holds, files[:-1], contents))
    assert command("verify", CUKILN_URL=own.url).stdout.split()[:3] == [
        "Verified",
        "identical",
        str(len(files)),
    ]


def test_a_hit_from_redis_has_the_damaged_file_behind_it_repaired(own, build):
    files = [own.stored_file(build(storing()).key) for _ in DAMAGES]
    contents = [file.read_bytes() for file in files]
    for damage, file in zip(DAMAGES, files, strict=True):
        damage(file)
        own.http.get(f"/v1/entries/{file.name}").raise_for_status()
    wait_until(lambda: all(map(holds, files, contents)))
    assert all(f"copy of {file.name} is damaged" in own.output for file in files)


def test_an_older_redis_never_gives_out_a_purged_entry(own, build):
    key = build(source := storing()).key
    with own.redis() as cache:
        before = {name: cache.get(name) or b"" for name in (entry_name(key), EPOCH_NAME)}
        own.http.post("/v1/purges", json={"key": key}).raise_for_status()
        for _ in range(5):  # the server's repeat, once a second, cannot come first every time
            cache.mset(before)
            assert own.http.get(f"/v1/entries/{key}").status_code == 404
        cache.mset(before)
    assert build(source).outcome == "compiled"


def test_a_purge_can_erase_the_source_and_the_logs_that_quote_it(own, build):
    key = build(storing(before="#warning confidential")).key
    with pytest.raises(cukiln.NvrtcError):
        build(storing(before="confidential mistake;"))
    wait_until(lambda: own.sql("SELECT 1 FROM failures WHERE log LIKE '%confidential%'"))
    [[body]] = own.sql("SELECT body FROM requests WHERE key = ?", key)
    assert b"confidential" in zlib.decompress(body)
    with own.redis() as cache:
        cache.save()
    assert b"confidential" in (own.data_dir / "entries.rdb").read_bytes()
    for flags in ([], ["--source", "--dry-run"]):
        command("purge", "--older-than=0s", *flags, CUKILN_URL=own.url).check_returncode()
        assert own.http.get(f"/v1/requests/{key}").status_code == 200
    with contextlib.closing(sqlite3.connect(own.data_dir / "cukiln.sqlite")) as database, database:
        database.execute("INSERT INTO runs VALUES ('trial', '', 'nvrtc', '', 0, 'confidential', 1)")
    command("purge", "--source", "--key", "0" * 64, CUKILN_URL=own.url).check_returncode()
    assert own.sql("SELECT 1 FROM failures") and own.sql("SELECT 1 FROM requests")

    command("purge", "--source", "--older-than=0s", CUKILN_URL=own.url).check_returncode()
    assert own.http.get(f"/v1/requests/{key}").status_code == 404
    assert not own.sql("SELECT 1 FROM misses")
    wait_until((own.data_dir / "entries.rdb").exists)
    on_disk = b"".join(file.read_bytes() for file in own.data_dir.rglob("*") if file.is_file())
    assert body[-40:] not in on_disk and b"confidential" not in on_disk


def test_a_source_whose_assembler_failed_is_erased_too(tmp_path, cold):
    failing = wrapper(tmp_path / "tileiras", "grep -q kernel $1 && echo confidential >&2 && exit 1")
    with Service(tmp_path / "data", "--workers=1", CUTILE_TILEIRAS_PATH=failing) as own:
        request = source_request(cold(), toolchain=toolchain_of(own))
        said, _ = last_line(own.http.post("/v1/compile/source", json=request.to_json()))
        assert "confidential" in said["failure"]["log"]
        file = own.stored_file(key_of(request))
        command(
            "purge", "--source", "--kernel", request.kernel, CUKILN_URL=own.url
        ).check_returncode()
        assert not file.exists()
        assert b"confidential" not in (own.data_dir / "cukiln.sqlite").read_bytes()
        assert own.sql("SELECT failure FROM runs WHERE failure > ''") == [("the log was purged",)]


@pytest.fixture
def indexed(tmp_path):
    engine = open_engine(tmp_path / "cukiln.sqlite")
    yield IndexedStore(str(tmp_path / "store"), 10_000, Database(engine))
    engine.dispose()


async def fill(store, keys):
    for key in keys:
        await store.put(key, made_up(key, 1000))


def files_in(folder):
    return {file.name: file for file in folder.glob("store/entries/*/*")}


def test_files_that_cannot_be_deleted_are_named_once_and_the_rest_is_trimmed(
    indexed, tmp_path, monkeypatch, caplog
):
    delete, stuck = FolderStore._delete, KEYS[:2]

    async def unless_stuck(store, key):  # root may delete any file
        if key in stuck:
            raise StoreError("Operation not permitted")
        await delete(store, key)

    async def story():
        await fill(indexed, KEYS[:5])
        put_a_folder_there(files_in(tmp_path)[KEYS[2]])
        shutil.rmtree(folder := files_in(tmp_path)[KEYS[3]].parent)
        folder.touch()
        for start in (5, 25):
            await fill(indexed, KEYS[start : start + 20])
            await indexed.trim()

    monkeypatch.setattr(FolderStore, "_delete", unless_stuck)
    asyncio.run(story())
    left = files_in(tmp_path)
    assert sum(file.stat().st_size for file in left.values()) == indexed.used_bytes <= 10_000
    assert left.keys() == {*stuck, *KEYS[45 - len(left) + 2 : 45]} and len(left) > 5
    assert caplog.text.count("cannot be deleted") == 1


def test_after_a_power_cut_the_index_keeps_only_whole_entries(indexed, tmp_path):
    async def story():
        await fill(indexed, KEYS[:30])
        assert await indexed.reconcile() and not await indexed.reconcile()
        files = files_in(tmp_path)
        put_a_loop_there(files[KEYS[15]])
        for key in KEYS[16:30]:
            files[key].write_bytes(b"")
        (half_written := files[KEYS[0]].with_name(f"{KEYS[0]}#1")).touch()
        os.utime(half_written, (0, 0))
        assert await indexed.reconcile()

    asyncio.run(story())
    with contextlib.closing(sqlite3.connect(tmp_path / "cukiln.sqlite")) as database:
        listed = {key for [key] in database.execute("SELECT key FROM stored_entries")}
    assert listed == files_in(tmp_path).keys() == set(KEYS[:15])

"""`cukiln serve` with the store that it has by default: a folder in its data directory."""

import random
import shutil
import time

import psutil
import pytest

from cukiln_core.entries import decode_entry, encode_entry
from cukiln_core.jobs import entry_name
from tests.support.entries import ASSEMBLY, cubin_entry
from tests.support.kernels import signature, stock
from tests.support.runs import command
from tests.support.service import Service, wait_until

KEYS = [f"{number:02x}" * 32 for number in range(1, 201)]


@pytest.fixture(autouse=True)
def _strict(monkeypatch):
    monkeypatch.setenv("CUKILN_STRICT", "1")


def stored(service):
    return {path.name: path for path in (service.data_dir / "store").glob("entries/*/" + "?" * 64)}


def made_up(key, size=200_000):
    return cubin_entry(key, random.Random(key).randbytes(size))


def is_hit(service, key):
    return service.http.get(f"/v1/entries/{key}").status_code == 200


def add(service, key):
    """To Redis alone, as a worker does. Its first use then takes it to the store."""
    with service.redis() as cache:
        cache.set(entry_name(key), made_up(key))
    assert is_hit(service, key)


def test_nothing_is_compiled_again_when_redis_is_lost_or_frozen(tmp_path, new_client, cold):
    with Service(tmp_path, "--workers=1", "--memory-mb=0") as service:
        first = new_client(service.url).compile(kernel := cold(), signature(), "sm_90")
        service.stop()
        (tmp_path / "entries.rdb").unlink()
        service.start()
        results = [new_client(service.url).compile(kernel, signature(), "sm_90")]
        with service.redis() as cache:
            wait_until(lambda: cache.dbsize() == 2)
        (frozen := service.redis_process("cache")).suspend()
        try:
            results.append(new_client(service.url).compile(kernel, signature(), "sm_90"))
        finally:
            frozen.resume()
        assert service.runs() == (1, 1)
    assert [(each.outcome, each.cubin) for each in results] == [("hit", first.cubin)] * 2


def test_what_a_server_with_no_store_left_in_redis_is_taken_in(tmp_path):
    with Service(tmp_path, "--workers=0", "--store-url=off") as service, service.redis() as cache:
        cache.mset({entry_name(key): made_up(key, 100) for key in KEYS})
    with Service(tmp_path, "--workers=0") as service:
        wait_until(lambda: stored(service).keys() == set(KEYS))


@pytest.mark.parametrize("store", [[], ["--store-url=off"]], ids=["store", "no store"])
def test_with_a_redis_of_a_tenth_the_size_the_hot_set_stays_in_it(tmp_path, store):
    hot, rest = KEYS[:3], KEYS[3:]
    with (
        Service(tmp_path, "--workers=0", "--cache-mb=8", *store) as service,
        service.redis() as cache,
    ):
        cache.config_set("maxmemory-samples", 64)  # so that its choice is exact
        for key in hot:
            add(service, key)
        for number, key in enumerate(rest):
            entry = made_up(key, 400_000)
            cache.set(entry_name(key), entry)
            if not store:
                (tmp_path / "store/entries" / key[:2]).mkdir(parents=True, exist_ok=True)
                (tmp_path / "store/entries" / key[:2] / key).write_bytes(entry)
            assert all(is_hit(service, each) for each in hot)  # from the server's memory
            time.sleep(0.4 if number < 30 else 0)  # Redis counts in seconds
            if number == 29:
                assert cache.exists(*map(entry_name, hot)) == len(hot)
                assert cache.info()["evicted_keys"] > len(hot)
        assert all(is_hit(service, key) for key in KEYS) == (not store)


def test_the_least_recently_used_go_first_and_every_kind_of_hit_is_a_use(tmp_path):
    from_memory, local, prefetched, *idle = KEYS[:9]
    with Service(tmp_path, "--workers=0", "--store-gb=0.002") as service:

        def last_use(key):
            rows = service.sql("SELECT used_at FROM stored_entries WHERE key = ?", key)
            return rows[0][0] if rows else 0

        for key in KEYS[:9]:
            add(service, key)
        wait_until(lambda: all(map(last_use, KEYS[:9])))
        since = time.time()
        report = {"outcomes": {}, "reasons": {}, "uses": {local: 1}, "prefetched": {prefetched: 1}}
        service.http.post("/v1/reports", json=report).raise_for_status()
        assert is_hit(service, from_memory)
        wait_until(lambda: min(map(last_use, KEYS[:3])) > since)
        for key in KEYS[9:15]:
            add(service, key)
        wait_until(lambda: set(KEYS[9:15]) <= stored(service).keys() and len(stored(service)) <= 10)
        assert stored(service).keys() - set(idle) == {*KEYS[:3], *KEYS[9:15]}


def test_the_index_is_rebuilt_from_the_store_and_follows_a_new_one(tmp_path):
    def listed():
        return {key for [key] in service.sql("SELECT key FROM stored_entries")}

    with Service(tmp_path, "--workers=0") as service:
        add(service, KEYS[0])
        wait_until(listed)
    for lost in ("cukiln.sqlite", "entries.rdb"):
        (tmp_path / lost).unlink()
    with Service(tmp_path, "--workers=0") as service:
        wait_until(lambda: listed() == {KEYS[0]})
    with Service(tmp_path, "--workers=0", f"--store-url={tmp_path}/another") as service:
        wait_until(lambda: not listed())


def test_a_store_that_cannot_be_written_is_named_and_catches_up(tmp_path, new_client, cold):
    with Service(tmp_path, "--workers=1") as service:
        (tmp_path / "store/entries").touch()
        result = new_client(service.url).compile(kernel := cold(), signature(), "sm_90")
        assert (result.cubin, result.reason) == (stock(kernel), None)
        wait_until(lambda: "the durable store cannot be written" in service.output)
        (tmp_path / "store/entries").unlink()
        wait_until(lambda: result.key in stored(service))
        assert service.output.count("server: the durable store cannot be written") <= 1


def test_verify_and_purge_reach_the_store(tmp_path, new_client, cold):
    with Service(tmp_path, "--workers=1") as service:
        key = new_client(service.url).compile(kernel := cold(), signature(), "sm_90").key
        wait_until(lambda: len(stored(service)) == 2)
        assert command("verify", CUKILN_URL=service.url).returncode == 0
        [(cubin_key, file)] = (each for each in stored(service).items() if each[0] != key)
        wrong = decode_entry(file.read_bytes(), cubin_key)._replace(
            outputs={"cubin": stock(cold())}
        )
        file.write_bytes(encode_entry(wrong))
        verified = command("verify", CUKILN_URL=service.url)
        assert (verified.returncode, key in verified.stdout + verified.stderr) == (1, True)
        command("purge", "--key", key, CUKILN_URL=service.url).check_returncode()
        assert not stored(service)
        again = new_client(service.url).compile(kernel, signature(), "sm_90")
        assert (again.outcome, again.cubin) == ("compiled", stock(kernel))


@pytest.mark.parametrize("store", [[], ["--store-url=off"]], ids=["store", "no store"])
def test_purging_a_toolchain_finds_entries_that_have_no_record(tmp_path, store):
    with Service(tmp_path, "--workers=0", *store) as service, service.redis() as cache:
        add(service, KEYS[0])
        if not store:
            wait_until(lambda: service.sql("SELECT 1 FROM stored_entries"))
            cache.flushall()
        cache.set(entry_name(KEYS[1]), made_up(KEYS[1]))
        command("purge", "--toolchain", "b" * 8, CUKILN_URL=service.url).check_returncode()
        assert cache.exists(entry_name(KEYS[1]))
        command(
            "purge", "--toolchain", ASSEMBLY.compiler[:8], CUKILN_URL=service.url
        ).check_returncode()
        assert not (is_hit(service, KEYS[0]) or is_hit(service, KEYS[1]) or stored(service))


def test_the_stores_credentials_reach_no_other_process(tmp_path):
    names = ("AWS_SECRET_ACCESS_KEY", "GOOGLE_SERVICE_ACCOUNT_KEY", "AZURE_STORAGE_ACCOUNT_KEY")
    # Through `env`, since /proc shows only the variables that a process was started with.
    launcher = ["env", *(f"{name}=the secret" for name in names)]
    with Service(tmp_path, "--workers=1", launcher=launcher) as service:
        python = [each for each in service.descendants() if "python" in each.name()]
        assert len(python) >= 2
        assert not any("the secret" in each.environ().values() for each in python)
        assert "the secret" in psutil.Process(service.process.pid).environ().values()


@pytest.mark.parametrize(
    "flag",
    ["--store-url=ftp://x", "--store-url=s3://me:secret@bucket", "--store-gb=0", "--store-gb=x"],
)
def test_a_bad_setting_is_refused_at_once(tmp_path, flag):
    ran = command("serve", f"--data-dir={tmp_path}", flag)
    assert (ran.returncode, flag.partition("=")[0] in ran.stderr) == (2, True)
    assert "secret" not in ran.stderr


def test_a_purge_outlives_a_redis_snapshot_from_before_it(tmp_path):
    with Service(tmp_path, "--workers=0") as service:
        for key in KEYS[:3]:
            add(service, key)
        for key in KEYS[:2]:  # the first snapshot has no purge in it, and the second has one
            with service.redis() as cache:
                cache.save()
            snapshot = (tmp_path / "entries.rdb").read_bytes()
            service.http.post("/v1/purges", json={"key": key}).raise_for_status()
            service.stop()
            (tmp_path / "entries.rdb").write_bytes(snapshot)
            service.start()
            assert not is_hit(service, key) and key not in stored(service)
        assert is_hit(service, KEYS[2])


def test_an_emptied_store_is_filled_again_and_a_dry_run_is_no_use(tmp_path):
    with Service(tmp_path, "--workers=0") as service:
        add(service, KEYS[0])
        wait_until(lambda: service.sql("SELECT 1 FROM stored_entries"))
        service.stop()
        shutil.rmtree(tmp_path / "store")
        service.start()
        wait_until(lambda: stored(service))
        before = wait_until(lambda: service.sql("SELECT used_at FROM stored_entries"))
        service.stop()
        (tmp_path / "entries.rdb").unlink()
        service.start()
        wanted = {"toolchain": ASSEMBLY.compiler, "dry_run": True}
        assert service.http.post("/v1/purges", json=wanted).json()["stored"] == 1
        assert service.sql("SELECT used_at FROM stored_entries") == before

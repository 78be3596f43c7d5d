"""cuda-tile's real launcher and tuner, over a stand-in for the driver whose timings are known."""

import contextlib
import json
import sqlite3

import pytest

from cukiln_core.requests import digest_of_key
from tests.support.assemblers import wrapper
from tests.support.network import Relay
from tests.support.runs import output_of
from tests.support.service import Service, wait_until
from tests.support.tuning import Tuner, build_mock_gpu

OTHER_TIMINGS = {"GPU_PREFERS_WIDE": 1}


@pytest.fixture(scope="module")
def gpu(tmp_path_factory):
    return build_mock_gpu(tmp_path_factory.mktemp("gpu"))


@pytest.fixture
def tuner(online, gpu, tmp_path, new_cache):
    return Tuner(tmp_path, new_cache, gpu)


def newest_key(service):
    return service.sql("SELECT key FROM tuning_records ORDER BY created_at DESC")[0][0]


def overwrite_newest(service, **changes):
    key = newest_key(service)
    [[body]] = service.sql("SELECT body FROM tuning_records WHERE key = ?", key)
    database = sqlite3.connect(service.data_dir / "cukiln.sqlite")
    with contextlib.closing(database), database:
        changed = json.dumps(json.loads(body) | changes)
        database.execute("UPDATE tuning_records SET body = ? WHERE key = ?", (changed, key))


def test_a_new_machine_gets_the_same_result_and_runs_only_the_winner(tuner):
    first, second = tuner.run(), tuner.run(**OTHER_TIMINGS)
    assert (first.outcome, first.best, first.loads) == ("recorded", 16, 3)
    assert (second.outcome, second.best, second.loads, second.launches) == ("shared", 16, 1, 1)
    assert second.table == first.table
    # A rank that takes the record must meet another rank's collectives in these functions.
    assert second.calls == first.calls
    assert second.failures == first.failures == [[3, "TypeCheckingError"]]
    assert sum(second.summary["outcomes"].values()) == second.summary["outcomes"]["hit"] == 1
    saved = {row["name"]: row["saved"] for row in second.summary["compilers"]}
    # It has saved the compiles of the configs that lost, too.
    assert saved["autotuning"] > second.summary["tuning"]["shared"]["seconds"] > 0


def test_a_record_is_found_whichever_way_the_kernel_was_read(tuner, new_cache):
    cache = {"CUKILN_CACHE_DIR": new_cache()}
    alone = tuner.run(SIZES=[16], CUKILN_URL="off", CUKILN_STRICT=0, **cache)
    assert (alone.outcome, tuner.run(SIZES=[16], **cache).outcome) == ("recorded", "shared")


def test_a_later_sweep_of_the_same_kernels_saves_no_compile(online, tuner):
    earlier = "exhaustive_search([16, 32, 64], 0, lambda n: (n,), kernel, lambda n: (x, 1.5, n), "
    earlier += "lambda n: {'occupancy': 1}, quiet=True)"
    tuner.run(BEFORE=earlier, SIZES="[16, 32, 64]")
    newest = online.sql("SELECT body FROM tuning_records ORDER BY created_at DESC LIMIT 2")
    second, first = (json.loads(body).get("compile_seconds", 0) for [body] in newest)
    assert first > second == 0


def test_without_the_switch_it_measures_and_says_what_sharing_would_save(tuner):
    tuner.run()
    alone = tuner.start(**OTHER_TIMINGS)()
    assert (alone.outcome, alone.best, alone.loads) == ("off", 64, 3)
    assert "--share-tuning would save later runs the timing of 1 sweep" in alone.errors
    assert tuner.start(CUKILN_TUNING="share", **OTHER_TIMINGS)().best == 16


def test_the_key_covers_all_that_decides_the_winner(tuner):
    assert tuner.run(SIZES=[16, 32]).outcome == "recorded"
    for change in (
        {"SIZES": [32, 16]},
        {"HEIGHT": 2},
        {"LENGTH": 2048},
        {"STRIDE": 64},
        {"TYPE": '"<i4"'},
        {"SCALE": 2.5},
        {"OCCUPANCY": 2},
        {"GPU_NAME": "Another"},
        {"CUTILE_JIT_OPT_LEVEL": 1},
    ):
        assert tuner.run(**{"SIZES": [16, 32]} | change).outcome == "recorded", change
    assert tuner.run(SIZES=[16, 32]).outcome == "shared"
    tuner.edit()
    assert tuner.run(SIZES=[16, 32]).outcome == "recorded"


def test_the_key_covers_the_assembler(tuner, tmp_path, new_cache):
    alone = {"CUKILN_URL": "off", "CUKILN_STRICT": 0, "CUKILN_CACHE_DIR": new_cache()}
    another = {"CUTILE_TILEIRAS_PATH": wrapper(tmp_path / "tileiras", ":")}
    outcomes = [tuner.run(SIZES=[16], **alone, **change).outcome for change in ({}, {}, another)]
    assert outcomes == ["recorded", "shared", "recorded"]


def test_a_kernel_that_cannot_be_sent_is_known_by_its_bytecode(tuner):
    outcomes = []
    for value in (7, 7, 8):
        tuner.edit(f"ct.static_eval(hash({value}))")
        outcomes.append(tuner.run(SIZES=[3, 16]).outcome)
    assert outcomes == ["recorded", "shared", "recorded"]


def test_ranks_that_measure_differently_pick_the_same_config(tuner):
    ranks = [tuner.start("--share-tuning", **timings) for timings in ({}, OTHER_TIMINGS) * 2]
    runs = [finish() for finish in ranks]
    assert len({run.best for run in runs}) == 1
    assert sum(run.outcome == "recorded" for run in runs) > 1


def test_a_refresh_replaces_the_record_and_reaches_local_caches(tuner, online, new_cache):
    machine = {"CUKILN_CACHE_DIR": new_cache()}
    tuner.run(**machine)
    refreshed = tuner.run(CUKILN_TUNING="refresh", **OTHER_TIMINGS)
    assert (refreshed.outcome, refreshed.best, tuner.run().best) == ("recorded", 64, 64)
    key = newest_key(online)
    wait_until(lambda: digest_of_key(key) in online.http.get("/v1/purges").json()["digests"])
    for file in machine["CUKILN_CACHE_DIR"].glob("files/*/*"):
        if b"bytecode_version" in file.read_bytes()[:1000]:  # as if five minutes had passed
            file.unlink()
    assert tuner.run(**machine).best == 64


def test_a_refresh_leaves_a_record_that_another_rank_has_just_made(tuner, online):
    tuner.run()
    path = f"/v1/tuning/{newest_key(online)}"
    first = online.http.get(path).json()["record"]
    offered = {"record": first | {"best": 0}}
    assert online.http.post(path, json=offered).json()["record"] == first
    assert (
        online.http.post(path, json=offered | {"replaces_older_than": 600}).json()["record"]
        == first
    )
    assert online.http.post(path, json=offered | {"replaces_older_than": 0}).json() == offered


def test_a_bad_record_is_a_miss_and_is_replaced(tuner, online):
    tuner.run()
    does_not_compile = {"best": 1, "timings": [[n, 1.0, 5, 0.1] for n in range(4)], "failures": []}
    too_long = {"configs": 5, "best": 4, "timings": [[n, 1.0, 5, 0.1] for n in range(5)]}
    for changes in (does_not_compile, too_long | {"failures": []}):
        overwrite_newest(online, **changes)
        assert [(run.outcome, run.best) for run in (tuner.run(), tuner.run())] == [
            ("recorded", 16),
            ("shared", 16),
        ]
    refused = tuner.run(GPU_REFUSES=16)
    assert (refused.outcome, refused.best) == ("recorded", 32)
    overwrite_newest(online, best="16")
    assert (malformed := tuner.run(**OTHER_TIMINGS)).best == 64
    assert malformed.loads == 3


def test_a_sweep_that_lost_a_config_to_a_timeout_is_not_recorded(tuner, new_cache):
    machine = {"CUKILN_URL": "off", "CUKILN_STRICT": 0, "CUKILN_CACHE_DIR": new_cache()}
    tuner.run(SIZES=[16], **machine)
    late = tuner.run(SIZES=[16, 32], TIMEOUT=0.001, **machine)
    assert (late.outcome, late.failures) == ("not_recorded", [[32, "CompilerTimeoutError"]])
    assert tuner.run(SIZES=[16, 32], **machine).outcome == "recorded"


def test_a_sweep_that_lost_a_config_to_a_fault_of_the_cache_is_not_recorded(tuner, online):
    tuner.run(SIZES=[16])
    with Relay(online.port) as relay:
        relay.refused_path = b"/v1/compile"
        faulty = tuner.run(SIZES=[16, 32], CUKILN_URL=relay.url)
    assert (faulty.outcome, faulty.failures) == ("not_recorded", [[32, "CacheError"]])
    assert tuner.run(SIZES=[16, 32]).outcome == "recorded"


LOSES_A_CONFIG = """
from cuda.tile.tune import _tune_utils as helper
errors = [RuntimeError("Timed benchmark worker failed to connect within 5.0 sec")]
def export(*_):
    if errors:
        raise errors.pop()
helper._export_ipc_benchmark_payload = export
"""
STUBS_THE_TIMER = "ct.tune._tune._benchmark = lambda stream, grid, *_: 100.0 - grid[0]"


@pytest.mark.parametrize(
    ("given", "reason"),
    [
        ({"BEFORE": LOSES_A_CONFIG}, "a config failed in a way that may not recur"),
        ({"BEFORE": STUBS_THE_TIMER, "RUN_TIMEOUT": "null"}, "the tuner is not the stock one"),
        ({"FINALIZER_USE_LEGACY_ELF_BUILDER": 0}, "the code cannot be identified"),
        ({"CUDA_LAUNCH_BLOCKING": 1}, "a debugger or a profiler changes the timings"),
    ],
)
def test_timings_that_are_not_the_fleets_make_no_record(tuner, given, reason):
    odd = tuner.run(**{"SIZES": [16, 32], "RUN_TIMEOUT": 5} | OTHER_TIMINGS | given)
    assert (odd.outcome, odd.reasons, odd.best) == ("not_recorded", [reason], 32)
    assert f"1 sweep not shared: {reason}" in odd.errors
    usual = tuner.run(SIZES=[16, 32])
    assert (usual.outcome, usual.best) == ("recorded", 16)


def test_a_record_is_filed_under_the_gpu_of_the_stream(tuner):
    assert tuner.run(STREAM=64, GPU_OF_STREAMS="Another", **OTHER_TIMINGS).best == 64
    runs = [tuner.run(), tuner.run(GPU_NAME="Another")]
    assert [(run.outcome, run.best) for run in runs] == [("recorded", 16), ("shared", 64)]


def test_machines_agree_after_the_server_has_dropped_a_record(tuner, online, new_cache):
    old_machine = {"CUKILN_CACHE_DIR": new_cache()}
    assert tuner.run(**old_machine).best == 16
    database = sqlite3.connect(online.data_dir / "cukiln.sqlite")
    with contextlib.closing(database), database:  # as retention does
        database.execute("DELETE FROM tuning_records WHERE key = ?", [newest_key(online)])
    later = {"BEFORE": "import time; now = time.time; time.time = lambda: now() + 3600"}
    offline = tuner.run(CUKILN_URL="off", CUKILN_STRICT=0, **old_machine, **later)
    assert (offline.outcome, offline.best) == ("shared", 16)
    assert tuner.run(**OTHER_TIMINGS).best == tuner.run(**old_machine, **later).best == 64


def test_a_record_made_in_an_outage_is_offered_later_and_gives_way(tuner, new_cache):
    offline = {"CUKILN_URL": "off", "CUKILN_STRICT": 0}
    one, other = ({"CUKILN_CACHE_DIR": new_cache()} for _ in range(2))
    assert tuner.run(**offline, **one).best == 16
    assert tuner.run(**offline, **other, **OTHER_TIMINGS).best == 64
    runs = [tuner.run(**one), tuner.run(**other), tuner.run(**OTHER_TIMINGS)]
    assert [(run.outcome, run.best) for run in runs] == [("shared", 16)] * 3


def test_a_purge_removes_records(tuner, online):
    tuner.run()
    key = newest_key(online)
    assert "tuning records  1" in output_of("purge", "--key", key, "--dry-run")
    assert tuner.run().outcome == "shared"
    assert "tuning records" in output_of("purge", "--kernel", "kernel")
    assert online.http.get(f"/v1/tuning/{key}").json() == {"record": None}
    assert tuner.run(**OTHER_TIMINGS).best == 64


def test_bundles_carry_records(tuner, online, tmp_path, new_cache):
    recorded, exported, cache = tmp_path / "run.bundle", tmp_path / "job.bundle", new_cache()
    tuner.run(CUKILN_JOB=tmp_path.name)
    tuner.run("--export", recorded)
    assert "tuning records  1" in output_of("export", exported, "--job", tmp_path.name)
    output_of("import", exported, CUKILN_CACHE_DIR=cache)
    for source in ({"CUKILN_BUNDLES": recorded}, {"CUKILN_CACHE_DIR": cache}):
        offline = tuner.run(CUKILN_URL="off", **source, **OTHER_TIMINGS)
        assert (offline.outcome, offline.best) == ("shared", 16)
    output_of("purge", "--key", newest_key(online))
    output_of("import", recorded, "--server")
    assert tuner.run(**OTHER_TIMINGS).best == 16


def test_records_are_prefetched_with_the_winners_alone(tuner, online, tmp_path):
    on = {"CUKILN_JOB": tmp_path.name}
    tuner.run(**on)
    tuner.run(**on)
    [[entries, records]] = online.sql(
        "SELECT length(entry_keys), length(tuning_keys) FROM working_sets WHERE job = ?",
        tmp_path.name,
    )
    assert (entries, records) == (32, 32)
    with Relay(online.port) as relay:
        relay.slow_path = b"/v1/toolchains"
        assert tuner.run(CUKILN_URL=relay.url, **on).outcome == "shared"
    assert {path.split("/")[2].partition("?")[0] for path in relay.paths()} == {
        "toolchains",
        "prefetch",
        "runs",
        "reports",
    }


def test_a_read_token_takes_records_and_cannot_write_one(gpu, tmp_path, new_cache, monkeypatch):
    data = f"--data-dir={tmp_path / 'data'}"
    tokens = {
        r: output_of("token", "create", r, "--role", r, data).strip() for r in ("read", "compile")
    }
    with Service(tmp_path / "data", "--workers=1", "--require-tokens") as service:
        monkeypatch.setenv("CUKILN_URL", service.url)
        tuner = Tuner(tmp_path, new_cache, gpu | {"SIZES": [16, 32]})
        assert tuner.run(CUKILN_TOKEN=tokens["read"], **OTHER_TIMINGS).best == 32
        assert tuner.run(CUKILN_TOKEN=tokens["compile"]).outcome == "recorded"
        reader = tuner.run(CUKILN_TOKEN=tokens["read"], **OTHER_TIMINGS)
    assert (reader.outcome, reader.best) == ("shared", 16)


def test_a_damaged_local_record_is_a_miss(tuner, new_cache):
    machine = {"CUKILN_URL": "off", "CUKILN_STRICT": 0, "CUKILN_CACHE_DIR": new_cache()}
    tuner.run(**machine)
    files = machine["CUKILN_CACHE_DIR"].glob("files/*/*")
    [file] = [file for file in files if file.read_bytes().startswith(b"cukiln tuning")]
    file.write_bytes(file.read_bytes().replace(b'"best":2', b'"best":0'))
    assert tuner.run(**machine).outcome == "recorded"

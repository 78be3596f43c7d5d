"""/metrics, the alert rules and the log, on a server that did real compiles."""

import json
import sqlite3
import subprocess
import time
from collections import Counter
from contextlib import closing
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from cukiln_server.db.database import Database
from cukiln_server.db.engine import open_engine, sqlite_file
from cukiln_server.db.latency import bound_of, percentile
from tests.support.dashboard import HOSTILE, one_server, report, work
from tests.support.requests import last_line, source_request, toolchain_of
from tests.support.service import wait_until


@pytest.fixture(scope="module")
def farm(tmp_path_factory):
    folder = tmp_path_factory.mktemp("metrics")
    variables = {"CUKILN_LOG_FORMAT": "json", "CUKILN_LOG_LEVEL": "info"}
    with one_server(folder, **variables) as service:
        work(service, folder)
        yield service


def samples_of(service, kinds=("counter", "gauge", "histogram")):
    text = service.http.get("/metrics").raise_for_status().text
    return {
        (sample.name, *sample.labels.values()): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
        if family.type in kinds
    }


def parts_down(service):
    is_up = {names[1]: up for names, up in samples_of(service).items() if names[0] == "cukiln_up"}
    assert is_up.keys() == {"cache_redis", "queue_redis", "sql", "store"}
    return {part for part, up in is_up.items() if not up}


def test_percentiles_are_interpolated_within_buckets():
    waits = Counter(map(bound_of, [0.0015] * 80 + [0.3] * 19 + [10_000]))
    found = [percentile(waits, share) for share in (0.4, 0.99, 1)]
    assert found == pytest.approx([0.0015, 0.5, 500])


def test_the_gauges_follow_the_queue_and_the_cache(service, cold):
    def sample(name):
        lines = service.http.get("/metrics").text.splitlines()
        return next(float(line.split()[-1]) for line in lines if line.startswith(name))

    waiting, [worker] = 'cukiln_jobs{stage="frontend"}', service.running("worker")
    request = source_request(cold(), toolchain=toolchain_of(service))
    worker.suspend()
    try:
        with service.http.stream("POST", "/v1/compile/source", json=request.to_json()):
            wait_until(lambda: sample(waiting) == 1)
    finally:
        worker.resume()
    last_line(service.http.post("/v1/compile/source", json=request.to_json()))
    wait_until(lambda: sample(waiting) == 0)
    assert 0 < sample("cukiln_cache_bytes") < sample("cukiln_cache_limit_bytes") == 1 << 30


def test_metrics_stats_and_the_dashboard_agree(farm):
    stats, samples = farm.stats(), samples_of(farm)
    totals = farm.http.get("/v1/dashboard/overview").json()["totals"]
    for outcome, count in stats["outcomes"].items():
        assert samples["cukiln_requests_total", outcome] == totals[outcome] == count
    assert samples["cukiln_request_seconds_count", "hit"] == 2
    assert samples["cukiln_runs_total", "assembler"] == stats["assembler_runs"] == 2
    saved = pytest.approx(
        5 * (farm.cached.intermediate.seconds + farm.cached.final.seconds), abs=1e-4
    )
    assert samples["cukiln_saved_seconds_total",] == totals["saved"] == saved
    assert not {HOSTILE, "kernel", "nightly"} & {label for names in samples for label in names}


def test_the_log_is_json_with_the_requests_id(farm):
    reply = farm.http.get("/healthz", headers={"X-Request-ID": "from-a-proxy"})
    assert reply.headers["X-Request-ID"] == "from-a-proxy"
    [line] = wait_until(lambda: [x for x in farm.output.splitlines() if "from-a-proxy" in x])
    logged = json.loads(line)
    assert (logged["request_id"], logged["path"], logged["status"]) == (
        "from-a-proxy",
        "/healthz",
        200,
    )
    assert (
        len(farm.http.get("/healthz", headers={"X-Request-ID": "a b"}).headers["X-Request-ID"])
        == 16
    )
    assert farm.secrets["admin"] not in farm.output


def test_no_counter_falls_when_retention_deletes_the_record(farm):
    before = samples_of(farm, ("counter", "histogram"))
    assert before["cukiln_failed_runs_total",] == 1 and before["cukiln_misses_total", "first seen"]
    Database(engine := open_engine(sqlite_file(farm.data_dir))).forget_before(time.time() + 2e5)
    engine.dispose()
    assert not any(farm.stats()["outcomes"].values())
    assert samples_of(farm, ("counter", "histogram")) == before


def test_each_part_has_a_gauge_and_metrics_answer_without_it(farm):
    assert not parts_down(farm)
    for which in ("cache", "queue"):
        (frozen := farm.redis_process(which)).suspend()
        try:
            wait_until(lambda which=which: parts_down(farm) == {f"{which}_redis"})
        finally:
            frozen.resume()
    with closing(sqlite3.connect(farm.data_dir / "cukiln.sqlite", timeout=30)) as database:
        database.execute("BEGIN EXCLUSIVE")
        report(farm, "", outcomes={"local_hit": 1})
        wait_until(lambda: parts_down(farm) == {"sql"}, 60)
        # Left out, since Prometheus would take a zero for a restart.
        assert ("cukiln_requests_total", "hit") not in samples_of(farm)
    wait_until(lambda: not parts_down(farm), 60)


def test_the_alert_rules_fire_when_they_should(farm):
    cases = Path(__file__).with_name("alerts_test.yml")
    subprocess.run(["promtool", "test", "rules", cases], check=True)
    metrics = farm.http.get("/metrics").content
    subprocess.run(["promtool", "check", "metrics"], input=metrics, check=True)

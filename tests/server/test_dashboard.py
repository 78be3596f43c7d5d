"""The dashboard in Chromium, /metrics and the log, on a server that did real compiles."""

import json
import shutil
import subprocess
from collections import Counter
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright
from prometheus_client.parser import text_string_to_metric_families

import cukiln
from cukiln_core.entries import CachedResult
from cukiln_core.keys import key_of
from cukiln_core.protocol import JOB_HEADER
from cukiln_server.db.latency import bound_of, percentile
from tests.support.kernels import filling, load, signature
from tests.support.requests import last_line, source_request, toolchain_of
from tests.support.service import CUKILN, Service, wait_until

HOSTILE = '<img src=x onerror="document.title=1"></td>'


@pytest.fixture(scope="module")
def farm(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dashboard")
    secrets = {
        role: subprocess.check_output(
            [*CUKILN, "token", "create", role, "--role", role, "--data-dir", str(folder)], text=True
        ).strip()
        for role in ("compile", "admin")
    }
    variables = {"CUKILN_LOG_FORMAT": "json", "CUKILN_LOG_LEVEL": "info"}
    with Service(folder, "--workers", "1", "--require-tokens", **variables) as service:
        service.secrets = secrets
        service.http.headers["Authorization"] = f"Bearer {secrets['admin']}"
        work(service, folder)
        yield service


def work(service, folder):
    """Two compiles, two hits, three local hits, one fallback, and one failure."""
    toolchain, http = toolchain_of(service), service.http

    def send(request, job=""):
        url, headers = f"/v1/compile/{request.route}", {JOB_HEADER: job}
        return last_line(http.post(url, json=request.to_json(), headers=headers))

    def request_for(name, source):
        return source_request(load(folder / name, source).kernel, toolchain=toolchain)

    good = request_for("good.py", filling().rstrip() + f"  # {HOSTILE}\n")
    service.key = key_of(good)
    service.cached = CachedResult.from_bytes(send(good, "nightly")[1], service.key)
    other = good.second_stage(service.cached.source.bytecode)
    other = type(other).from_json(other.to_json() | {"kernel": HOSTILE, "target": "sm_100"})
    assert send(other, HOSTILE)[0]["outcome"] == "compiled"
    assert [send(good, "nightly")[0]["outcome"] for _ in "12"] == ["hit", "hit"]
    failure = send(request_for("bad.py", filling(f"nowhere({HOSTILE!r})")))[0]["failure"]
    service.failure_log = failure["log"]
    report = {
        "outcomes": {"local_hit": 3, "fallback": 1},
        "reasons": {"static expression not provably pure": 1},
        "uses": {service.key: 3},
    }
    http.post("/v1/reports", json=report, headers={JOB_HEADER: "nightly"}).raise_for_status()


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    assert program, "these tests need chromium on PATH"
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def page(browser):
    with browser.new_context() as context:
        page, errors = context.new_page(), []
        page.on("pageerror", lambda error: errors.append(error))
        yield page
        assert not errors


def sign_in(page, secret):
    page.get_by_label("Token").fill(secret)
    page.get_by_role("button", name="Sign in").click()


def rows(page, section):
    page.locator(f"#{section}").wait_for()
    cells = "rows => rows.map(row => [...row.cells].map(cell => cell.textContent))"
    return page.locator(f"#{section} tbody tr").evaluate_all(cells)


def test_the_overview_has_exact_counts_and_fits_a_phone(farm, page):
    fetched = []
    page.on("request", lambda request: fetched.append(request.url))
    page.goto(farm.url)
    sign_in(page, farm.secrets["admin"])
    assert rows(page, "by-target") == [
        ["sm_90", "6", "83.3%"],
        ["(unknown)", "1", "0.0%"],
        ["sm_100", "1", "0.0%"],
    ]
    rate, requests, _, *others = page.locator("#totals dd").all_text_contents()
    assert (rate, requests, others) == ("62.5%", "8", ["2", "1", "1"])
    outcomes = {"local hit": "3", "compiled": "2", "hit": "2", "fallback": "1", "joined": "0"}
    assert dict(rows(page, "outcomes")) == outcomes
    assert rows(page, "by-job") == [["nightly", "7", "71.4%"], [HOSTILE, "1", "0.0%"]]
    assert rows(page, "by-route")[0] == ["source", "6", "83.3%"]
    assert rows(page, "by-mode")[0] == ["O3+line", "7", "71.4%"]
    assert rows(page, "by-toolchain")[0][1:] == ["7", "71.4%"]
    assert [row[:2] for row in rows(page, "latency")] == [["compiled", "2"], ["hit", "2"]]
    assert rows(page, "reasons") == [["static expression not provably pure", "1"]]
    assert sum(int(count) for _, count in rows(page, "misses")) == 2
    assert [row[0] for row in rows(page, "recent-misses")] == [HOSTILE, "kernel"]
    assert {row[0]: row[1] for row in rows(page, "costliest")} == {"kernel": "2", HOSTILE: "1"}
    assert page.locator("#failures pre").text_content() == farm.failure_log
    assert page.evaluate("chart.data[0].y.reduce((a, b) => a + b)") == 8
    assert (page.locator("main img").count(), page.title()) == (0, "cuKiln")
    assert all(url.startswith(farm.url) for url in fetched)

    background = "getComputedStyle(document.body).backgroundColor"
    light = page.evaluate(background)
    page.emulate_media(color_scheme="dark")
    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate(background) != light
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_an_entry_can_be_found_read_and_downloaded(farm, page):
    page.goto(f"{farm.url}/#/entries")
    sign_in(page, farm.secrets["admin"])
    assert len(rows(page, "entries")) == 3
    for text, found in (("<IMG", [HOSTILE]), ("%", []), (farm.key[:12], ["kernel"])):
        page.get_by_role("searchbox").fill(text)
        page.get_by_role("button", name="Search").click()
        expect(page.locator("#entries h2")).to_be_visible()
        expect(page.locator("#entries td a")).to_have_text(found)
    page.locator("#entries td a").click()
    facts = dict(rows(page, "facts"))
    assert (facts["Mode"], facts["Flags"]) == ("O3+line", " ".join(farm.cached.cubin.flags))
    assert facts["Hints"] == "opt_level=3"
    assert 0 < int(facts["Registers"]) < 256
    assert [row[:2] for row in rows(page, "uses")] == [["nightly", "6"]]
    assert len(rows(page, "history")) == 3
    with page.expect_download() as download:
        page.get_by_role("button", name="Download").click()
    assert Path(download.value.path()).read_bytes() == farm.cached.cubin.cubin
    page.route("**/v1/requests/*", lambda route: route.abort(), times=1)
    page.get_by_role("button", name="Show the source").click()
    expect(page.locator("#source")).to_contain_text("Failed to fetch")
    page.get_by_role("button", name="Show the source").click()
    expect(page.locator("#source pre")).to_contain_text(HOSTILE)
    assert page.locator("main img").count() == 0


def test_signing_in_shows_only_what_the_role_may_see(farm, page):
    page.goto(farm.url)
    sign_in(page, "cukiln_wrong")
    expect(page.get_by_role("alert")).to_have_text("The token is unknown or revoked.")
    sign_in(page, farm.secrets["compile"])
    expect(page.locator("#failures")).to_contain_text("needs an admin's token")
    page.get_by_role("button", name="Sign out").click()
    expect(page.get_by_label("Token")).to_be_visible()
    expect(page.locator("section")).to_have_count(0)
    headers = {"Authorization": f"Bearer {farm.secrets['compile']}"}
    for path in ("failures", "entries", f"entries/{farm.key}", f"entries/{farm.key}/cubin"):
        assert farm.http.get(f"/v1/dashboard/{path}", headers=headers).status_code == 403


def test_an_empty_server_says_so_and_then_follows_what_happens(tmp_path, page):
    with Service(tmp_path, "--workers", "0") as service:
        page.goto(service.url)
        expect(page.locator("#totals dd")).to_have_text(["–", "0", "0 s", "0", "0", "0"])  # noqa: RUF001
        expect(page.locator("#over-time")).to_contain_text("No requests in this period")
        expect(page.locator("#workers")).to_contain_text("No worker is alive")
        service.http.post("/v1/reports", json={"outcomes": {"local_hit": 4}, "reasons": {}})
        expect(page.locator("#totals dd").first).to_have_text("100.0%")


def test_a_link_from_another_site_opens_the_page_but_no_data(farm):
    headers = {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"}
    replies = [farm.http.get(path, headers=headers) for path in ("/", "/v1/dashboard/overview")]
    assert [reply.status_code for reply in replies] == [200, 403]


def test_a_checked_kernels_page_has_its_check_counts(online, client, cold, page):
    result = client.compile(cukiln.checked(cold()), signature(), "sm_90")
    page.goto(f"{online.url}/#/entries/{result.key}")
    report = result.checks
    counts = (report.discharged, report.hoisted, report.in_place, report.unchecked)
    assert rows(page, "checks") == [[str(count) for count in counts]]


def test_a_changing_constant_is_flagged(online, new_client, write, page):
    client = new_client(CUKILN_PATH_MAP="")
    source = filling("STEP").replace("def kernel", "def churner")
    for step in range(6):
        client.compile(write(f"STEP = {step}\n{source}").churner, signature(), "sm_90")
    page.goto(online.url)
    expect(page.locator("#recent-misses")).to_contain_text("constant `STEP` 4 → 5")
    expect(page.locator("#recent-misses p").filter(has_text="churner")).to_contain_text("STEP")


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
    stats, overview = farm.stats(), farm.http.get("/v1/dashboard/overview").json()
    samples = {
        (sample.name, *sample.labels.values()): sample.value
        for family in text_string_to_metric_families(farm.http.get("/metrics").text)
        for sample in family.samples
    }
    assert overview["stats"] == stats
    for outcome, count in stats["outcomes"].items():
        assert samples["cukiln_requests_total", outcome] == count
    assert samples["cukiln_request_seconds_count", "hit"] == 2
    assert samples["cukiln_runs_total", "assembler"] == stats["assembler_runs"] == 2
    saved = pytest.approx(5 * (farm.cached.source.seconds + farm.cached.cubin.seconds), abs=1e-4)
    assert samples["cukiln_saved_seconds_total",] == overview["saved_seconds"] == saved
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

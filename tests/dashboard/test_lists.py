"""Lists that grow, and the names and facts of what is in them."""

import sqlite3
import subprocess
import time
from contextlib import closing

import pytest
from cuda.tile.compilation import ConstantConstraint
from playwright.sync_api import expect

import cukiln
from cukiln_server.db import usage
from cukiln_server.db.engine import open_engine, sqlite_file
from tests.support import programs
from tests.support.dashboard import column, facts, leave_out_charts, report, rows, run_program
from tests.support.kernels import array, filling, signature
from tests.support.nvrtc import storing
from tests.support.service import CUKILN, Service
from tests.support.uploads import is_stored_by, triton_stages

SM_90 = cukiln.NvrtcOptions("sm_90")


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    with Service(tmp_path_factory.mktemp("lists"), "--workers", "1") as running:
        yield running


@pytest.fixture
def named(write):
    def make(name, source):
        return getattr(write(source.replace("def kernel", f"def {name}")), name)

    return make


def fail(service, job, numbers):
    about = {"route": "source", "target": "sm_90", "mode": "O3"}
    for number in numbers:
        report(service, job, failures=[about | {"kernel": f"k{number}", "log": f"log {number}"}])


def test_new_rows_do_not_move_a_list_that_is_being_read(online, page):
    fail(online, "many", range(60))
    page.goto(f"{online.url}/#/failures?job=many")
    expect(page.locator("#failures nav")).to_contain_text("1–50 of 60")  # noqa: RUF001
    (summary := page.locator("summary", has_text="log 12")).click()
    scroll = page.evaluate("scrollY")
    fail(online, "many", range(60, 70))
    expect(newer := page.get_by_role("button", name="Show 10 newer")).to_be_in_viewport()
    expect(summary).to_be_focused()
    expect(page.locator("details[open] pre")).to_have_text("log 12")
    assert page.evaluate("scrollY") == scroll > 0
    newer.click()
    expect(column(page, "failures", "Kernel").first).to_have_text("k69")
    page.get_by_role("link", name="Next").click()
    expect(column(page, "failures", "Kernel")).to_have_text([f"k{19 - n}" for n in range(20)])


def test_a_period_has_its_own_rates_and_no_job_vanishes(tmp_path, page):
    leave_out_charts(page)
    with Service(tmp_path, "--workers", "0") as service:
        engine, earlier = open_engine(sqlite_file(tmp_path)), time.time() - 3 * 3600
        with engine.begin() as connection:
            usage.add_usage(connection, {(int(earlier) // 60, "compiled", "job-13", ""): 91}, {})
        engine.dispose()
        for number in range(1, 14):
            report(service, f"job-{number}", outcomes={"local_hit": number})
        page.goto(service.url)
        expect(page.locator("#totals dd").first).to_have_text("50.0%")
        page.get_by_role("link", name="Hour").click()
        expect(page.locator("#totals dd").first).to_have_text("100.0%")
        assert rows(page, "by-job")[0] == ["job-13", "13", "100.0%"]
        expect(page.locator("#by-job")).to_contain_text("6 of 13")
        page.locator("#by-job").get_by_role("link", name="See all").click()
        expect(column(page, "values", "Job")).to_have_text([f"job-{13 - n}" for n in range(13)])


def test_a_mistake_that_the_client_finds_has_its_kernel_and_job(online, page, tmp_path):
    source = filling().replace("ct.store", "ct.lod")
    assert "lod" in run_program(online, source, tmp_path / "k.py", CUKILN_JOB="typo")[1]
    page.goto(f"{online.url}/#/failures?job=typo")
    [[kernel, log, job, *_]] = rows(page, "failures")
    assert (kernel, job) == ("kernel", "typo") and "lod" in log


def test_kernels_are_found_by_any_of_their_names_in_any_case(online, client, named, page):
    bounded = 'extern "C" __global__ void __launch_bounds__(128) bounded(int* p) { *p = 1; }'
    client.compile_nvrtc(storing(before=bounded), SM_90)
    for name in ("debug_print", "Écart"):
        client.compile(named(name, filling()), signature(symbol="ascii"), "sm_90")
    searches = {"bounded": "bounded", "store": "bounded", "debug": "debug_print", "écart": "Écart"}
    for text, name in searches.items():
        page.goto(f"{online.url}/#/entries?text={text}")
        expect(page.get_by_role("searchbox")).to_have_value(text)
        expect(column(page, "entries", "Kernel").filter(has_text=name)).to_have_count(1)


def test_three_tile_sizes_are_three_rows_that_differ(online, client, named, page):
    source = filling().replace("(x)", "(x, TILE: ct.Constant[int])").replace("(16,)", "(TILE,)")
    kernel = named("tiled", source)
    for tile in (16, 32, 64):
        client.compile(kernel, signature(array(), ConstantConstraint(tile)), "sm_90")
    page.goto(f"{online.url}/#/entries?text=tiled")
    shown = [f"TILE={tile}x: float32[1d]" for tile in (64, 32, 16)]
    expect(column(page, "entries", "Specialization")).to_have_text(shown)


def test_a_checked_kernel_and_its_cubin_have_its_check_counts(online, client, cold, page):
    result = client.compile(cukiln.checked(cold()), signature(), "sm_90")
    found = result.checks
    counts = [str(n) for n in (found.discharged, found.hoisted, found.in_place, found.unchecked)]
    page.goto(f"{online.url}/#/entries/{result.key}")
    assert rows(page, "checks") == [counts]
    page.locator("#facts dd").last.get_by_role("link").click()
    expect(page.locator("#facts")).to_contain_text("Made from")
    assert rows(page, "checks") == [counts]


def test_an_entrys_facts_are_true_and_readable(online, client, write, page):
    hinted = "@ct.kernel(occupancy=ct.ByTarget(sm_90=2, sm_100=3))"
    kernel = write(filling().replace("@ct.kernel", hinted)).kernel
    key = client.compile(
        kernel, signature(), "sm_90", cukiln.CompileOptions().debug_info("full")
    ).key
    page.goto(f"{online.url}/#/entries/{key}")
    shown = facts(page)
    assert shown["Mode"] == "debug" and "opt_level" not in page.locator("#facts").text_content()
    assert "occupancy=2" in shown["Hints"] and "{" not in shown["Hints"]
    page.get_by_role("button", name="Show the source").click()  # this server has no tokens
    expect(page.locator("#source pre")).to_contain_text("def kernel")
    online.http.post("/v1/purges", json={"key": key}).raise_for_status()
    expect(page.locator("#facts .badge")).to_contain_text("purged")
    expect(page.get_by_role("button", name="Download")).to_have_count(0)


def test_a_changing_constant_is_flagged(online, new_client, named, page):
    leave_out_charts(page)
    client, source = new_client(), filling("STEP")
    for step in range(6):
        client.compile(named("churner", f"STEP = {step}\n{source}"), signature(), "sm_90")
    page.goto(online.url)
    expect(page.locator("#misses")).to_contain_text("constant STEP 4 → 5")
    expect(page.locator("#misses .notice").filter(has_text="churner")).to_contain_text("STEP")


def test_why_shows_the_changed_lines(online, new_client, named):
    client = new_client()
    for value in ("1.25", "2.25"):
        client.compile(named("reworded", filling(value)), signature(), "sm_90")
    said = subprocess.check_output(
        [*CUKILN, "why", "reworded"], env=programs.environment(), text=True
    )
    [removed, added] = [line.strip() for line in said.splitlines() if "ct.full" in line]
    assert (removed[0], added[0]) == ("-", "+") and "1.25" in removed and "2.25" in added


def test_each_entry_names_its_writer(service, page, new_client):
    first, last = triton_stages("whose_triton")
    assert all(is_stored_by(service, built) for built in (last, first))
    built = new_client(service.url).compile_nvrtc(storing().replace("store", "whose_cuda"), SM_90)
    worker = f"worker {service.stats()['workers'][0]['name']}"
    page.goto(f"{service.url}/#/entries?text=whose_")
    expect(column(page, "entries", "Written by")).to_have_text([worker, "owner"])
    page.get_by_role("link", name="whose_triton").click()
    assert (facts(page)["Written by"], facts(page)["Frontend"]) == ("owner", "Triton source")
    page.get_by_role("link", name=last.key[:12]).click()
    expect(page.locator("#facts")).to_contain_text("Made from")
    expect(page.locator("#history")).to_contain_text("triton ran in 500 ms on a client of owner")
    page.get_by_role("button", name="Show the source").click()
    expect(page.locator("#source")).to_contain_text("tt.func public @whose_triton")

    with closing(sqlite3.connect(service.data_dir / "cukiln.sqlite", timeout=30)) as sql, sql:
        sql.execute("UPDATE requests SET writer = NULL WHERE key IN (?, ?)", (built.key, last.key))
    page.goto(f"{service.url}/#/entries?text=whose_")
    older = ["a worker", "a worker; its frontend by owner"]
    expect(column(page, "entries", "Written by")).to_have_text(older)

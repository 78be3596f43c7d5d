"""Periods, filters, the chart of jobs, and how the page moves."""

import asyncio
import contextlib
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from urllib.parse import quote

import pytest
from playwright.sync_api import expect

from cukiln_server.db import usage
from cukiln_server.db.database import Database
from cukiln_server.db.engine import open_engine, sqlite_file
from cukiln_server.db.misses import Miss
from cukiln_server.db.tables import Facets
from cukiln_server.db.write_buffer import WriteBuffer
from tests.support.dashboard import column, leave_out_charts, one_server, report, sign_in
from tests.support.service import Service, wait_until

DAY = 86_400
LONG = "continuous-integration/a-repository-with-a-long-name/pull-request-"


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    with Service(tmp_path_factory.mktemp("views"), "--workers", "0") as running:
        yield running


def count_at(service, moment, job, outcome="hit", asked_at=0):
    """Does what the server does for a request that it answers at that moment."""
    engine = open_engine(sqlite_file(service.data_dir))
    buffer = WriteBuffer(Database(engine), lambda: moment)
    miss = Miss(outcome, Facets("slow"), job, "0" * 64, asked_at=asked_at)
    buffer.count_result(outcome, job, "0" * 64, 1, miss=None if outcome == "hit" else miss)
    with ThreadPoolExecutor() as pool:
        pool.submit(asyncio.run, buffer.flush()).result()  # Playwright has a loop on this thread
    with engine.begin() as connection:
        usage.forget_details(connection)
    engine.dispose()


def test_a_compile_that_crosses_a_minute_is_in_one_bar_with_its_miss(service, page):
    leave_out_charts(page)
    minute = int(time.time()) // 60 * 60 - 600
    count_at(service, minute + 1, "crossing", "compiled", asked_at=minute - 30)
    page.goto(f"{service.url}/#/?job=crossing&period=hour")
    page.locator("#over-time summary").click()
    column(page, "over-time", "When").get_by_role("link").click()
    expect(page).to_have_url(f"{service.url}/#/?job=crossing&period=minute&until={minute + 60}")
    expect(page.locator("#totals dd").nth(1)).to_have_text("1")
    expect(column(page, "misses", "Kernel")).to_have_text(["slow"])


@pytest.mark.parametrize(("days", "period", "step"), [(3, "hour", 3600), (400, "day", DAY)])
def test_an_old_step_has_its_totals_and_its_year(service, page, days, period, step):
    moment = int(time.time()) - days * DAY
    count_at(service, moment, period, "compiled")
    page.goto(f"{service.url}/#/?job={period}&period={period}&until={(moment // step + 1) * step}")
    expect(page.locator("#totals dd").nth(1)).to_have_text("1")
    expect(page.locator("#totals")).to_contain_text("Shorter steps are no longer kept")
    then, now = (time.gmtime(at + 9 * 3600).tm_year for at in (moment, time.time()))  # in Tokyo
    assert (str(then) in column(page, "misses", "When").text_content()) == (then != now)


def test_many_jobs_can_be_told_apart_and_the_legend_filters(tmp_path, page):
    colors = "chart => Object.fromEntries(chart.data.map(bars => [bars.name, bars.marker.color]))"
    with Service(tmp_path, "--workers", "0") as service:
        for number in range(23):
            report(service, f"{LONG}{number}", outcomes={"local_hit": 30 - number})
        for _ in range(40):
            count_at(service, time.time() - 3 * 3600, f"{LONG}19")
        found = []
        for period, busiest in (("hour", 0), ("day", 19)):
            page.goto(f"{service.url}/#/?split=job&period={period}")
            legend = page.get_by_role("navigation", name="Jobs").get_by_role("link")
            expect(legend.first).to_contain_text(f"{LONG}{busiest}")
            drawn = "chart => chart.address === location.hash"
            wait_until(partial(page.locator("#requests-chart").evaluate, drawn))
            found.append(page.locator("#requests-chart").evaluate(colors))
        assert found[0] == found[1] and len({*filter(None, found[0].values())}) == 21
        assert len({*legend.all_text_contents()}) == 21
        expect(legend.last).to_have_text("3 other jobs")
        legend.first.click()
        expect(page).to_have_url(f"{service.url}/#/?split=job&period=day&job={quote(LONG, '')}19")
        page.get_by_role("link", name="By outcome").click()
        expect(page.locator("#requests-chart .bars")).to_have_count(5)


def test_a_filter_that_matches_nothing_says_so_and_none_can_be_typed(service, page):
    leave_out_charts(page)
    report(service, "", outcomes={"local_hit": 7})
    for path in ("", "runs", "misses", "failures", "entries", "tuning", "by/kernel"):
        page.goto(f"{service.url}/#/{path}?job=absent")
        expect(page.locator("main")).to_contain_text("Nothing matches these filters")
        assert "Start a program" not in page.content()
    page.get_by_label("Filter's value").fill("(none)")
    page.keyboard.press("Enter")
    expect(column(page, "values", "Requests")).to_have_text(["7"])


def test_a_tooltip_does_not_stay_over_the_next_view(service, page):
    report(service, "tapped", outcomes={"local_hit": 1})
    page.set_viewport_size({"width": 390, "height": 700})
    page.goto(f"{service.url}/#/?job=tapped")
    page.locator("#requests-chart .bars").first.wait_for(state="attached")
    # A finger hovers as a mouse does, and never leaves.
    page.evaluate("Plotly.Fx.hover('requests-chart', [{curveNumber: 1, pointNumber: 23}])")
    expect(tooltip := page.locator("#requests-chart .hoverlayer > *")).not_to_have_count(0)
    page.evaluate("location.hash = '#/?job=tapped&period=month'")
    expect(page.locator("#over-time h2")).to_contain_text("by UTC day")
    expect(tooltip).to_have_count(0)


def test_the_next_page_and_another_page_begin_at_the_top(service, page):
    about = {"route": "nvrtc", "target": "sm_90", "mode": "O3", "log": "warning: w\nerror: e"}
    for _ in range(6):
        report(service, "long", failures=[about | {"kernel": "k"}] * 20)
    page.goto(f"{service.url}/#/failures?job=long")
    expect(page.locator("#failures summary").first).to_have_text("error: e")
    page.get_by_role("link", name="Next").click()
    expect(page.locator("#failures nav")).to_contain_text("51–100")  # noqa: RUF001
    assert page.evaluate("scrollY") == 0
    page.evaluate("scrollTo(0, 500); location.hash = '#/?job=long'")
    expect(page.locator("#totals")).to_be_in_viewport()


def test_the_search_box_keeps_the_focus_and_follows_the_address(service, page):
    page.goto(f"{service.url}/#/entries")
    (box := page.get_by_role("searchbox")).fill("matmul")
    page.keyboard.press("Enter")
    expect(page.locator("#entries")).to_contain_text("No entry matches")
    expect(box).to_be_focused()
    page.go_back()
    expect(box).to_have_value("")


def test_a_frozen_server_is_shown_to_be_awaited(service, page):
    leave_out_charts(page)
    page.goto(service.url)
    expect(status := page.get_by_role("status")).to_contain_text("Healthy")
    with contextlib.ExitStack() as thawing:
        thawing.callback(service.process.send_signal, signal.SIGCONT)
        service.process.send_signal(signal.SIGSTOP)
        expect(status).to_have_text("Waiting for the server…")
    expect(status).to_contain_text("Healthy")


def test_the_sign_in_form_gives_no_advice_for_programs(tmp_path, page):
    with one_server(tmp_path) as service:
        page.goto(service.url)
        sign_in(page, "cukiln_wrong")
        expect(page.get_by_role("alert")).to_have_text("the token is unknown, expired or revoked")

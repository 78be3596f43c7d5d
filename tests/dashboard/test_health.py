"""What the top of the page says when something is wrong."""

import json
import os
import sqlite3
import subprocess
from contextlib import closing

from playwright.sync_api import expect

from cukiln_core.jobs import INSTALLS_HASH, Install
from tests.support.dashboard import behind_nginx, leave_out_charts, report
from tests.support.service import CUKILN, Service


def test_an_empty_server_says_so_and_its_advice_can_be_run(tmp_path, page):
    with Service(tmp_path, "--workers", "0") as service:
        page.goto(service.url)
        expect(page.locator("#totals dd")).to_have_text(["–", "0", "0 s", "0 s", "0", "0"])  # noqa: RUF001
        expect(page.locator("#over-time")).to_contain_text("No requests in this period")
        expect(page.get_by_role("alert")).to_contain_text("No worker is alive")
        expect(page.get_by_role("status")).to_have_text("Healthy · 0 workers")
        report(service, "", outcomes={"local_hit": 4})
        expect(page.locator("#totals dd").first).to_have_text("100.0%")
        advice = page.locator("#problems code").text_content()
        path = {"PATH": f"{os.path.dirname(CUKILN[0])}:{os.environ['PATH']}"}
        here = os.environ | path | {"CUKILN_DATA_DIR": str(tmp_path / "worker")}
        with subprocess.Popen(["sh", "-c", f"exec env {advice}"], env=here) as worker:
            try:
                expect(page.get_by_role("status")).to_contain_text("1 worker", timeout=90_000)
            finally:
                worker.terminate()


def test_a_stopped_server_is_named_in_view_and_its_figures_are_dated(tmp_path, page):
    with (
        Service(tmp_path / "data", "--workers", "0") as service,
        behind_nginx(tmp_path, service.port) as proxied,
    ):
        tabs = {page: service.url, page.context.new_page(): proxied}
        for tab, url in tabs.items():
            tab.goto(url)
            tab.locator("#workers").scroll_into_view_if_needed()
            assert tab.evaluate("scrollY") > 0
        service.stop()
        for tab in tabs:
            warning = tab.get_by_text("The server does not answer. These figures are from")
            expect(warning).to_be_in_viewport()
            expect(tab.locator("main")).to_have_css("opacity", "0.45")
        service.start()
        for tab in tabs:
            expect(tab.locator("main")).to_have_css("opacity", "1")


def test_each_part_that_stalls_is_named(tmp_path, page):
    leave_out_charts(page)
    with Service(tmp_path, "--workers", "1") as service:
        page.goto(service.url)
        alert, status = page.get_by_role("alert"), page.get_by_role("status")
        for which in ("queue", "cache"):
            expect(status).to_contain_text("Healthy", timeout=60_000)
            (frozen := service.redis_process(which)).suspend()
            try:
                expect(alert).to_contain_text(f"The {which}'s Redis does not answer")
                assert "No worker is alive" not in page.locator("body").text_content()
                subprocess.run(["sh", "-c", alert.locator("code").text_content()], check=True)
            finally:
                frozen.resume()

        with closing(sqlite3.connect(tmp_path / "cukiln.sqlite", timeout=30)) as database:
            database.execute("BEGIN EXCLUSIVE")
            report(service, "", outcomes={"local_hit": 1})
            expect(alert).to_contain_text("The database is failing", timeout=60_000)
        expect(status).to_contain_text("Healthy", timeout=60_000)

        (tmp_path / "store/entries").mkdir(exist_ok=True)
        (tmp_path / "store/entries/00").symlink_to("00")  # a loop, so that a read fails
        expect(alert).to_contain_text("The durable store is failing")


def test_an_install_is_a_notice(tmp_path, page):
    wanted = Install("assembler", "a" * 64, {"nvidia-cuda-tileiras": "13.2.51"})
    with Service(tmp_path, "--workers", "0") as service, service.redis("queue") as queue:
        queue.hset(INSTALLS_HASH, wanted.name, json.dumps(wanted))
        page.goto(service.url)
        said = "A toolchain is being installed: nvidia-cuda-tileiras==13.2.51"
        expect(page.locator("#problems .notice").last).to_have_text(said)

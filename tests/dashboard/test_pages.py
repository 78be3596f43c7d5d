"""Every page, on SQLite, and on Postgres with two servers behind nginx."""

import re
import time
from pathlib import Path

import pytest
from playwright.sync_api import expect

from cukiln_core.entries import encode_entry
from cukiln_core.jobs import WORKERS_HASH, entry_name
from tests.support import dashboard
from tests.support.dashboard import HOSTILE, column, facts, rows, run_program, sign_in
from tests.support.heartbeats import heartbeat_of
from tests.support.kernels import filling
from tests.support.requests import toolchain_of

BROKEN_WORDS = """() => {
    const walker = document.createTreeWalker(document.querySelector("main"), NodeFilter.SHOW_TEXT);
    const broken = [], range = document.createRange();
    for (let text; (text = walker.nextNode()); ) {
        if (!text.parentElement.closest("td") || text.parentElement.closest("pre")) continue;
        for (const word of text.data.matchAll(/[\\w:]{2,16}/g)) {
            range.setStart(text, word.index);
            range.setEnd(text, word.index + word[0].length);
            if (new Set([...range.getClientRects()].map((box) => box.top)).size > 1) {
                broken.push(word[0]);
            }
        }
    }
    return broken;
}"""


@pytest.fixture(scope="module", params=["one_server", "two_servers_behind_nginx"])
def site(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dashboard")
    with getattr(dashboard, request.param)(folder) as site:
        dashboard.work(site, folder)
        yield site


@pytest.fixture
def visit(site, page):
    def go(address="", role="admin"):
        page.goto(f"{site.url}/#/{address}")
        sign_in(page, site.secrets[role])

    return go


def test_the_overview_has_exact_counts(site, page, visit):
    fetched = []
    page.on("request", lambda request: fetched.append(request.url))
    visit()
    assert rows(page, "by-target") == [
        ["sm_90", "6", "83.3%"],
        ["(unknown)", "1", "0.0%"],
        ["sm_100", "1", "0.0%"],
    ]
    rate, requests, _, _, *others = page.locator("#totals dd").all_text_contents()
    assert (rate, requests, others) == ("62.5%", "8", ["0", "1"])
    outcomes = {"Local hit": "3", "Compiled": "2", "Hit": "2", "Fallback": "1", "Joined": "0"}
    assert dict(rows(page, "outcomes")) == outcomes
    *served, only_failed = rows(page, "by-job")
    assert served == [["nightly", "7", "71.4%"], [HOSTILE, "1", "0.0%"]]
    assert only_failed[:2] == ["fork", "0"]  # it has spent compile time
    assert rows(page, "by-route")[0] == ["cuTile source", "6", "83.3%"]
    assert rows(page, "by-mode")[0] == ["O3+line", "7", "71.4%"]
    assert rows(page, "by-toolchain")[0][1:] == ["7", "71.4%"]
    assert [row[0] for row in rows(page, "latency")] == ["Hit", "Compile", "Queue wait"]
    assert rows(page, "reasons") == [["static expression not provably pure", "1"]]
    assert dict(rows(page, "miss-kinds")) == {"first seen": "2", "failed": "1", "fallback": "1"}
    expect(column(page, "misses", "Kernel")).to_have_text(
        ["(unknown)", "kernel", HOSTILE, "kernel"]
    )
    assert page.locator("#failures pre").text_content() == site.failure_log
    assert rows(page, "failures")[0][:3:2] == ["kernel", "fork"]
    page.locator("#requests-chart .bars").first.wait_for(state="attached")
    bars = "document.getElementById('requests-chart').data.filter(trace => trace.type === 'bar')"
    assert page.evaluate(f"{bars}.flatMap(trace => trace.y).reduce((a, b) => a + b)") == 8
    page.get_by_role("link", name="By job").first.click()
    legend = page.get_by_role("navigation", name="Jobs").get_by_role("link")
    expect(legend).to_contain_text(["nightly", HOSTILE])
    assert (page.locator("main img").count(), page.title()) == (0, "cuKiln")
    assert all(url.startswith(site.url) for url in fetched)

    background = "getComputedStyle(document.body).backgroundColor"
    light = page.evaluate(background)
    page.emulate_media(color_scheme="dark")
    assert page.evaluate(background) != light


def test_a_filter_reaches_every_figure_and_stays_in_the_address(page, visit):
    visit("?period=hour")
    page.locator("#by-target").get_by_role("link", name="sm_100").click()
    expect(page.locator("#totals dd").nth(1)).to_have_text("1")
    page.reload()
    assert rows(page, "by-job") == [[HOSTILE, "1", "0.0%"]]
    assert (rows(page, "failures"), rows(page, "reasons")) == ([], [])
    assert [row[0] for row in rows(page, "latency")] == ["Compile", "Queue wait"]
    for name in ("Misses", "Entries"):
        page.locator("#pages").get_by_role("link", name=name).click()
        expect(column(page, name.lower(), "Kernel")).to_have_text([HOSTILE])
        assert page.url.endswith("?period=hour&target=sm_100")
    page.get_by_role("link", name="Target: sm_100").click()
    expect(column(page, "entries", "Kernel")).to_have_count(2)
    page.get_by_label("Filter's value").fill("nightly")
    page.keyboard.press("Enter")
    expect(column(page, "entries", "Kernel")).to_have_text(["kernel"])


def test_late_suggestions_for_another_filter_are_dropped(page, visit):
    held, values = [], "options => options.map(option => option.value)"
    dashboard.leave_out_charts(page)
    page.route("**/by/job?*", lambda route: held.append(route))
    visit()
    with page.expect_request("**/by/job?*"):
        page.get_by_label("Filter's value").focus()
    page.get_by_label("Filter by").focus()
    page.get_by_label("Filter by").select_option("target")
    page.get_by_label("Filter's value").focus()
    expect(page.locator("#suggestions option")).to_have_count(3)
    with page.expect_request_finished(lambda request: "/by/job" in request.url):
        held.pop().continue_()
    with page.expect_request_finished(lambda request: "/overview" in request.url):
        pass  # By the next refresh, the page has read the late reply.
    assert "sm_90" in page.locator("#suggestions option").evaluate_all(values)


def test_a_bar_opens_its_step_and_the_keyboard_reaches_its_values(page, visit):
    visit("?period=month")
    expect(page.locator("#over-time h2")).to_contain_text("by UTC day")
    page.locator("#over-time summary").focus()
    page.keyboard.press("Enter")
    expect(column(page, "over-time", "When").last).to_contain_text("UTC")
    assert sum(int(row[1]) for row in rows(page, "over-time")) == 8
    page.locator("#over-time tbody a").last.focus()
    page.keyboard.press("Enter")
    expect(page.locator(".chip")).to_contain_text("UTC")
    expect(page.locator("#over-time h2")).to_have_text("Requests and hit rate")
    click_the_tallest_of_24_bars(page)
    expect(page).to_have_url(re.compile(r"period=hour&until=\d+00$"))


def test_a_bar_opens_its_own_step_if_the_period_changed_while_the_script_loaded(page, visit):
    held = []
    page.route("**/plotly.min.js", lambda route: held.append(route))
    with page.expect_request("**/plotly.min.js"):
        visit("?period=month")
    page.get_by_role("link", name="Day", exact=True).click()
    expect(page.locator("#over-time h2")).to_have_text("Requests and hit rate")
    held.pop().continue_()
    click_the_tallest_of_24_bars(page)
    expect(page).to_have_url(re.compile(r"period=hour&until=\d+00$"))


def test_a_quick_click_on_a_bar_opens_its_step(page, visit):
    until = (int(time.time()) // 3600 + 10) * 3600  # so that the bar is not at an end
    visit(f"?period=day&until={until}")
    x, y = middle_of_the_tallest_of_24_bars(page)
    hits = column(page, "over-time", "Hit").filter(has_not_text=re.compile("^0$")).first
    address = hits.locator("..").locator("a").get_attribute("href")
    page.mouse.move(x, y)
    page.mouse.down()
    # A hover that Plotly has put off lands during the press, just before the release.
    release = """async ([clientX, clientY]) => {
        await new Promise((done) => setTimeout(done, 100));
        Plotly.Fx.hover("requests-chart", { xpx: 0, ypx: 0 }, "xy");
        document.dispatchEvent(new MouseEvent("mouseup", { clientX, clientY }));
    }"""
    page.evaluate(release, [x, y])
    expect(page).to_have_url(re.compile(re.escape(address) + "$"))


def click_the_tallest_of_24_bars(page):
    page.mouse.click(*middle_of_the_tallest_of_24_bars(page), delay=100)


def middle_of_the_tallest_of_24_bars(page):
    bars = page.locator("#requests-chart .bars").first.locator("path")
    expect(bars).to_have_count(24)
    boxes = "paths => paths.map(path => path.getBoundingClientRect().toJSON())"
    bar = max(bars.evaluate_all(boxes), key=lambda box: box["height"])
    return bar["x"] + bar["width"] / 2, bar["y"] + bar["height"] / 2


@pytest.mark.parametrize("role", dashboard.ROLES)
def test_every_link_that_a_role_is_offered_opens(page, visit, role):
    def kind_of(link):
        path, _, query = link.partition("?")
        return re.sub("[0-9a-f]{16,}", "", path), re.sub("=[^&]*", "", query)

    visit(role=role)
    expect(page.locator("#totals")).to_be_visible()
    waiting, seen = ["#/"], {("#/", "")}
    while waiting:
        page.evaluate("document.querySelector('main').replaceChildren()")
        page.evaluate("link => { location.hash = link; }", link := waiting.pop())
        expect(page.locator("main section").first).to_be_visible()
        assert not page.locator("#refusal, .fault").count(), link
        for link in page.locator("a").evaluate_all("links => links.map(link => link.hash)"):
            if kind_of(link) not in seen and link.count("=") < 2:
                seen.add(kind_of(link))
                waiting.append(link)
    paths = {path for path, _ in seen}
    assert {"#/runs", "#/by/kernel"} <= paths
    assert ("#/misses" in paths, "#/entries/" in paths) == (role != "read", role == "admin")


def test_tables_stay_readable_on_a_phone(site, page, visit):
    page.set_viewport_size({"width": 390, "height": 700})
    visit()
    pages = {"": "workers", "misses": "misses", "by/kernel": "values", "entries": "entries"}
    for path, section in (pages | {f"entries/{site.key}": "history"}).items():
        page.goto(f"{site.url}/#/{path}")
        assert rows(page, section)
        assert page.evaluate("document.documentElement.scrollWidth") <= 390, path
        assert page.evaluate(BROKEN_WORDS) == [], path


def test_an_entry_can_be_found_read_and_downloaded(site, page, visit):
    visit("entries")
    assert len(rows(page, "entries")) == 2
    searches = {"<IMG": [HOSTILE], "%": [], "SM_100": [HOSTILE], "": [HOSTILE, "kernel"]}
    for text, found in (searches | {site.key[:12]: ["kernel"]}).items():
        page.get_by_role("searchbox").fill(text)
        page.get_by_role("button", name="Search").click()
        expect(column(page, "entries", "Kernel")).to_have_text(found)
    column(page, "entries", "Kernel").get_by_role("link").click()
    shown = facts(page)
    assert (shown["Mode"], shown["Flags"]) == ("O3+line", " ".join(site.cached.final.flags))
    assert shown["Signature"] == "x: float32[1d]"
    assert 0 < int(shown["Registers"]) < 256
    assert [row[:2] for row in rows(page, "uses")] == [["nightly", "6"]]
    assert len(rows(page, "history")) == 3
    with page.expect_download() as download:
        page.get_by_role("button", name="Download the cubin").click()
    assert Path(download.value.path()).read_bytes() == site.cached.final.outputs["cubin"]
    page.route("**/source?*", lambda route: route.abort(), times=1)
    page.get_by_role("button", name="Show the source").click()
    expect(page.locator("#source")).to_contain_text("The server does not answer")
    page.get_by_role("button", name="Show the source").click()
    expect(page.locator("#source pre")).to_contain_text(HOSTILE)
    assert page.locator("main img").count() == 0


def test_an_odd_address_gets_the_entry_or_a_clear_message(site, page, visit):
    visit(f"entries/{site.key[:8]}")
    assert facts(page)["Key"] == site.key
    for address, said in {
        "entries/00000000": "No entry has a key that begins so",
        "?period=week": "The period must be one of minute, hour, day, month, all",
        "entries?page=9": "This page is past the end. The list has 2.",
        "runs/absent": "No run has this id",
        "misses?page=x": "`page` in the address must be a number",
        "nowhere": "There is no such page",
        "by/colour": "There is no such list",
    }.items():
        page.goto(f"{site.url}/#/{address}")
        expect(page.locator("main")).to_contain_text(said)


def test_the_figures_do_not_need_the_charts_script(page, visit):
    dashboard.leave_out_charts(page)
    visit()
    expect(page.locator("#requests-chart")).to_contain_text("The chart's script did not load")
    assert rows(page, "over-time")


def test_signing_in_shows_only_what_the_role_may_see(site, page):
    page.goto(site.url)
    sign_in(page, "cukiln_wrong")
    expect(page.get_by_role("alert")).to_contain_text("unknown, expired or revoked")
    sign_in(page, site.secrets["compile"])
    expect(page.locator("#pages a")).to_have_text(["Overview", "Runs", "Misses"])
    expect(page.locator("#misses")).to_be_visible()
    assert site.key[:8] not in page.content() and not page.locator("#failures").count()
    page.get_by_role("button", name="Sign out").click()
    expect(page.get_by_label("Token")).to_be_visible()
    expect(page.locator("section")).to_have_count(0)
    headers = {"Authorization": f"Bearer {site.secrets['compile']}"}
    entry = f"entries/{site.key}"
    for path in ("failures", "entries", entry, f"{entry}/outputs/cubin", f"{entry}/source"):
        assert site.http.get(f"/v1/dashboard/{path}", headers=headers).status_code == 403


def test_a_script_is_sent_again_only_if_it_has_changed(site):
    whole = site.http.get(path := "/static/main.js")
    replies = [
        site.http.get(path, headers={"If-None-Match": tag})
        for tag in (whole.headers["ETag"], '"older"')
    ]
    assert [(each.status_code, each.content) for each in replies] == [
        (304, b""),
        (200, whole.content),
    ]


def test_a_link_from_another_site_opens_the_page_but_no_data(site):
    headers = {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"}
    replies = [site.http.get(path, headers=headers) for path in ("/", "/v1/dashboard/overview")]
    assert [reply.status_code for reply in replies] == [200, 403]


def test_a_gpu_workers_record_is_shown(site, page, visit):
    """What such a worker would write, since none runs here."""
    dashboard.leave_out_charts(page)
    usage = {"kernel": {"registers": 32, "shared_bytes": 2048}}
    cubin = site.cached.final._replace(load_check={"gpu": "H100", "driver": 1, "functions": usage})
    heartbeat = heartbeat_of("with-a-gpu", 0, toolchain_of(site), gpus=["sm_90"])
    with site.redis("cache") as cache, site.redis("queue") as queue:
        cache.set(entry_name(cubin.key), encode_entry(cubin))
        queue.hset(WORKERS_HASH, heartbeat.name, b"%d %s" % (2**40, heartbeat.to_bytes()))
        try:
            visit()
            assert ["with-a-gpu", "sm_90"] in [row[::3] for row in rows(page, "workers")]
        finally:
            queue.hdel(WORKERS_HASH, heartbeat.name)
    page.goto(f"{site.url}/#/entries/{site.key}")
    shown = facts(page)
    assert (shown["Load check"], shown["Shared memory"]) == ("passed on H100", "2.0 KiB in kernel")


# Last, since it adds to the figures.
def test_each_job_is_told_of_its_own_edit_on_its_runs_page(site, page, tmp_path):
    source = filling("one()", "def one():\n    return 1").replace("def kernel", "def edited")
    source, path, links = f"{source}kernel = edited\n", tmp_path / "k.py", {}
    token = {"CUKILN_TOKEN": site.secrets["compile"]}
    for text in (source, source.replace("return 1", "return 2")):
        for job, variables in {"fast": {}, "debug": {"CUTILE_JIT_DEBUG": "full"}}.items():
            link, _ = run_program(site, text, path, CUKILN_JOB=job, **token, **variables)
            links.setdefault(job, []).append(link)
            dashboard.flush(site)
    page.goto(links["debug"][0])
    sign_in(page, site.secrets["admin"])
    mode = "mode O3+line → debug (set by CUTILE_JIT_DEBUG)"
    expect(column(page, "run-misses", "Why")).to_have_text(mode)
    for job, mode in {"fast": "O3+line", "debug": "debug"}.items():
        page.goto(links[job][1])
        expect(page.locator("#run")).to_contain_text(f"Job {job}")
        expect(column(page, "run-misses", "Why")).to_contain_text("helper one changed")
        page.get_by_text("Changed lines").click()
        expect(page.locator(".diff .removed")).to_have_text("-    return 1")
        expect(page.locator(".diff .added")).to_have_text("+    return 2")
        assert rows(page, "timeline")[0][:4] == ["edited", "Compiled", "sm_90", mode]
        assert rows(page, "previous") == [["edited", "specializations: 1 new, 1 no longer used"]]
        assert page.locator("#previous a").get_attribute("href") in links[job][0]
    page.goto(f"{site.url}/#/runs?mode=debug")
    expect(column(page, "runs", "Job")).to_have_text(["debug", "debug"])
    headers = {"Authorization": f"Bearer {site.secrets['compile']}"}
    shown = site.http.get(links["fast"][1].replace("#", "v1/dashboard"), headers=headers).text
    assert "helper `one` changed" in shown and "return 2" not in shown

"""The page of a run, and the figures that lead to it, on SQLite and on Postgres."""

import os
import re
import sys
import time

import pytest
from playwright.sync_api import expect

from tests.support import dashboard, programs, releases
from tests.support.dashboard import column, facts, flush, leave_out_charts, rows, sign_in
from tests.support.kernels import HEADER, new_number
from tests.support.runs import Run
from tests.support.service import wait_until
from tests.support.tuning import build_mock_gpu
from tests.support.with_cc import TOOLKIT

KERNEL = """
@ct.kernel
def {name}(x, size: ct.Constant[int]):
    ct.store(x, (0,), ct.full((size,), {value}, ct.float32))

kernel = {name}
"""
LAUNCHES = """
from tests.support.kernels import *
kernel = load({path!r}).kernel
for size in {sizes}:
    launch_compile(kernel, signature(array(), size))
"""
WITH_TRITON_AND_NVCC = """
import subprocess
from tests.support.with_triton import *
use_mock_gpu([])

@triton.autotune([triton.Config({}, warps) for warps in (1, 2)], [])
@triton.jit
def tuned(x):
    tl.store(x, 1)

tuned[(1,)](Tensor([]))
open("add.cu", "w").write("__global__ void add(int* x) { *x += 1; }")
subprocess.check_call([f"{os.environ['CUDA_HOME']}/bin/nvcc", "-arch=sm_90", "-c", "add.cu"])
"""


@pytest.fixture(scope="module", params=["one_server", "two_servers_behind_nginx"])
def site(request, tmp_path_factory):
    with getattr(dashboard, request.param)(tmp_path_factory.mktemp("runs")) as site:
        yield site


@pytest.fixture
def run(site, tmp_path, new_cache):
    """Runs a program on a new machine, and gives the address of its page."""

    def finish(code, *flags, role="compile", **variables):
        (script := tmp_path / "program.py").write_text(code)
        given = {"CUKILN_URL": site.url, "CUKILN_TOKEN": site.secrets[role]}
        environment = programs.environment(**given, CUKILN_CACHE_DIR=new_cache(), **variables)
        ran = Run([sys.executable, script], flags, tmp_path / "summary", environment).finish()
        flush(site)
        return ran.summary["url"]

    return finish


@pytest.fixture
def name():
    return f"kernel{new_number()}"


@pytest.fixture
def launch(run, name, tmp_path):
    def run_kernel(value, sizes=(16,), **how):
        (path := tmp_path / "k.py").write_text(HEADER + KERNEL.format(name=name, value=value))
        return run(LAUNCHES.format(path=str(path), sizes=sizes), **how)

    return run_kernel


@pytest.fixture
def visit(site, page):
    leave_out_charts(page)
    page.goto(site.url)
    sign_in(page, site.secrets["admin"])
    expect(page.locator("#totals")).to_be_visible()

    def go(address):
        page.evaluate("document.querySelector('main').replaceChildren()")
        page.goto(address if address.startswith("http") else f"{site.url}/#/{address}")

    return go


def tile(page, name):
    return page.locator(".tiles div", has=page.get_by_text(name, exact=True)).locator("dd")


def job():
    return os.environ["CUKILN_JOB"]


def test_kernels_that_were_compiled_ahead_have_their_reason_and_their_time(
    site, page, launch, visit
):
    sizes = (16, 32, 64, 128, 256, 512)
    launch(1, sizes)
    visit(launch(2, sizes))
    missed = rows(page, "run-misses")
    assert "Joined" in {outcome for _, outcome, *_ in missed}
    assert all(why.startswith("the kernel changed") for _, _, why, *_ in missed)
    visit(f"?job={job()}")
    tile(page, "Hit rate").get_by_role("link").click()
    expect(column(page, "misses", "Why")).to_have_count(len(sizes) + len(missed))

    def seconds_of_the_entries():
        listed = site.http.get("/v1/requests", params={"job": job()}).json()
        found = (site.http.get(f"/v1/dashboard/entries/{each['key']}").json() for each in listed)
        return sum(run["seconds"] for entry in found for run in entry["runs"])

    spent = site.http.get("/v1/dashboard/overview", params={"job": job()}).json()["totals"]["built"]
    assert spent == pytest.approx(seconds_of_the_entries(), rel=0.02)


def test_a_dip_of_fallbacks_leads_to_their_reasons(page, launch, visit, name):
    launch(1, role="read")
    visit(f"?job={job()}&kernel={name}")
    tile(page, "Hit rate").get_by_role("link").click()
    assert rows(page, "misses")[0][:4] == [name, "request refused", job(), "Fallback"]


@pytest.mark.parametrize("role", ["compile", "read"])
def test_a_kernel_that_breaks_has_its_failure_and_its_log(page, launch, visit, name, role):
    launch(1)
    visit(launch("nowhere", role=role))
    [[kernel, log, *_]] = rows(page, "run-failures")
    assert kernel == name and "nowhere" in log
    assert (tile(page, "Hit rate").text_content(), tile(page, "Failed").text_content()) == (
        "0.0%",
        "1",
    )
    assert "Every kernel was a hit" not in page.content()
    assert rows(page, "previous") == [[name, "fails now"]]
    visit(f"failures?job={job()}")
    assert len(rows(page, "failures")) == 1


def test_nvccs_failure_has_its_log(page, run, visit, tmp_path):
    (tmp_path / "bad.cu").write_text("__global__ void k() { nowhere; }")
    code = f"import os; assert not os.system('cd {tmp_path}; $CUDA_HOME/bin/nvcc -c bad.cu')"
    visit(run(code, role="uploader", CUDA_HOME=TOOLKIT))
    [[kernel, log, *_]] = rows(page, "run-failures")
    assert kernel == "bad.cu" and '"nowhere" is undefined' in log


def test_a_fault_in_strict_mode_has_its_reason_and_no_detail(site, page, launch, visit):
    visit(launch(1, role="read", CUKILN_STRICT=1))
    [[_, cause]] = rows(page, "advice")
    assert cause == "1 left the fast path: request refused"  # a detail may quote a worker's log
    visit(f"misses?job={job()}")
    assert rows(page, "misses")[0][1:4:2] == ["request refused", "Failed"]


def test_a_read_tokens_run_has_its_previous_run(page, launch, visit, name):
    launch(1, role="read")
    visit(launch(2, role="read"))
    expect(page.locator("#previous").get_by_role("link").first).to_contain_text("program.py")


def test_changed_lines_are_against_the_previous_run(page, launch, visit):
    for value in ("1.25", "2.25", "1.25"):
        launch(value)
    visit(launch("3.25"))
    page.get_by_text("Changed lines").click()
    expect(page.locator(".diff .removed")).to_contain_text("1.25")
    page.set_viewport_size({"width": 390, "height": 700})
    line, whole = (page.locator(each).bounding_box() for each in (".diff .added", ".diff"))
    assert line["height"] < 25 and whole["width"] > 300


def test_a_purge_does_not_change_an_earlier_runs_reason(site, page, launch, visit, name):
    first = launch(1)
    site.http.post("/v1/purges", json={"kernel": name}).raise_for_status()
    time.sleep(2)  # until the other server has forgotten it too
    for address, reason in ((launch(1), "purged"), (first, "first seen")):
        visit(address)
        expect(column(page, "run-misses", "Why")).to_have_text(reason)


def test_a_kernel_that_is_never_stored_has_no_link(page, run, visit):
    code = "import cukiln; from tests.support.nvrtc import storing\n"
    code += "cukiln.Client().compile_nvrtc(storing('__TIME__[0]'), cukiln.NvrtcOptions('sm_90'))"
    visit(run(code))
    expect(column(page, "timeline", "Kernel")).to_have_text("store")
    assert not page.locator("main a[href*='entries/']").count()


def post_run(site, kernels, left_out=0, status=0):
    about = {"outcome": "hit", "reason": None, "key": None, "route": "source", "target": "sm_90"}
    about |= {"mode": "O3", "at": 0, "waited": 1, "saved": 1}
    totals = {"outcomes": {"hit": 1}, "saved": 1}
    run = {"program": "p", "status": status, "seconds": 0, "waited": 1, "saved": 1, "tuning": {}}
    run |= {"outcomes": {"hit": len(kernels) + left_out}}
    run["compiles"] = [about | {"kernel": kernel} for kernel in kernels]
    run["kernels"] = [totals | {"name": each, "waited": 1} for each in kernels]
    run["compilers"] = run["kernels"][:1]
    return (
        f"runs/{site.http.post('/v1/runs', json=run, headers={'CuKiln-Job': job()}).json()['id']}"
    )


def test_a_record_that_is_cut_claims_nothing_of_what_it_left_out(site, page, visit):
    post_run(site, ["kept", "left_out"])
    visit(post_run(site, ["kept"], left_out=2500, status=-9))
    expect(page.locator("#previous")).to_contain_text("their kernels are not compared")
    assert "no longer used" not in page.content()
    expect(page.locator("#run .badge")).to_have_text("killed by SIGKILL")


def test_a_long_run_has_totals_by_kernel_slowest_first(page, run, visit, tmp_path):
    code = f"""if True:
        import subprocess; from tests.support.with_cc import SLOW
        for number in range(30):
            open(path := f"{tmp_path}/{{number}}.c", "w").write(SLOW * (number == 27))
            subprocess.check_call(["gcc", "-c", path, "-o", f"{{path}}.o"])
        subprocess.check_call(["gcc", "-c", path, "-o", f"{{path}}.o"])
    """
    visit(run(code, CUKILN_FRONTENDS="cc"))
    assert rows(page, "kernels")[0][0] == "27.c"
    assert "cukiln token create NAME --upload" in rows(page, "advice")[0][1]
    first_page = dict(row[::3] for row in rows(page, "kernels"))
    page.locator("#kernels").get_by_role("link", name="Next").click()
    expect(column(page, "kernels", "Kernel")).to_have_count(10)
    expect(page.locator("#kernels h2")).to_be_in_viewport()
    assert (first_page | dict(row[::3] for row in rows(page, "kernels")))[
        "29.c"
    ] == "1 local hit, 1 fallback"


def test_triton_nvcc_and_tuning_are_in_every_list(site, page, run, visit, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    given = {"PYTHONPATH": releases.path_with(releases.triton()), "TRITON_CACHE_DIR": tmp_path}
    given |= {"CUDA_HOME": TOOLKIT, **build_mock_gpu(tmp_path)}
    cold, warm = (
        run(WITH_TRITON_AND_NVCC, "--share-tuning", role="uploader", **given) for _ in "12"
    )
    visit(cold)
    outcomes = {name: said for name, _, _, said in rows(page, "compilers")}
    assert outcomes == {
        "nvcc, gcc or clang": "1 compiled",
        "Triton": "2 compiled",
        "autotuning": "",
    }
    visit(warm)
    saved = {name: said for name, _, said, _ in rows(page, "compilers")}
    assert "0 s" not in (saved["nvcc, gcc or clang"], saved["autotuning"])
    assert rows(page, "tuning")[0][1].startswith("Took a shared result")

    visit(f"?job={job()}")
    assert {row[0] for row in rows(page, "by-route")} == {
        "Triton",
        "Triton source",
        "nvcc, gcc or clang",
    }
    named = sorted(re.sub(" [0-9a-f]{8}$", "", row[0]) for row in rows(page, "by-toolchain"))
    assert named == ["Triton", "nvcc, gcc or clang"]
    assert rows(page, "uploaders") == [["token uploader", "5"]]
    page.locator("#uploaders").get_by_role("link", name="token uploader").click()
    expect(column(page, "entries", "Kernel")).to_have_text(["add.cu", "tuned", "tuned"])
    page.get_by_role("link", name="add.cu").click()
    assert (facts(page)["Target"], facts(page)["Written by"]) == ("sm_90", "token uploader")
    visit(f"tuning?job={job()}")
    [[kernel, configs, best, _, uses, *_]] = rows(page, "tuning")
    assert (kernel, configs, best, uses) == ("tuned", "2", "number 1", "2")

    for facet, shown in {"route": "nvcc, gcc or clang", "toolchain": None}.items():
        visit(f"by/{facet}?job={job()}")
        typed = shown or next(row[0] for row in rows(page, "values") if row[0].startswith("nvcc"))
        for section, heading, found in (
            ("misses", "Kernel", ["add.cu"]),
            ("runs", "Job", [job()] * 2),
        ):
            visit(section)
            page.get_by_label("Filter by").select_option(facet)
            page.get_by_label("Filter's value").fill(typed)
            page.keyboard.press("Enter")
            wait_until(lambda: page.locator(".chip").count())
            expect(column(page, section, heading).filter(has_text=found[0])).to_have_text(found)
            expect(page.locator("main")).not_to_contain_text("tuned")

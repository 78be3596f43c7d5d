"""The manual's settings for each proxy, and Compose's services with their restrictions."""

import json
import os
import re
import shutil
import signal
import ssl
import stat
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil
import pytest
import trustme
from playwright.sync_api import expect, sync_playwright

import cukiln
from cukiln_core.limits import SILENCE_SECONDS
from tests.support.farm import ROOT, SERVERS, WORKERS, Farm, Part, free_ports, nginx
from tests.support.farm_load import compiled
from tests.support.nvrtc import direct, storing
from tests.support.service import CUKILN, wait_until

MANUAL = (ROOT / "docs/proxies.md").read_text()
LARGE = "/*" + "x" * (5 << 20) + "*/"
# Traefik sometimes cuts a reply as it begins. The client then asks again, and joins its own job.
COLD_OUTCOMES = {"nginx": {"compiled"}, "traefik": {"compiled", "joined"}}
SM_90 = cukiln.NvrtcOptions("sm_90")


@pytest.fixture(scope="module")
def shared_farm():
    with Farm() as farm:
        yield farm


@pytest.fixture(params=["nginx", "traefik"])
def proxy(request, farm, tmp_path, monkeypatch):
    """Its URL. Only the manual's addresses and files are replaced."""
    authority, port = trustme.CA(), next(free_ports())
    authority.cert_pem.write_to_path(trusted := tmp_path / "authority.pem")
    issued = authority.issue_cert("localhost")
    issued.cert_chain_pems[0].write_to_path(tmp_path / "chain.pem")
    issued.private_key_pem.write_to_path(tmp_path / "key.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(trusted))
    here = {f"{name}:8470": f"127.0.0.1:{farm[name].port}" for name in SERVERS}
    here |= {"/etc/cukiln": tmp_path, "cukiln.example": "localhost"}
    here |= {"listen 443": f"listen 127.0.0.1:{port}", '":443"': f'"127.0.0.1:{port}"'}

    def blocks(language):
        for block in re.findall(rf"^```{language}\n(.*?)^```", MANUAL, re.M | re.S):
            yield re.sub("|".join(map(re.escape, here)), lambda word: str(here[word[0]]), block)

    if request.param == "nginx":
        part = nginx(tmp_path, port, *blocks("nginx"))
    else:
        for name, block in zip(("traefik.yml", "routes.yml"), blocks("yaml"), strict=True):
            (tmp_path / name).write_text(block)
        command = ["traefik", f"--configFile={tmp_path}/traefik.yml"]
        part = Part("traefik", command, {}, ["true"], tmp_path, port)
    url, trust = f"https://localhost:{port}", ssl.create_default_context(cafile=trusted)
    try:
        part.start().await_health()
        wait_until(lambda: answers(url, trust))
        yield url
    finally:
        part.kill()


def answers(url, trust=False):
    try:
        return httpx.get(f"{url}/readyz", verify=trust, trust_env=False).is_success
    except httpx.TransportError:
        return False


@pytest.fixture
def through(farm, new_client):
    return lambda url, strict=1: new_client(
        url, CUKILN_TOKEN=farm.token, CUKILN_STRICT=strict, CUKILN_CACHE_SIZE=0
    )


def expect_the_dashboard(url, token):
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_context(ignore_https_errors=True).new_page()
        page.goto(url)
        page.get_by_label("Token").fill(token)
        page.keyboard.press("Enter")
        expect(page.get_by_text("Hit rate").first).to_be_visible(timeout=20_000)


def test_a_slow_compile_a_large_request_and_the_dashboard(farm, proxy, through, kernels, request):
    cold_outcomes = COLD_OUTCOMES[request.node.callspec.params["proxy"]]
    client, workers = through(proxy), [psutil.Process(farm[name].process.pid) for name in WORKERS]
    compiled(client, *kernels.cold())
    with ThreadPoolExecutor() as pool:
        kernel = kernels.cold()
        for worker in workers:
            worker.suspend()
        try:
            slow = pool.submit(compiled, client, *kernel)
            time.sleep(SILENCE_SECONDS + 1)  # a proxy that held the heartbeats back would end it
        finally:
            for worker in workers:
                worker.resume()
        assert slow.result().outcome in cold_outcomes
    result = client.compile_nvrtc(source := storing(before=LARGE), SM_90)
    assert result.outcome in cold_outcomes and result.cubin == direct(source, "-arch=sm_90")[1]
    expect_the_dashboard(proxy, farm.token)


def test_a_rolling_restart_fails_no_strict_client(farm, proxy, through, kernels):
    client, is_over, outcomes = through(proxy), [], []

    def keep_compiling():
        while not is_over:
            for kernel in (*kernels.warm, kernels.cold()):
                outcomes.append(compiled(client, *kernel).outcome)

    with ThreadPoolExecutor() as pool:
        compiling = pool.submit(keep_compiling)
        try:
            for name in SERVERS:
                farm[name].process.send_signal(signal.SIGTERM)
                assert farm[name].process.wait(40) == 0
                farm.revive()
                time.sleep(3)  # as the manual says
        finally:
            is_over.append(True)
        compiling.result()
    assert {"hit", "compiled"} <= set(outcomes)


def test_nginx_with_its_defaults_shows_the_page_and_refuses_only_what_is_large(
    farm, through, kernels, tmp_path, warnings_of
):
    port = next(free_ports())
    server = f"listen 127.0.0.1:{port}; location / {{ proxy_pass {farm.url(SERVERS[0])}; }}"
    part = nginx(tmp_path, port, f"server {{ {server} }}")
    try:
        part.start().await_health()
        expect_the_dashboard(url := f"http://127.0.0.1:{port}", farm.token)
        client = through(url, strict=0)
        assert client.compile_nvrtc(storing(before=LARGE), SM_90).reason == "request refused"
        assert compiled(client, *kernels.cold()).outcome == "compiled"
    finally:
        part.kill()
    [warning] = warnings_of()
    assert "a proxy refuses its size (HTTP 413" in warning


def test_a_database_that_cannot_be_written_stops_the_start(farm):
    url = f"{farm.database_url()}?options=-cdefault_transaction_read_only%3Don"
    ran = farm.new_server("reader", CUKILN_DATABASE_URL=url).run(*CUKILN, "serve")
    assert ran.returncode == 2 and "read-only transaction" in ran.stderr


def test_a_farms_servers_may_share_a_folder_through_their_group(farm, tmp_path):
    given, server = os.umask(0o002), farm.new_server("grouped", CUKILN_STORE_URL=f"{tmp_path}/s")
    try:
        server.start().await_health()
    finally:
        os.umask(given)
        server.stop()
    assert stat.filemode((tmp_path / "s").stat().st_mode) == "drwxrwx---"


def test_composes_server_and_worker_work_and_confine_with_a_read_only_root(farm, through, kernels):
    for name in WORKERS:
        farm[name].process.terminate()
        farm[name].process.wait(40)
    port = next(free_ports())
    parts = [
        farm.sandboxed(
            "boxed-server", "server", port, CUKILN_HOST="127.0.0.1", CUKILN_PORT=str(port)
        ),
        farm.sandboxed("boxed-worker", "worker"),
    ]
    try:
        for part in parts:
            part.start().await_health()
        wait_until(lambda: answers(f"http://127.0.0.1:{port}"), 120)
        client = through(f"http://127.0.0.1:{port}")
        result = compiled(client, *kernels.cold())
        assert (result.outcome, result.route) == ("compiled", "source")
        assert client.compile_nvrtc(storing(before=LARGE), SM_90).outcome == "compiled"
        wait_until(lambda: farm.sql("SELECT 1 FROM stored_entries WHERE key = %s", result.key))
        [worker] = json.loads(farm.get(SERVERS[0], "/v1/stats").text)["workers"]
        assert worker["missing_confinement"] == []
        for part in parts:
            assert "probe failed" not in part.log
            inner = Path(f"/proc/{part.family()[1].pid}")
            status = (inner / "status").read_text()
            assert "CapEff:\t0000000000000000" in status and "NoNewPrivs:\t1" in status
            assert (inner / "uid_map").read_text().split()[0] == "10001"
            assert re.search(r" / ro[, ]", (inner / "mountinfo").read_text())
    finally:
        for part in parts:
            part.kill()

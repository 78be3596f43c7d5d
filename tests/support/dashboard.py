"""Servers with a known record, and ways to read their pages."""

import contextlib
import re
import sys
from types import SimpleNamespace

import httpx
from playwright.sync_api import expect

from cukiln_core.entries import CachedResult
from cukiln_core.protocol import JOB_HEADER
from cukiln_core.requests import key_of
from tests.support import warm
from tests.support.farm import SERVERS, Farm, free_ports, nginx
from tests.support.kernels import filling, load
from tests.support.requests import last_line, source_request, toolchain_of
from tests.support.runs import command
from tests.support.service import CUKILN, Service, wait_until

HOSTILE = '<img src=x onerror="document.title=1"></td>'
ROLES = ("read", "compile", "admin")
_TOKENS = {role: f"--role={role}" for role in ROLES} | {"uploader": "--upload"}


@contextlib.contextmanager
def one_server(folder, **variables):
    create = [*CUKILN, "token", "create", "--data-dir", str(folder)]
    secrets = {name: warm.run([*create, name, flag]).stdout for name, flag in _TOKENS.items()}
    with Service(folder, "--workers", "1", "--require-tokens", **variables) as service:
        service.secrets = {role: secret.strip() for role, secret in secrets.items()}
        service.http.headers["Authorization"] = f"Bearer {service.secrets['admin']}"
        yield service


@contextlib.contextmanager
def two_servers_behind_nginx(folder):
    with Farm() as farm:
        create, run = [*CUKILN, "token", "create"], farm[SERVERS[0]].run
        secrets = {name: run(*create, name, flag).stdout.strip() for name, flag in _TOKENS.items()}
        headers = {"Authorization": f"Bearer {secrets['admin']}"}
        with (
            behind_nginx(folder, *(farm[name].port for name in SERVERS)) as url,
            httpx.Client(base_url=url, headers=headers, trust_env=False, timeout=60) as http,
        ):
            # Each server reads new tokens in its own time.
            wait_until(lambda: all(http.get("/v1/stats").is_success for _ in SERVERS))
            yield SimpleNamespace(url=url, http=http, secrets=secrets, redis=farm.redis)


@contextlib.contextmanager
def behind_nginx(folder, *ports):
    port, servers = next(free_ports()), "".join(f"server 127.0.0.1:{each};" for each in ports)
    passing = "proxy_pass http://all; proxy_buffering off; proxy_set_header Host $http_host;"
    site = f"server {{ listen 127.0.0.1:{port}; location / {{ {passing} }} }}"
    part = nginx(folder, port, f"upstream all {{ {servers} }} {site}")
    try:
        part.start().await_health()
        yield f"http://127.0.0.1:{port}"
    finally:
        part.kill()


def work(site, folder):
    """Two compiles, two hits, three local hits, one fallback, and one failure."""
    toolchain, http = toolchain_of(site), site.http

    def send(request, job=""):
        url, headers = f"/v1/compile/{request.route}", {JOB_HEADER: job}
        return last_line(http.post(url, json=request.to_json(), headers=headers))

    def request_for(name, source):
        return source_request(load(folder / name, source).kernel, toolchain=toolchain)

    good = request_for("good.py", filling().rstrip() + f"  # {HOSTILE}\n")
    site.key = key_of(good)
    site.cached = CachedResult.from_bytes(send(good, "nightly")[1], site.key)
    other = good.second_stage(site.cached.intermediate.content)
    other = type(other).from_json(other.to_json() | {"kernel": HOSTILE, "target": "sm_100"})
    assert send(other, HOSTILE)[0]["outcome"] == "compiled"
    flush(site)
    assert [send(good, "nightly")[0]["outcome"] for _ in "12"] == ["hit", "hit"]
    failure = send(request_for("bad.py", filling(f"nowhere({HOSTILE!r})")), "fork")[0]["failure"]
    site.failure_log = failure["log"]
    report = {
        "outcomes": {"local_hit": 3, "fallback": 1},
        "reasons": {"static expression not provably pure": 1},
        "uses": {site.key: 3},
    }
    http.post("/v1/reports", json=report, headers={JOB_HEADER: "nightly"}).raise_for_status()
    flush(site)


def flush(site):
    """A read flushes its server's write buffer, and nginx gives each server a turn."""
    for _ in SERVERS:
        site.http.get("/v1/stats").raise_for_status()


def report(site, job, **members):
    body = {"outcomes": {}, "reasons": {}} | members
    site.http.post("/v1/reports", json=body, headers={JOB_HEADER: job}).raise_for_status()


def run_program(site, source, path, **variables):
    """Under `cukiln run`. Gives the link that it printed, and all that it said."""
    path.write_text(source)
    code = f"from tests.support.kernels import *; launch_compile(load({str(path)!r}).kernel)"
    ran = command("run", "--", sys.executable, "-c", code, CUKILN_URL=site.url, **variables)
    links = re.findall(r"http\S+/#/runs/\w+", ran.stderr)
    return links[0] if links else None, ran.stderr


def leave_out_charts(page):
    """Drawing them takes most of a page's time, so a test of something else may do without."""
    page.route("**/plotly.min.js", lambda route: route.abort())


def sign_in(page, secret):
    page.get_by_label("Token").fill(secret)
    page.get_by_role("button", name="Sign in").click()


def rows(page, section):
    page.locator(f"#{section}").wait_for()
    cells = "rows => rows.map(row => [...row.cells].map(cell => cell.textContent))"
    return page.locator(f"#{section} tbody tr").evaluate_all(cells)


def column(page, section, heading):
    return page.locator(f'#{section} td[data-heading="{heading}"]')


def facts(page):
    expect(page.locator("#facts dl")).to_be_visible()
    names, values = (page.locator(f"#facts {tag}").all_text_contents() for tag in ("dt", "dd"))
    return dict(zip(names, values, strict=True))

"""What a token for a fork's CI may do, and what a `read` token may no longer do."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import cukiln
from cukiln._transport.api import Api
from cukiln._transport.http import Http
from cukiln_core.protocol import JOB_HEADER
from cukiln_core.requests import digest_of_key
from tests.support import warm
from tests.support.assemblers import wrapper
from tests.support.kernels import filling, load, new_number, signature
from tests.support.requests import source_request, toolchain_of
from tests.support.service import CUKILN, Service, wait_until

TOKENS = {
    "admin": ["--role=admin"],
    "reader": ["--role=read"],
    "fork": ["--job-prefix=fork/", "--max-jobs=1", "--expires=1d"],
    "other": ["--max-jobs=2"],
}


def token(folder, *words):
    command = [*CUKILN, "token", *words, f"--data-dir={folder}"]
    return warm.run(command)


@pytest.fixture(scope="module")
def farm(tmp_path_factory):
    """Its assembler is held up for sm_80 while the gate is shut."""
    folder = tmp_path_factory.mktemp("untrusted")
    secrets = {name: token(folder, "create", name, *TOKENS[name]).stdout.strip() for name in TOKENS}
    (gate := folder / "gate").touch()
    waiting = f"case \"$*\" in *sm_80*) until [ -e '{gate}' ]; do sleep 0.3; done;; esac"
    assembler = {"CUTILE_TILEIRAS_PATH": str(wrapper(folder / "tileiras", waiting))}
    with Service(folder, "--workers=1", "--require-tokens", **assembler) as service:
        service.secrets, service.gate, service.assembler = secrets, gate, assembler
        service.http.headers["Authorization"] = f"Bearer {secrets['admin']}"
        yield service


@pytest.fixture
def run(farm, new_client):
    def run(who, job, kernel, target="sm_90", **more):
        given = {"CUKILN_TOKEN": farm.secrets[who], "CUKILN_JOB": job, "CUKILN_STRICT": 1}
        with new_client(farm.url, **given | farm.assembler | more) as client:
            return client.compile(kernel, signature(), target)

    return run


def ask(farm, who, path, body=None, job=""):
    headers = {"Authorization": f"Bearer {farm.secrets[who]}", JOB_HEADER: job}
    return farm.http.request("POST" if body else "GET", path, json=body, headers=headers)


def exported(farm, **job):
    return {row["key"] for row in farm.http.get("/v1/requests", params=job).json()}


def test_a_forks_second_push_is_warm_and_only_its_own_label_gains(farm, run, cold):
    results = [run("fork", job, kernel) for kernel in [cold()] for job in ("fork/1", "")]
    assert [result.outcome for result in results] == ["compiled", "hit"]
    for label in ("fork/1", "fork/"):
        assert results[0].key in exported(farm, job=label)
    assert results[0].key not in exported(farm)
    with pytest.raises(cukiln.CacheError, match="CUKILN_JOB must begin with fork/"):
        run("fork", "nightly", cold())


def test_a_read_token_adds_nothing_to_a_job(farm, run, cold):
    key = run("admin", "debugging", kernel := cold()).key
    assert run("reader", "release", kernel).outcome == "hit"
    report = {"outcomes": {}, "reasons": {}} | {
        m: {key: 1} for m in ("uses", "prefetched", "tuning")
    }
    statuses = [
        ask(farm, who, "/v1/reports", report, "release").status_code for who in ("reader", "fork")
    ]
    assert (statuses, exported(farm, job="release")) == ([200, 403], set())


def test_it_is_told_only_of_its_own_misses_and_requests(farm, run, tmp_path):
    name = f"kernel_{new_number()}"

    def reasons(who, job):
        source = filling().replace("def kernel", f"def {name}")
        run(who, job, getattr(load(tmp_path / "k.py", source), name))
        misses = ask(farm, who, f"/v1/misses?kernel={name}").json()["misses"]
        return [(miss["job"], miss["kind"]) for miss in misses]

    reasons("admin", "FORK/secret")
    assert reasons("fork", "fork/1") == [("fork/1", "first seen")]
    assert reasons("other", "") == [("other/", "first seen")]
    assert reasons("fork", "fork/2") == [("fork/2", "source"), ("fork/1", "first seen")]


def test_it_writes_no_tuning_starts_no_install_and_sees_no_dashboard(farm):
    paths = {f"/v1/tuning/{'a' * 64}": {"record": {}}, "/v1/installs": {"stage": ""}}
    for path, body in (paths | {"/v1/dashboard/overview": None, "/v1/requests": None}).items():
        assert ask(farm, "fork", path, body).status_code == 403, path


def test_purged_keys_are_not_told_but_leave_its_local_cache(farm, run, cold):
    key = run("admin", "", cold()).key
    farm.http.post("/v1/purges", json={"key": key}).raise_for_status()
    wait_until(lambda: digest_of_key(key) in farm.http.get("/v1/purges").json()["digests"])
    for who in ("reader", "fork"):
        said = ask(farm, who, "/v1/purges")
        assert key not in said.text and digest_of_key(key) in said.json()["digests"]
        api = Api(Http(farm.url, farm.secrets[who]))
        assert api.purged_since("", lambda: [key, "f" * 64])[0] == [key]
        api.close()


def test_it_has_a_limit_and_gives_up_its_slot(farm, run, cold):
    another = source_request(cold(), toolchain=toolchain_of(farm)).to_json()
    farm.gate.unlink()
    with ThreadPoolExecutor() as pool:
        try:
            held = pool.submit(run, "fork", "fork/1", cold(), "sm_80")
            wait_until(lambda: farm.running("sleep"))
            assert ask(farm, "fork", "/v1/compile/source", another).status_code == 429
            assert run("admin", "", cold()).outcome == "compiled"
            wait_until(lambda: farm.running("sleep"))
            [sampled] = farm.http.get("/v1/sample?limit=1").json()
            assert farm.http.post(f"/v1/requests/{sampled['key']}/verify").text.endswith("[]")
        finally:
            farm.gate.touch()
        assert held.result().outcome == "compiled"
    assert ask(farm, "fork", "/v1/compile/source", another).status_code == 200


def test_a_token_expires_and_the_list_says_so(farm):
    farm.secrets["brief"] = token(farm.data_dir, "create", "brief", "--expires=5s").stdout.strip()
    wait_until(lambda: ask(farm, "brief", "/v1/stats").is_success)
    wait_until(lambda: not ask(farm, "brief", "/v1/stats").is_success, 10)
    assert "expired" in ask(farm, "brief", "/v1/stats").json()["detail"]
    listed = token(farm.data_dir, "list").stdout
    assert "expired 20" in listed and "untrusted: labels other/*, 2 jobs" in listed


@pytest.mark.parametrize(
    "flags",
    [["--role=admin", "--max-jobs=1"], ["--max-jobs=0"], ["--job-prefix="], ["--expires=soon"]],
)
def test_bad_limits_are_refused(tmp_path, flags):
    assert token(tmp_path, "create", "name", *flags).returncode == 2

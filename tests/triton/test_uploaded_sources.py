"""A kernel's two uploaded stages, as the operator's commands see them."""

import os

import pytest

from tests.support import network
from tests.support.runs import command
from tests.support.service import Service, wait_until
from tests.triton.conftest import Programs


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    with Service(tmp_path_factory.mktemp("bare"), "--workers", "0") as service:
        yield service


def building(programs):
    return f"say(digest(build(load({programs.kernel()!r}))))"


def operate(service, *arguments):
    ran = command(*arguments, "--url", service.url)
    return ran.returncode, " ".join((ran.stdout + ran.stderr).split())


def stages_of(service, job):
    listed = service.http.get("/v1/requests", params={"job": job}).json()
    assert [each["route"] for each in listed] == ["triton-source"]
    [(last,)] = service.sql("SELECT bytecode_key FROM requests WHERE key = ?", listed[0]["key"])
    return listed[0]["key"], last


def test_a_farm_that_never_had_a_worker_exports_a_bundle_that_hits(bare, tmp_path, new_cache):
    triton, job = Programs(tmp_path, new_cache, bare.url), os.environ["CUKILN_JOB"]
    code = building(triton)
    first, second = triton.run(code), triton.run(code)
    assert (first.outcomes, second.outcomes) == ({"compiled": 1}, {"hit": 1})
    assert "first seen" in operate(bare, "why", "--job", job)[1]
    status, said = operate(bare, "export", bundle := tmp_path / "bundle", "--job", job)
    assert (status, "kernels 1" in said) == (0, True), said
    node = triton.run(code, CUKILN_URL=network.unused_url(), CUKILN_BUNDLES=bundle)
    assert (node.outcomes, node.said) == ({"local_hit": 1}, first.said)

    assert "skipped" in operate(bare, "verify")[1]
    assert "keys 2" in operate(bare, "purge", "--kernel", "kernel")[1]
    assert "skipped 'kernel': a client uploaded it" in operate(bare, "prewarm", "--job", job)[1]


def test_a_worker_verifies_and_rebuilds_the_second_stage(triton, farm, tmp_path):
    code, job = building(triton), ("--job", os.environ["CUKILN_JOB"])
    assert triton.run(code).outcomes == {"compiled": 1}
    first, last = stages_of(farm, job[1])
    assert farm.sql("SELECT DISTINCT writer FROM requests WHERE key IN (?, ?)", first, last) == [
        ("owner",)
    ]
    assert farm.http.post(f"/v1/requests/{first}/verify").content.endswith(b"\n[]")

    farm.evict(last)
    assert "compiled 1" in operate(farm, "prewarm", *job)[1]
    assert triton.run(code).outcomes == {"hit": 1}
    assert "skipped" in operate(farm, "prewarm", *job, "--mode", "debug")[1]

    assert "keys 1" in operate(farm, "purge", "--writer", "owner", "--key", first)[1]
    refused = farm.http.post(f"/v1/requests/{first}/replay", json={})
    assert (refused.status_code, "only a program can run" in refused.text) == (409, True)
    assert "already cached 1" in operate(farm, "prewarm", *job)[1]
    assert "kernels 1" in operate(farm, "export", tmp_path / "bundle", *job)[1]


def test_an_import_into_a_server_has_a_worker_build_the_second_stage(triton, farm, tmp_path):
    code, bundle = building(triton), tmp_path / "bundle"
    triton.run(code, "--export", bundle, CUKILN_URL="off", CUKILN_STRICT=0)
    status, said = operate(farm, "import", bundle)
    assert (status, "compiled 1" in said) == (0, True), said
    assert triton.run(code).outcomes == {"hit": 1}


def test_compiling_ahead_passes_over_a_source_and_builds_its_second_stage(triton, farm):
    stages = []
    for job in (f"{os.environ['CUKILN_JOB']}-{number}" for number in range(2)):
        triton.run(building(triton), CUKILN_JOB=job)
        stages += stages_of(farm, job)
    _, missed, _, ahead = stages
    used = {"program": "a" * 64, "variant": "", "entry_keys": stages, "tuning_keys": []}
    farm.http.post("/v1/reports", json={"outcomes": {}, "reasons": {}, "working_set": used})
    farm.evict(missed, ahead)
    request = farm.http.get(f"/v1/requests/{missed}").json()
    farm.http.post("/v1/compile/triton", json=request, params={"program": "a" * 64, "position": 1})
    wait_until(lambda: farm.http.get(f"/v1/entries/{stages[2]}").is_success, 60)
    assert "Traceback" not in farm.output

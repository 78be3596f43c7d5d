"""What clients upload to a farm with no worker is exported, prewarmed and purged like any entry."""

import os

import pytest

import cukiln
from cukiln_compilers.all_compilers import COMPILERS
from tests.stories.test_ci import command
from tests.support import network
from tests.support.kernels import signature, stock
from tests.support.nvrtc import storing
from tests.support.service import Service


@pytest.fixture(scope="module")
def farm(tmp_path_factory):
    with Service(tmp_path_factory.mktemp("farm"), "--workers", "0") as service:
        yield service


@pytest.fixture
def job():
    return "--job", os.environ["CUKILN_JOB"]


def test_a_bundle_of_uploads_hits_with_no_server_and_no_compiler(
    farm, new_client, cold, job, tmp_path, monkeypatch
):
    kernel, plain, including = cold(), storing(), storing(before='#include "own.h"')
    (tmp_path / "own.h").write_text("\n")
    with_folder = cukiln.NvrtcOptions("sm_90", extra=[f"-I{tmp_path}"])

    def compile_both(client):
        cuda = client.compile_nvrtc(plain, cukiln.NvrtcOptions("sm_90"))
        return [client.compile(kernel, signature(), "sm_90"), cuda]

    uploader = new_client(farm.url, CUKILN_STRICT=1)
    made = [*compile_both(uploader), uploader.compile_nvrtc(including, with_folder)]
    assert ({each.outcome for each in made}, made[0].cubin) == ({"compiled"}, stock(kernel))
    exported = command("export", bundle := tmp_path / "bundle", "--url", farm.url, *job)
    assert "kernels  3" in exported.stdout, exported.stderr

    node = new_client(network.unused_url(), CUKILN_BUNDLES=bundle)
    found = [*compile_both(node), node.compile_nvrtc(including, with_folder)]
    assert [(each.outcome, each.cubin) for each in found] == [("local_hit", m.cubin) for m in made]
    for compiler in COMPILERS.values():
        monkeypatch.setattr(type(compiler), "find", lambda _: None)
    assert [each.cubin for each in compile_both(new_client("off"))] == [m.cubin for m in made[:2]]


def test_a_purge_of_the_owners_uploads_reaches_a_local_cache(farm, new_client, job, an_hour_passes):
    source, options = storing(), cukiln.NvrtcOptions("sm_90")
    new_client(farm.url, CUKILN_STRICT=1).compile_nvrtc(source, options)
    reader = new_client(farm.url, CUKILN_UPLOAD=0, CUKILN_STRICT=0)
    assert [reader.compile_nvrtc(source, options).outcome for _ in "12"] == ["hit", "local_hit"]
    assert "already cached  1" in command("prewarm", "--url", farm.url, *job).stdout

    command("purge", "--url", farm.url, "--writer", "owner").check_returncode()
    skipped = command("prewarm", "--url", farm.url, *job).stderr
    assert "skipped 'store': a client uploaded it, and no worker has the NVRTC" in skipped
    farm.wait_until_clients_are_told_of_purges()
    an_hour_passes()
    assert reader.compile_nvrtc(source, options).outcome == "fallback"


def test_nothing_calls_a_farm_with_no_worker_broken_if_this_client_uploads(farm):
    assert farm.http.get("/readyz").status_code == 200
    said = command("doctor", "--url", farm.url)
    assert (said.returncode, "this client may upload\n" in said.stdout) == (0, True), said.stdout
    said = command("doctor", "--url", farm.url, CUKILN_UPLOAD=0)
    assert (said.returncode, "CUKILN_UPLOAD has turned" in said.stdout) == (1, True)
    assert "uploads" in command("stats", "--url", farm.url).stdout

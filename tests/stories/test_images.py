"""A program that runs from bundles, as in an image with no server."""

import os
import subprocess

import pytest

import cukiln
from tests.stories.test_one_key import each_route, project_for
from tests.support import farm, programs
from tests.support.environments import environment_with
from tests.support.kernels import signature, stock
from tests.support.network import Relay
from tests.support.projects import checkout, install_wheel, outcome, run
from tests.support.releases import OLDEST_TILEIRAS, older_cuda_tile, older_tileiras
from tests.support.service import CUKILN

FORBID_SOCKETS = """
import sys
sys.addaudithook(lambda event, _: event.startswith("socket.") and __import__("os")._exit(9))
"""


@pytest.fixture(autouse=True)
def _no_server(monkeypatch):
    monkeypatch.setenv("CUKILN_URL", "off")


@each_route
def test_a_checkouts_bundle_serves_its_wheel_in_a_read_only_image(route, tmp_path):
    (source, code), bundle = project_for(route, tmp_path / "checkout"), tmp_path / "shop.bundle"
    built = run(source, code=FORBID_SOCKETS + code, flags=["--export", bundle])
    assert (outcome(built), "kernels  1\n" in built.stderr) == ("1 fallback", True)

    python = environment_with(tmp_path / "image", "cukiln", "cukiln_compilers", "cukiln_core")
    install_wheel(source, *(tmp_path / "image").glob("lib/*/site-packages"))
    image = [farm.programs() / "bwrap", "--unshare-net", "--ro-bind", "/", "/", "--dev", "/dev"]
    variables = {"CUKILN_BUNDLES": str(bundle), "CUKILN_STRICT": "1", "PATH": os.defpath}
    variables |= {"HOME": str(tmp_path), "TMPDIR": "/dev/shm"}  # cuda-tile itself needs one
    for server in ({"CUKILN_URL": "off"}, {}):
        command = [*image, python, "-m", "cukiln", "run", "--", python, "-c", code]
        ran = subprocess.run(command, env=variables | server, capture_output=True, text=True)
        assert ran.stdout == built.stdout
        said = [line for line in ran.stderr.splitlines() if line != "evaluated"]
        assert (said[0], len(said)) == ("cuKiln: 1 kernel: 1 local hit", 2 + (route == "bytecode"))


def test_an_older_cuda_tile_is_bundled_too(tmp_path, new_cache):
    path, bundle = (older_cuda_tile("1.5.0"), checkout(tmp_path)), tmp_path / "bundle"
    built = run(*path, flags=["--export", bundle])
    ran = run(*path, flags=["--strict"], CUKILN_BUNDLES=bundle, CUKILN_CACHE_DIR=new_cache())
    assert (outcome(ran), ran.stdout) == ("1 local hit", built.stdout)


@pytest.fixture
def bundled(tmp_path, write):
    """A kernel, and a bundle that holds it."""
    source = checkout(tmp_path / "project")
    assert outcome(run(source, flags=["--export", tmp_path / "bundle"])) == "1 fallback"
    return source, tmp_path / "bundle"


@pytest.mark.parametrize("how", ["in place", "imported"])
def test_only_a_kernel_that_no_bundle_holds_asks_the_server(
    service, bundled, tmp_path, how, monkeypatch
):
    source, bundle = bundled
    monkeypatch.delenv("CUKILN_JOB")  # a labelled run warns if it cannot report what it used
    monkeypatch.setenv("CUKILN_CACHE_DIR", str(tmp_path / "cache"))
    if how == "imported":
        subprocess.run([*CUKILN, "import", bundle], check=True)
    else:
        monkeypatch.setenv("CUKILN_BUNDLES", str(bundle))
    with Relay(service.port) as relay:
        relay.fault = "stall"
        first, _its_seconds = run(source, CUKILN_URL=relay.url).stderr.splitlines()
        assert first == "cuKiln: 1 kernel: 1 local hit"
        assert set(relay.paths()) <= {"/v1/reports"}
        relay.fault = None
        assert outcome(run(checkout(tmp_path / "other"), CUKILN_URL=relay.url)) == "1 compiled"


@pytest.mark.parametrize("damage", ["entry", "cut", "missing", "other file"])
def test_a_damaged_bundle_gives_no_cubin_and_fails_only_strict_mode(bundled, new_cache, damage):
    source, bundle = bundled
    content, right = bundle.read_bytes(), run(source).stdout
    changed = {
        "entry": content[:-99] + b"?" + content[-98:],
        "cut": content[:-999],
        "other file": b"x",
    }
    bundle.write_bytes(changed[damage]) if damage in changed else bundle.unlink()
    ran = run(source, CUKILN_BUNDLES=bundle, CUKILN_CACHE_DIR=new_cache())
    assert (outcome(ran), ran.stdout) == ("1 fallback", right)
    assert (f"the bundle {bundle}" in ran.stderr) == (damage != "entry")
    strict = run(source, flags=["--strict"], CUKILN_BUNDLES=bundle, CUKILN_CACHE_DIR=new_cache())
    assert "CacheError" in strict.stderr
    doctor = subprocess.run(
        [*CUKILN, "doctor"], env=programs.environment(CUKILN_BUNDLES=bundle), capture_output=True
    )
    assert (doctor.returncode, b"FIX  bundle" in doctor.stdout) == (1, True)


@pytest.mark.quick
def test_with_the_server_off_a_compile_is_local_and_silent(new_client, cold, warnings_of):
    client, kernel = new_client(), cold()
    results = [client.compile(kernel, signature(), "sm_90") for _ in range(2)]
    assert [result.outcome for result in results] == ["fallback", "local_hit"]
    assert (results[0].reason, results[0].cubin, warnings_of()) == ("no server", stock(kernel), [])
    with pytest.raises(cukiln.CacheError, match="CUKILN_URL is off"):
        new_client(CUKILN_STRICT=1).compile(cold(), signature(), "sm_90")


def test_nothing_is_exported_from_a_run_that_fails_or_has_no_kernel(tmp_path):
    flags = ["--export", bundle := tmp_path / "bundle"]
    assert "the program failed" in run(code="exit(4)", flags=flags).stderr
    assert "no kernel could be bundled" in run(code="", flags=flags).stderr
    assert run(code="print('ran')", flags=["--export", tmp_path / "no/bundle"]).stdout == ""
    assert not bundle.exists()


def test_an_export_takes_in_what_was_prewarmed_for_other_gpus(online, tmp_path, new_cache):
    source, label = checkout(tmp_path), ["--job", str(tmp_path)]
    assert outcome(run(source, CUKILN_JOB=tmp_path)) == "1 compiled"
    subprocess.run([*CUKILN, "prewarm", *label, "--target", "sm_100"], check=True)
    with online.expect_runs(frontend=0, assembler=0):
        export = [*CUKILN, "export", bundle := tmp_path / "bundle", *label]
        said = subprocess.check_output([*export, "--target=sm_100", "--target=sm_90"], text=True)
    assert "kernels  2\n" in said
    for target in ("sm_90", "sm_100"):
        variables = {"CUKILN_URL": "off", "CUKILN_BUNDLES": bundle, "CUKILN_CACHE_DIR": new_cache()}
        assert outcome(run(source, arguments=[target], **variables)) == "1 local hit"


def test_a_bundle_in_place_finds_a_cubin_by_its_bytecode(bundled, new_cache):
    source, bundle = bundled
    (file := source / "shop/ops/fill.py").write_text(
        file.read_text().replace("(x):", "(x):  # new")
    )
    ran = run(source, flags=["--strict"], CUKILN_BUNDLES=bundle, CUKILN_CACHE_DIR=new_cache())
    assert outcome(ran) == "1 local hit"


def test_an_older_bundle_neither_hides_a_newer_one_nor_fails_a_newer_kernel(tmp_path, new_cache):
    old, new = tmp_path / "old.bundle", tmp_path / "new.bundle"
    older = older_cuda_tile(), older_tileiras(OLDEST_TILEIRAS)
    assert outcome(run(*older, checkout(tmp_path / "old"), flags=["--export", old])) == "1 fallback"
    source = checkout(tmp_path / "new")
    with (source / "shop/ops/fill.py").open("a") as file:
        file.write("    ct.grid_dependency_control_wait()\n")
    assert "requires tileiras" in run(*older, source).stderr
    assert outcome(run(source, flags=["--export", new])) == "1 fallback"
    variables = {"CUKILN_BUNDLES": f"{old}:{new}", "CUKILN_ASSEMBLER": "server"}
    assert outcome(run(source, CUKILN_CACHE_DIR=new_cache(), **variables)) == "1 local hit"


def test_another_release_writes_the_bytecode_that_a_substitute_assembler_reads(tmp_path, new_cache):
    path, bundle = (older_cuda_tile("1.7.0"), checkout(tmp_path)), tmp_path / "bundle"
    built = run(*path, older_tileiras(OLDEST_TILEIRAS), flags=["--export", bundle])
    variables = {"CUKILN_BUNDLES": bundle, "CUKILN_ASSEMBLER": "server"}
    ran = run(*path, flags=["--strict"], CUKILN_CACHE_DIR=new_cache(), **variables)
    assert (outcome(ran), ran.stdout) == ("1 local hit", built.stdout)

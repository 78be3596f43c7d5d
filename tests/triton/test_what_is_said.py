"""Strict mode beside the other compilers, and what the commands say of Triton's kernels."""

import pytest

from tests.support import releases
from tests.support.kernels import filling, new_number
from tests.support.network import unused_url
from tests.support.runs import command
from tests.support.service import Service
from tests.support.uploads import create_token
from tests.triton.test_workers import copy_of_triton

SPECIALIZED = """
@triton.jit
def {name}(x, SIZE: tl.constexpr):
    tl.store(x + tl.arange(0, SIZE), SCALE)

for size in {sizes}:
    build({name}, signature={{"x": "*fp32", "SIZE": "constexpr"}}, constants={{"SIZE": size}})
"""


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("guarded")
    header = create_token(folder, "plain")["Authorization"]
    with Service(folder, "--workers=0", "--require-tokens") as service:
        service.token = header.removeprefix("Bearer ")
        yield service


@pytest.fixture(params=["cuTile", "Triton", "gcc"])
def code(request, triton, tmp_path):
    (tmp_path / "k.py").write_text(filling())
    (tmp_path / "x.c").write_text(f"int x = {new_number()};")
    return {
        "cuTile": f"from tests.support.kernels import *; export(load('{tmp_path}/k.py').kernel)",
        "Triton": f"build(load({triton.kernel()!r}))",
        "gcc": f"import subprocess; subprocess.check_call(['gcc', '-c', 'x.c'], cwd='{tmp_path}')",
    }[request.param]


def test_strict_mode_fails_for_the_same_faults_with_their_true_reasons(triton, code, guarded):
    for reason, given in {
        "server away": {"CUKILN_URL": unused_url()},
        "request refused": {"CUKILN_URL": guarded.url, "CUKILN_TOKEN": "cukiln_wrong"},
        "no server": {"CUKILN_URL": "off"},
    }.items():
        [failure] = triton.run(code, status=1, **given).summary["failures"]
        assert f"failed: CacheError: {reason}" in failure
        assert triton.run(code, CUKILN_STRICT=0, **given).reasons == {reason: 1}


def test_a_wrong_token_is_not_taken_for_a_missing_worker(
    triton, code, guarded, new_cache, tmp_path
):
    machine = {"CUKILN_URL": guarded.url, "CUKILN_CACHE_DIR": new_cache(), "CUKILN_STRICT": 0}
    first = triton.run(code, CUKILN_TOKEN=guarded.token, **machine)
    assert "a token from `cukiln token create NAME --upload` would share them" in first.errors
    assert first.summary["hit_rate"] == 0
    (tmp_path / "k.py").write_text(filling())
    (tmp_path / "x.c").write_text("int y;")
    triton.kernel()
    assert triton.run(code, CUKILN_TOKEN="cukiln_wrong", **machine).reasons == {
        "request refused": 1
    }


def test_a_bundle_for_another_triton_fails_strict_mode_and_the_doctor(triton, farm, tmp_path):
    code, bundle = f"build(load({triton.kernel()!r}))", tmp_path / "bundle"
    triton.run(code, "--export", bundle)
    offline = {"CUKILN_URL": "off", "CUKILN_BUNDLES": bundle}
    assert triton.run(code, **offline).outcomes == {"local_hit": 1}
    offline["PYTHONPATH"] = releases.path_with(copy_of_triton(tmp_path / "other", "other"))
    assert "CacheError: no server" in triton.run(code, status=1, **offline).errors
    ran = command("doctor", **offline)
    assert (ran.returncode, "for another Triton than this machine's" in ran.stdout) == (1, True)


@pytest.mark.parametrize("may_upload", [0, 1])
def test_a_constexpr_is_named_with_both_values(triton, farm, may_upload):
    name = f"sized{new_number()}"

    def misses(scale, *sizes):
        code = f"SCALE = tl.constexpr({scale})" + SPECIALIZED.format(name=name, sizes=sizes)
        return triton.run(code, CUKILN_UPLOAD=may_upload).summary["misses"]

    assert misses(1, 1) == [f"{name} missed: first seen"]
    assert misses(2, 1) == [f"{name} missed: constant `SCALE` 1 → 2"]
    assert misses(2, 2, 4, 8, 16, 32)[0] == f"{name} missed: constant `SIZE` 1 → 2"
    said = command("why", name, CUKILN_URL=farm.url).stdout
    assert f"{name} was compiled 5 more times for the changing constant `SIZE`" in said
    assert "tt." not in said


def test_export_for_a_gpu_that_gets_nothing_fails(triton, farm, tmp_path):
    job, bundle = {"CUKILN_JOB": tmp_path.name}, tmp_path / "bundle"
    export = "export", bundle, "--job", tmp_path.name, "--target", "sm_100"
    triton.run(f"build(load({(path := triton.kernel())!r}))", **job)
    assert (command(*export, CUKILN_URL=farm.url).returncode, bundle.exists()) == (1, False)
    assert (command(*export, "--partial", CUKILN_URL=farm.url).returncode, bundle.exists()) == (
        0,
        True,
    )
    triton.run(f"build(load({path!r}), 100)", **job)
    assert command(*export, CUKILN_URL=farm.url).returncode == 0


def test_a_mistake_in_a_kernel_is_counted_with_its_log(triton, farm, tmp_path):
    ran = triton.run(f"build(load({triton.kernel(body='nowhere')!r}))", status=1)
    assert "cuKiln: 1 kernel: 1 failed" in ran.errors
    page = farm.http.get(ran.summary["url"].replace("#", "v1/dashboard")).json()
    assert "nowhere is not defined" in page["compiles"][0]["headline"]

"""Real Triton programs, with a real worker that has the same Triton."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from cukiln_compilers.triton.differences import of_triton_requests
from cukiln_compilers.triton.request import TritonRequest
from cukiln_core.jobs import entry_name
from tests.support import programs, releases
from tests.support.network import Relay, unused_url
from tests.support.runs import output_of
from tests.support.service import CUKILN, Service, wait_until


def building(path):
    return f"say(digest(build(load({str(path)!r}))))"


@pytest.mark.usefixtures("real_paths")
@pytest.mark.parametrize("may_upload", [0, 1], ids=["by a worker", "uploaded"])
def test_results_are_stocks_for_every_language_target_and_mode(triton, farm, tmp_path, may_upload):
    farm.http.post("/v1/purges", json={"older_than": 0}).raise_for_status()
    path = triton.kernel(tmp_path / "é 'q", 'tl.device_assert(tl.load(x) > 0, "é")')
    ran = triton.run(
        f"""
        from triton.experimental import gluon
        from triton.experimental.gluon import language as gl
        from triton.experimental.gluon._runtime import GluonASTSource
        from examples.with_triton import matmul, softmax

        @gluon.jit
        def in_gluon(x):
            at = gl.arange(0, 128, gl.BlockedLayout([1], [32], [4], [0]))
            gl.store(x + at, gl.load(x + at) * 2)

        kernel, ir = load({path!r}), {str(tmp_path / "k.ttir")!r}

        def build_all():
            for example, arch in ((softmax, 80), (matmul, 90), (matmul, 100)):
                yield build(example.kernel, arch, example.SIGNATURE, example.CONSTANTS[-1])
            yield build(GluonASTSource(in_gluon, SIGNATURE))
            yield build(kernel, debug=True, num_warps=2, maxnreg=64, ptx_options="-O1 --fmad=false")
            yield build(ir)
            for name in ("TRITON_DISABLE_LINE_INFO", "DISABLE_PTXAS_OPT", "DISABLE_LLVM_OPT"):
                os.environ[name] = "1"
                yield build(kernel)
                del os.environ[name]

        with stock():
            open(ir, "w").write(build(kernel).asm["ttir"])
            theirs = [*build_all()]
        say([*map(differences, build_all(), theirs)])
        """,
        CUKILN_UPLOAD=may_upload,
    )
    assert (ran.said, ran.outcomes) == ([[[]] * 9], {"compiled": 9})
    assert ran.reasons == {"Triton kernel keyed by its IR": 1}


def test_the_examples_miss_and_then_hit_locally_and_on_a_new_machine(triton, tmp_path):
    code = "runpy.run_module('examples.with_triton', run_name='__main__')"
    machine = {"CUKILN_CACHE_DIR": tmp_path / "empty", "CUDA_VISIBLE_DEVICES": ""}
    runs = [triton.run(code, **given) for given in (machine, machine, {})]
    assert [run.outcomes for run in runs] == [{"compiled": 5}, {"local_hit": 5}, {"hit": 5}]


def test_checkouts_environments_and_inductors_folders_share_entries(triton, tmp_path):
    first, name = Path(triton.kernel()), f"ab/cab{'c' * 49}.py"
    places = ["one/src/shop/k.py", "venv/site-packages/shop/k.py", f"one/cache/{name}", f"t/{name}"]
    for place in (tmp_path / place for place in places):
        place.parent.mkdir(parents=True)
        shutil.copy(first, place)
    for marker in (
        "one/pyproject.toml",
        "one/src/shop/__init__.py",
        "venv/site-packages/shop/__init__.py",
    ):
        (tmp_path / marker).touch()
    copy = shutil.copytree(releases.triton(), tmp_path / "lib", copy_function=_link_or_copy)
    runs = [
        triton.run("\n".join(building(tmp_path / p) for p in its_places), **more)
        for its_places, more in (
            (places[::2], {}),
            (places[1::2], {"PYTHONPATH": releases.path_with(copy)}),
        )
    ]
    assert [run.outcomes for run in runs] == [{"compiled": 2}, {"hit": 2}]
    assert runs[0].said == runs[1].said


def _link_or_copy(source, target):
    big = Path(source).stat().st_size > 1 << 20
    return Path(target).symlink_to(source) if big else shutil.copy(source, target)


def test_eight_ranks_make_one_compile(triton, farm):
    before, code = farm.stats()["triton_runs"], building(triton.kernel())
    runs = [finish() for finish in [triton.start(code, CUKILN_UPLOAD=0) for _ in range(8)]]
    assert len({run.said[0] for run in runs}) == 1
    assert sum(run.outcomes.get("compiled", 0) for run in runs) == 1
    assert wait_until(lambda: farm.stats()["triton_runs"] - before) == 1


@pytest.mark.parametrize("may_upload", [0, 1], ids=["by a worker", "under a lease"])
def test_errors_are_tritons_own(triton, may_upload):
    bad_ptx = 'tl.inline_asm_elementwise("nonsense;", "=r", [], tl.int32, False, 1)'
    ran = triton.run(
        f"""
        def error_of(kernel):
            try:
                build(kernel)
            except Exception as error:
                return [type(error).__name__, __import__("re").sub(r"tmp\\w+", "", str(error))]

        kernels = [load({triton.kernel(body=bad_ptx)!r})]
        ours = [*map(error_of, kernels)]
        with stock():
            say(ours, [*map(error_of, kernels)])
        """,
        CUKILN_UPLOAD=may_upload,
    )
    [[ours, theirs]] = ran.said
    assert (ours, ours[0][0], ran.warnings) == (theirs, "PTXASError", [])
    assert "cuKiln: 1 kernel: 1 failed" in ran.errors
    assert ran.output.count("please share the reproducer") == 2  # once for us, and once for stock


def test_what_cannot_be_shared_goes_to_triton_with_a_reason(triton, tmp_path):
    ran = triton.run(
        f"""
        from unittest import mock
        from triton._C.libtriton import passes
        from triton.backends.nvidia.compiler import CUDABackend

        kernel, knobs = load({triton.kernel()!r}), triton.knobs
        build(kernel)
        for name in ("MLIR_ENABLE_TIMING", "TRITON_KERNEL_DUMP", "FINALIZER_CUBIE", "USE_IR_LOC"):
            with mock.patch.dict(os.environ, {{name: "1"}}):
                build(kernel)
        build(kernel, ptx_options="--warn-on-spills")
        knobs.propagate_env = False
        with knobs.nvidia.scope():
            knobs.nvidia.disable_ptxas_opt = True
            build(kernel)

        def spying(real):
            return lambda *given: real(*given)

        owners = {{"make_ptx": CUDABackend, "add_stages": CUDABackend, "add_cse": passes.common}}
        for name, owner in owners.items():
            with mock.patch.object(owner, name, spying(getattr(owner, name))):
                build(kernel)
        with mock.patch.object(knobs.runtime, "add_stages_inspection_hook", lambda *_: ("", "")):
            build(kernel)
        triton.compile(ASTSource(kernel, SIGNATURE), GPUTarget("hip", "gfx942", 64))
        build(kernel)
        """,
        "--min-hit-rate=50",
        TRITON_DUMP_DIR=tmp_path / "dumps",
    )
    assert ran.outcomes == {"compiled": 1, "fallback": 11, "local_hit": 1}
    assert ran.reasons == {
        "Triton setting not shared": 6,
        "Triton is patched": 4,
        "another Triton back end": 1,
    }


@pytest.mark.usefixtures("real_paths")
def test_a_worker_makes_the_ptx_for_another_ptxas_if_the_client_may_not_upload(triton):
    from cukiln_compilers.tileiras.install import find_toolkit

    ptxas = next(path for path in find_toolkit().files if path.endswith("/ptxas"))
    chosen = dict.fromkeys(("TRITON_PTXAS_PATH", "TRITON_PTXAS_BLACKWELL_PATH"), ptxas)
    code = f"""
        ours = build(kernel := load({triton.kernel()!r}))
        with stock():
            say(differences(ours, build(kernel)))
    """
    ran = triton.run(code, CUKILN_UPLOAD=0, **chosen)
    assert (ran.said, ran.outcomes, ran.reasons) == (
        [[]],
        {"compiled": 1},
        {"Triton uses another ptxas": 1},
    )


def test_a_server_with_no_triton_is_a_fault_unless_triton_is_left_out(triton, service):
    code, there = building(triton.kernel()), {"CUKILN_URL": service.url, "CUKILN_UPLOAD": 0}
    ran = triton.run(code, CUKILN_STRICT=0, **there)
    assert (ran.reasons, len(ran.warnings)) == ({"no worker": 1}, 1)
    strict = triton.run(code, status=1, CUKILN_FRONTENDS="cutile, Triton", **there)
    assert "CacheError: no worker: none has this machine's Triton" in strict.errors
    assert triton.run(code, CUKILN_FRONTENDS="cutile").outcomes == {}


def test_in_an_outage_the_cubin_is_a_workers_and_is_kept_locally(triton, new_cache):
    code = building(triton.kernel())
    away = {"CUKILN_URL": unused_url(), "CUKILN_STRICT": 0, "CUKILN_CACHE_DIR": new_cache()}
    by_a_worker = {"CUKILN_UPLOAD": 0}
    runs = [triton.run(code, CUKILN_FRONTENDS="triton", **g) for g in (away, away, by_a_worker)]
    assert [run.outcomes for run in runs] == [{"fallback": 1}, {"local_hit": 1}, {"compiled": 1}]
    assert (len(runs[0].warnings), runs[0].said) == (1, runs[2].said)


def test_an_unknown_release_is_left_alone(triton, tmp_path):
    copy = shutil.copytree(releases.triton(), tmp_path / "lib", copy_function=_link_or_copy)
    module = copy / "triton/__init__.py"
    module.write_text(module.read_text().replace(releases.TRITON, "4.0.0"))
    ran = triton.run(
        building(triton.kernel()), PYTHONPATH=releases.path_with(copy), CUKILN_FRONTENDS="triton"
    )
    assert (ran.outcomes, ran.reasons) == ({"fallback": 1}, {"unknown Triton": 1})


def test_a_program_with_neither_cuda_tile_nor_cukiln_is_served(triton, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    code = f"""
        assert not __import__("importlib").util.find_spec("cuda")
        cukiln.install()
        {building(triton.kernel())}
    """
    assert triton.run(code, python=tmp_path / "bare/bin/python").outcomes == {"compiled": 1}


def test_a_program_that_uses_no_triton_imports_nothing_for_it():
    code = "import cuda.tile, sys; print([name for name in sys.modules if 'triton' in name])"
    command = [*CUKILN, "run", "--", sys.executable, "-c", code]
    environment = programs.environment(PYTHONPATH=releases.path_with(releases.triton()))
    assert subprocess.check_output(command, env=environment, text=True) == "[]\n"


@pytest.mark.parametrize("launcher", [[*CUKILN, "run", "--"], []], ids=["run", "install"])
def test_forked_children_of_a_child_with_a_rebuilt_path_are_served(
    triton, farm, tmp_path, launcher
):
    """This is how Inductor starts its compile workers."""
    (child := tmp_path / "child.py").write_text(
        "from tests.support.with_triton import *\nimport multiprocessing\n"
        f"def work(warps): build(load({triton.kernel()!r}), num_warps=warps)\n"
        "with multiprocessing.get_context('fork').Pool(2) as pool: pool.map(work, [1, 2])\n"
    )
    parent = "" if launcher else f"import cukiln; cukiln.install({farm.url!r})\n"
    parent += (
        "import os, subprocess, sys\n"
        "rebuilt = os.environ | {'PYTHONPATH': os.pathsep.join(sys.path)}\n"
        f"subprocess.run([sys.executable, {str(child)!r}], env=rebuilt, check=True)"
    )
    before = farm.stats()["outcomes"]["compiled"]
    given = {"PYTHONPATH": releases.path_with(releases.triton()), "TRITON_CACHE_DIR": tmp_path}
    given |= {"CUKILN_URL": farm.url} if launcher else {}
    ran = subprocess.run(
        [*launcher, sys.executable, "-c", parent],
        env=programs.environment(**given),
        capture_output=True,
        text=True,
    )
    assert (ran.returncode, farm.stats()["outcomes"]["compiled"] - before) == (0, 2), ran.stderr
    assert ("cuKiln: 2 kernels: 2 compiled" in ran.stderr) == bool(launcher)


def test_why_prefetch_prewarm_verify_and_bundles(triton, farm, tmp_path):
    path, job = Path(triton.kernel()), {"CUKILN_JOB": tmp_path.name, "CUKILN_UPLOAD": 0}
    code = f"k = load({str(path)!r}); build(k); build(k, num_warps=8); build(k, 100)"
    first = triton.run(code, **job)
    assert {"kernel missed: num_warps 4 → 8"} <= set(first.summary["misses"])
    keys = [
        row["key"] for row in farm.http.get("/v1/requests", params={"job": tmp_path.name}).json()
    ]
    for key in keys:
        farm.stored_file(key).unlink()
    with farm.redis() as cache:
        assert cache.delete(*map(entry_name, keys)) == 3
    output_of("prewarm", "--job", tmp_path.name, CUKILN_URL=farm.url)
    for key in keys:
        verdict = farm.http.post(f"/v1/requests/{key}/verify", json={}).text
        assert verdict.endswith("\n[]"), verdict
        assert farm.http.get(f"/v1/dashboard/entries/{key}").json()["contents"]["registers"] > 0
    recorded = tmp_path / "run.bundle"
    with Relay(farm.port) as relay:
        has_yet_to_hash = {"CUKILN_URL": relay.url, "CUKILN_CACHE_DIR": tmp_path / "empty"}
        again = triton.run(code, "--export", recorded, **has_yet_to_hash, **job)
    assert again.outcomes == {"hit": 3}
    asked_singly = [key for key in keys if f"/v1/entries/{key}" in "".join(relay.paths())]
    assert "/v1/prefetch" in relay.paths() and len(asked_singly) < len(keys)
    output_of(
        "export", exported := tmp_path / "job.bundle", "--job", tmp_path.name, CUKILN_URL=farm.url
    )
    for bundle in (recorded, exported):
        offline = triton.run(code, CUKILN_URL="off", CUKILN_BUNDLES=bundle)
        assert offline.outcomes == {"local_hit": 3}
    path.write_text("\n" + path.read_text())
    moved = triton.run(building(path))
    assert moved.summary["misses"] == ["kernel missed: only line numbers or paths moved"]


def test_a_worker_installs_the_clients_triton_on_demand(triton, tmp_path):
    with Service(tmp_path / "data", "--workers=1", "--install-toolchains=on") as service:
        given = {"CUKILN_URL": service.url, "CUKILN_FRONTENDS": "triton", "CUKILN_UPLOAD": 0}
        assert triton.run(building(triton.kernel()), **given).outcomes == {"compiled": 1}
        listed = output_of(
            "toolchain", "list", "--data-dir", service.data_dir, CUKILN_URL=service.url
        )
    assert f"on demand  triton=={releases.TRITON}" in listed
    shutil.rmtree(service.data_dir / "toolchains")


def test_a_triton_that_does_not_import_stops_no_worker(tmp_path):
    copy = shutil.copytree(releases.triton(), tmp_path / "lib", copy_function=_link_or_copy)
    (copy / "triton/knobs.py").write_text("raise ImportError('built for another Python')")
    with Service(tmp_path / "data", "--workers=1", PYTHONPATH=releases.path_with(copy)) as service:
        [worker] = service.stats()["workers"]
    assert (worker["toolchain"]["compilers"], bool(worker["toolchain"]["assembler"])) == ({}, True)
    assert "built for another Python" in service.output


@pytest.mark.parametrize(
    "change",
    [
        {"variables": {"LD_PRELOAD": "x"}},
        {"options": {"ptx_options": "--options-file x"}},
        {"options": {"ir_override": "x.ptx"}},
        {"files": {"x": [0, 0]}},
    ],
)
def test_the_server_refuses_what_could_name_a_file(farm, change):
    body = {"assembler": "a" * 64, "target": "sm_90", "mode": "O3", "memcheck": False, "ir": ""}
    body |= {"language": "triton", "stages": ["ptx"], "options": {}, "variables": {}, "files": {}}
    statuses = [
        farm.http.post("/v1/compile/triton", json=each).status_code
        for each in (body, body | change)
    ]
    assert statuses == [503, 422]


def test_the_load_checks_control_compiles(triton):
    ran = triton.run(
        """
        from cukiln_compilers.triton.compiler import TRITON
        from cukiln_compilers.triton.lowering import Lowering
        from cukiln_compilers.triton.request import TritonRequest
        from cukiln_compilers.cubin import is_whole_cubin
        from cukiln_core.requests import Assembly

        assembly = Assembly("", "sm_90", cukiln.Optimized(3, True), False)
        request = TritonRequest(assembly, "gluon", ["cubin"], "", {"arch": "sm90"}, {}, {})
        say([is_whole_cubin(Lowering(TRITON.control_request(request)).finish().cubin)])
        """
    )
    assert ran.said == [[True]]


def test_doctor_says_whether_a_worker_has_this_triton(farm, service):
    def doctor(url, **more):
        given = programs.environment(PYTHONPATH=releases.path_with(releases.triton()), **more)
        ran = subprocess.run([*CUKILN, "doctor", "--url", url], env=given, capture_output=True)
        return ran.returncode, ran.stdout.decode()

    advice = f"cukiln toolchain add triton=={releases.TRITON}"
    named = doctor(service.url, CUKILN_FRONTENDS="triton", CUKILN_UPLOAD=0)
    runs = doctor(farm.url), doctor(service.url), named
    assert [(status, advice in text) for status, text in runs] == [(0, False), (0, True), (1, True)]


def test_another_kernel_of_the_same_name_is_not_blamed_on_a_type():
    def kinds(*signatures):
        texts = (f"tt.func public @kernel({each}) {{}}" for each in signatures)
        old, new = (TritonRequest(None, "TRITON", [], text, {}, {}, {}) for text in texts)
        return [kind for kind, _ in of_triton_requests(old, new)]

    assert kinds("%x: f32", "%x: f16") == ["signature"]
    assert kinds("%x: f32", "%x: f32, %y: f32") == ["source"]

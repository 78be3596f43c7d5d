"""A start that skips Triton's frontend, and what becomes of Triton's own cache."""

import shutil
import subprocess

import pytest

from cukiln_compilers.tileiras.install import find_toolkit
from tests.support import programs, releases
from tests.support.service import CUKILN

NO_COMPILER = """
        import subprocess
        from triton.compiler import code_generator
        sys.addaudithook(lambda event, given: event == "subprocess.Popen" and ran.append(given[1]))
        sys.setprofile(lambda frame, *_: frame.f_code is frontend and ran.append("frontend"))
        frontend, ran = code_generator.ast_to_ttir.__code__, []
"""


def comparing(path, **options):
    """Says what differs from stock, and whether the frontend or ptxas had to run."""
    return f"""
        import sys{NO_COMPILER}
        ours = build(kernel := load({path!r}), **{options!r})
        sys.setprofile(None)
        work = ["frontend"] * ("frontend" in ran) + ["ptxas"] * any("-o" in each for each in ran)
        with stock():
            theirs = build(kernel, **{options!r})
        other_source = ["source"] * (ours.asm["source"] != theirs.asm["source"])
        say(differences(ours, theirs) + other_source, work)
    """


@pytest.mark.usefixtures("real_paths")
def test_a_new_machine_and_a_warm_one_run_no_frontend(triton, new_cache):
    code, machine = comparing(triton.kernel()), {"CUKILN_CACHE_DIR": new_cache()}
    runs = [triton.run(code, **given) for given in (machine, machine, {"CUKILN_UPLOAD": 0})]
    assert [run.outcomes for run in runs] == [{"compiled": 1}, {"local_hit": 1}, {"hit": 1}]
    assert [run.said for run in runs] == [[[[], ["frontend", "ptxas"]]], [[[], []]], [[[], []]]]


@pytest.mark.usefixtures("real_paths")
def test_without_the_right_to_upload_only_the_same_machine_skips_it(triton, farm, new_cache):
    code, machine = comparing(triton.kernel()), {"CUKILN_CACHE_DIR": new_cache()}
    runs = [triton.run(code, CUKILN_UPLOAD=0, **given) for given in (machine, {}, machine)]
    assert [run.outcomes for run in runs] == [{"compiled": 1}, {"hit": 1}, {"local_hit": 1}]
    assert [run.said for run in runs] == [[[[], ["frontend"]]], [[[], ["frontend"]]], [[[], []]]]


@pytest.mark.usefixtures("real_paths")
@pytest.mark.parametrize("own", ["ptxas", "libdevice"])
def test_another_ptxas_or_libdevice_gets_whole_hits(triton, tmp_path_factory, own):
    path = triton.kernel(body="tl.store(x, triton.language.extra.libdevice.tanh(tl.load(x)))")
    if own == "ptxas":
        file = next(each for each in find_toolkit().files if each.endswith("/ptxas"))
        names = "TRITON_PTXAS_PATH", "TRITON_PTXAS_BLACKWELL_PATH"
    else:
        file = releases.triton() / "triton/backends/nvidia/lib/libdevice.10.bc"
        names = ("TRITON_LIBDEVICE_PATH",)

    def run(copy, **given):
        return triton.run(comparing(path), **dict.fromkeys(names, copy) | given)

    here, there = (shutil.copy(file, tmp_path_factory.mktemp("copy")) for _ in range(2))
    first, second = run(here), run(there, CUKILN_UPLOAD=0)
    assert (first.outcomes, second.outcomes) == ({"compiled": 1}, {"hit": 1})
    assert (first.said[0][0], second.said, first.reasons, second.reasons) == (
        [],
        [[[], []]],
        {},
        {},
    )
    if own == "ptxas":  # which writes its own name into the cubin
        assert run(shutil.copy(file, f"{there}-13")).said == [[[], ["frontend", "ptxas"]]]
    with open(there, "ab") as edited:
        edited.write(bytes(4))
    other = run(there, CUKILN_UPLOAD=0)
    assert other.said == [[[], ["frontend", "ptxas"]]]
    assert other.reasons == {f"Triton uses another {own}": 1}


def test_a_warm_triton_cache_hides_no_kernel_and_stays_as_it_was(triton, tmp_path, new_cache):
    code = f"say(digest(build(load({triton.kernel()!r}))))"
    machine = {"TRITON_CACHE_DIR": tmp_path / "triton", "CUKILN_CACHE_DIR": new_cache()}
    stock = triton.run(code, CUKILN_FRONTENDS="cutile", **machine)
    stocks_files = {path: path.read_bytes() for path in tmp_path.glob("triton/*/*")}
    ours = [triton.run(code, *flags, **machine) for flags in ([], ["--min-hit-rate=80"])]
    assert [run.outcomes for run in ours] == [{"compiled": 1}, {"local_hit": 1}]
    assert ours[0].said == ours[1].said != stock.said  # whose paths are not remapped
    assert {path: path.read_bytes() for path in stocks_files} == stocks_files


def test_nothing_in_tritons_cache_outlives_a_purge(triton, farm, tmp_path, new_cache):
    path = triton.kernel()
    code = f"say({path!r} in build(load({path!r})).asm['ptx'])"
    machine = {"TRITON_CACHE_DIR": tmp_path / "triton", "CUKILN_CACHE_DIR": new_cache()}
    assert triton.run(code, **machine).said == [False]
    purge = [*CUKILN, "purge", "--kernel", "kernel"]
    subprocess.run(purge, env=programs.environment(CUKILN_URL=farm.url), check=True)
    farm.wait_until_clients_are_told_of_purges()
    later = f"import time; time.time = lambda now=time.time: now() + 3600\n{code}"
    assert triton.run(later, **machine).outcomes == {"compiled": 1}
    assert triton.run(code, CUKILN_FRONTENDS="cutile", **machine).said == [True]


def test_inductor_finds_its_cubin_and_no_other_cache_is_asked(triton, tmp_path, new_cache):
    code = f"""
        import base64, sys

        class Unasked(triton.runtime.cache.FileCacheManager):
            __init__ = None

        if "CUKILN_FRONTENDS" not in os.environ:
            triton.knobs.cache.manager_class = Unasked
        sys.modules["torch._inductor"] = types.ModuleType("torch._inductor")
        kernel = build(load({triton.kernel()!r}))
        name = base64.b32encode(bytes.fromhex(kernel.hash)).decode().rstrip("=")
        cubin = open(f"{{triton.knobs.cache.dir}}/{{name}}/kernel.cubin", "rb").read()
        say(cubin == kernel.asm["cubin"], digest(kernel))
    """
    machine = {"TRITON_CACHE_DIR": tmp_path / "triton"}
    stock = machine | {"CUKILN_FRONTENDS": "cutile"}
    first, ours, new, last = (triton.run(code, **g).said[0] for g in (stock, machine, {}, stock))
    assert [each[0] for each in (first, ours, new, last)] == [True] * 4
    assert first == last != ours == new


def test_damaged_files_and_a_cache_that_cannot_be_written_change_nothing(triton, tmp_path):
    code, folder = f"say(digest(build(load({triton.kernel()!r}))))", tmp_path / "triton"
    first = triton.run(code, TRITON_CACHE_DIR=folder)
    for path in folder.glob("*/*"):
        path.write_bytes(path.read_bytes()[:100])
    (blocked := tmp_path / "a file").touch()
    for run in (triton.run(code, TRITON_CACHE_DIR=each) for each in (folder, blocked)):
        assert (run.said, run.outcomes, run.reasons) == (first.said, {"hit": 1}, {})

"""Workers that compile for clients that may not upload."""

import asyncio
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from cukiln_compilers.triton.compiler import TRITON
from cukiln_compilers.triton.install import triton_at
from cukiln_compilers.triton.request import TritonRequest
from cukiln_core.jobs import INSTALLS_HASH, Install
from cukiln_core.mode import Optimized
from cukiln_core.replies import Failure
from cukiln_core.requests import Assembly
from cukiln_core.values import canonical_json
from cukiln_worker.build import Builder
from cukiln_worker.sandbox.confinement import Limits
from cukiln_worker.sandbox.runner import Sandbox
from tests.support import programs, releases
from tests.support.service import CUKILN, Service, is_gone, wait_until

EMPTY = TRITON.control_request(
    TritonRequest(
        Assembly("", "sm_90", Optimized(3, True), False), "triton", [], "", {"arch": "sm90"}, {}, {}
    )
)._replace(stages=["ttir", "ttgir", "llir", "ptx"])
NEXT_PYTHON = sys.version_info.minor + 1


def copy_of_triton(folder, mark=None):
    """Every compile of a marked copy has that mark in its metadata."""

    def link_or_copy(source, target):
        is_big = Path(source).stat().st_size > 1 << 20
        is_linked = is_big and "ptxas" not in Path(source).name  # a job could not run a link
        return Path(target).symlink_to(source) if is_linked else shutil.copy(source, target)

    shutil.copytree(releases.triton(), folder, copy_function=link_or_copy)
    if mark:
        back_end, line = folder / "triton/backends/nvidia/compiler.py", 'metadata["name"] ='
        back_end.write_text(
            back_end.read_text().replace(line, f'metadata["mark"] = "{mark}"; {line}')
        )
    return folder


def setup_for(folder):
    return Builder(TRITON, triton_at(str(folder / "triton")), None, None).setup


@pytest.fixture
def mark_of():
    """Runs a job in a real sandbox, and gives the mark of the Triton that ran it."""
    sandbox = Sandbox(Limits(60, 8 << 30))

    def run(setup, request=EMPTY):
        job = {"request": request.to_json(), "options": None}
        said, _ = runner.run(sandbox.run(setup, job))
        return json.loads(said["extras"])["metadata"].get("mark")

    with asyncio.Runner() as runner:
        yield run
    sandbox.close()


def test_each_job_gets_its_own_triton_and_never_an_earlier_import(mark_of, tmp_path):
    one, two = (copy_of_triton(tmp_path / name, name) for name in ("one", "two"))
    assert [mark_of(setup_for(each)) for each in (one, two, one)] == ["one", "two", "one"]
    shutil.rmtree(one)
    assert mark_of(setup_for(copy_of_triton(one, "new"))) == "new"


def test_a_triton_that_stood_in_for_a_moment_is_not_kept(mark_of, tmp_path):
    one, two = (copy_of_triton(tmp_path / name, name) for name in ("one", "two"))
    (link := tmp_path / "current").symlink_to(one)
    setup = setup_for(link)
    link.unlink()
    link.symlink_to(two)
    with pytest.raises(Failure, match="unavailable"):
        mark_of(setup)
    link.unlink()
    link.symlink_to(one)
    assert mark_of(setup) == "one"


def test_a_request_with_the_clients_own_files_is_refused(mark_of):
    with pytest.raises(Failure, match="does not have the client's ptxas"):
        mark_of(setup_for(releases.triton()), EMPTY._replace(own_files=[["ptxas", "a" * 64]]))


def test_jobs_fork_from_one_import_which_is_replaced_and_goes_with_its_files(triton, tmp_path):
    copy = copy_of_triton(tmp_path / "lib")
    with Service(tmp_path / "data", "--workers=1", PYTHONPATH=releases.path_with(copy)) as service:
        [worker] = service.running("worker")
        [shared] = worker.children()

        def compile_twice():
            code = f"k = load({triton.kernel()!r}); build(k); build(k, num_warps=8)"
            ran = triton.run(code, CUKILN_URL=service.url, CUKILN_UPLOAD=0)
            assert ran.outcomes == {"compiled": 2}
            [dedicated] = {*worker.children()} - {shared}
            assert dedicated.num_threads() == 1
            assert any("libtriton" in each.path for each in dedicated.memory_maps())
            return dedicated

        compile_twice().kill()
        second = compile_twice()
        shutil.rmtree(copy)
        wait_until(lambda: is_gone(second))


def test_a_wheel_for_another_python_is_never_downloaded(triton, tmp_path):
    copy = shutil.copytree(releases.triton(), tmp_path / "lib")  # links would be no wheel's files
    tag = f"cp3{NEXT_PYTHON}-abi3-manylinux_2_28_x86_64"
    next(copy.glob("triton-*.dist-info")).joinpath("WHEEL").write_text(f"Tag: {tag}\n")
    with Service(tmp_path / "data", "--workers=1", "--install-toolchains=on") as service:
        given = {"CUKILN_URL": service.url, "CUKILN_FRONTENDS": "triton", "CUKILN_UPLOAD": 0}
        given["PYTHONPATH"] = releases.path_with(copy)
        # As if it had been asked for while the farm had a worker that it suits.
        wanted = Install("triton", "a" * 64, {"triton": releases.TRITON}, [tag])
        with service.redis("queue") as queue:
            queue.hset(INSTALLS_HASH, wanted.name, canonical_json(wanted))
            ran = triton.run(f"build(load({triton.kernel()!r}))", CUKILN_STRICT=0, **given)
            doctor = subprocess.run(
                [*CUKILN, "doctor"],
                env=programs.environment(**given),
                capture_output=True,
                text=True,
            )
            assert queue.hkeys(INSTALLS_HASH) == [wanted.name.encode()]
    shutil.rmtree(copy)
    needed = f"Python 3.{NEXT_PYTHON} or later on x86_64"
    assert f"none can install it: its wheel is for {needed}, and the workers have" in ran.errors
    assert f"on a worker with {needed}: cukiln toolchain add triton==" in doctor.stdout
    assert "installing triton" not in service.output

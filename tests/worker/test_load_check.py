"""Whose fault a refusal is, with the real bindings over a mock driver. tests/gpu has a real one."""

import asyncio
import contextlib
import subprocess
from pathlib import Path

import psutil
import pytest

from cukiln_compilers.all_compilers import compiler_of
from cukiln_compilers.nvrtc.request import NvrtcRequest
from cukiln_core.entries import decode_entry
from cukiln_core.requests import key_of
from cukiln_worker.build import control_request_for
from cukiln_worker.gpu.load_check import Gpus, Rejected
from tests.support.kernels import export

USAGE = {"kernel": {"registers": 32, "shared_bytes": 1024}}


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    folder = tmp_path_factory.mktemp("driver")
    source, library = Path(__file__).with_name("mock_driver.c"), folder / "libcuda.so.1"
    flags = ["-shared", "-fPIC", f'-DFAULTS="{folder}"', "-Wl,-soname,libcuda.so.1"]
    subprocess.run(["cc", *flags, source, "-o", library, "-ldl"], check=True)
    return folder


@contextlib.contextmanager
def having(fault):
    fault.touch()
    try:
        yield
    finally:
        fault.unlink()


@pytest.fixture
def check(driver, monkeypatch, cold):
    """Checks a cubin for another GPU, which a healthy driver refuses."""
    monkeypatch.setenv("LD_LIBRARY_PATH", str(driver))
    good, foreign = export(cold()), export(cold(), gpu_code="sm_120")

    async def make_control():
        return good

    async def run(seconds):
        async with contextlib.aclosing(Gpus(seconds)) as gpus:
            gpus.targets = ["sm_90"]
            return await gpus.check(foreign, "sm_90", make_control)

    return lambda seconds=30: asyncio.run(run(seconds))


@pytest.mark.parametrize(
    ("fault", "processes"), [("none", 1), ("worn", 3), ("exclusive", 0), ("crowded", 0)]
)
def test_one_process_loads_cubin_after_cubin_unless_that_would_do_harm(
    driver, monkeypatch, cold, fault, processes
):
    monkeypatch.setenv("LD_LIBRARY_PATH", str(driver))
    good, earlier, seen = export(cold()), set(psutil.Process().children()), set()

    async def run():
        async with contextlib.aclosing(Gpus()) as gpus:
            gpus.targets = ["sm_90"]
            for _ in range(3):
                await gpus.expect("sm_90")
                assert (await gpus.check(good, "sm_90", None))["functions"] == USAGE
                # A process that is to end gets longer to do so, but less than its 15 s of idling.
                for _ in range(7 if processes else 100):
                    await asyncio.sleep(0.1)
                    if not (running := set(psutil.Process().children()) - earlier):
                        break
                seen.update(running)

    with having(driver / fault):
        asyncio.run(run())
    assert len(seen) == processes
    assert not set(psutil.Process().children()) - earlier


@pytest.mark.parametrize("fault", ["old", "busy", "full", "gone", "stuck"])
def test_a_fault_of_the_driver_or_the_gpu_is_not_the_cubins(check, driver, fault):
    with having(driver / fault):
        assert check(1 if fault == "stuck" else 30) is None


def test_a_cubin_that_crashes_the_driver_is_rejected(check, driver):
    with having(driver / "fragile"), pytest.raises(Rejected, match="crashed"):
        check()


def test_a_worker_publishes_only_what_loads_or_could_not_be_tried(farm, driver, fresh):
    def load_check_of(request):
        return decode_entry(farm.post(request)[1], key_of(request)).load_check

    with farm.worker({"LD_LIBRARY_PATH": str(driver), "A_SECRET": "hunter2"}) as worker:
        view = farm.await_worker(worker)
        assert view["gpus"] == ["sm_90"]
        good = fresh()
        assert load_check_of(good) == {"gpu": "Mock", "driver": 13000, "functions": USAGE}
        assert load_check_of(farm.request(good.bytecode, "sm_120")) is None
        with having(driver / "old"):
            assert load_check_of(fresh()) is None

        with farm.switch("foreign"):
            failure = farm.post(bad := fresh())[0]["failure"]
        assert "rejected the cubin: CUDA_ERROR_NO_BINARY_FOR_GPU" in failure["log"]
        assert farm.service.http.get(f"/v1/entries/{key_of(bad)}").status_code == 404

        assembly = good.assembly._replace(compiler=view["toolchain"]["nvrtc"], target="sm_90a")
        program = NvrtcRequest(assembly, "__global__ void f() {}", None, [], {}, [], [], {}, "")
        assert (
            load_check_of(control_request_for(compiler_of(program), program, b""))["functions"]
            == USAGE
        )
        unlinked = program._replace(extra=["--relocatable-device-code=true"])
        cubin = decode_entry(farm.post(unlinked)[1], key_of(unlinked)).outputs["cubin"]
        assert control_request_for(compiler_of(unlinked), unlinked, cubin) is None

        parent = psutil.Process(worker.process.pid)
        for process in (parent, *parent.children()):
            if "cukiln_worker.gpu.driver" in process.cmdline():
                continue
            assert not any(str(driver) in mapped.path for mapped in process.memory_maps())

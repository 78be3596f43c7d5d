"""A worker needs only the compilers that it offers."""

import pytest

import cukiln
from tests.support.kernels import signature
from tests.support.nvrtc import direct, storing
from tests.support.service import wait_until

NO_TILEIRAS = "import cukiln_compilers.tileiras.compiler as t; t.find_toolkit = lambda: None\n"
NO_NVRTC = "import cukiln_compilers.nvrtc.compiler as n; n.find_nvrtc = lambda: None\n"


def test_a_worker_with_only_nvrtc_serves_cuda_cpp(no_uploads, farm, new_client, cold):
    with farm.worker(prelude=NO_TILEIRAS) as worker:
        toolchain = farm.await_worker(worker)["toolchain"]
        assert (toolchain["frontend"], toolchain["assembler"]) == ("", "")
        client, source = new_client(farm.service.url, CUKILN_STRICT=1), storing()
        result = client.compile_nvrtc(source)
        assert (result.outcome, result.ptx) == ("compiled", direct(source)[0])
        with pytest.raises(cukiln.CacheError, match="none has this machine's tileiras"):
            client.compile(cold(), signature(), "sm_90")


def test_a_worker_with_no_compiler_says_what_to_install(farm):
    with farm.worker(prelude=NO_TILEIRAS + NO_NVRTC) as worker:
        assert wait_until(worker.process.poll, 120)
        assert "a worker needs a compiler: install" in worker.output


def test_a_compiler_that_was_missing_for_a_moment_is_offered_when_it_is_back(farm, tmp_path):
    prelude = f"""if True:
        import os, cukiln_compilers.tileiras.compiler as t
        t.find_toolkit = lambda real=t.find_toolkit: os.path.exists("{tmp_path}/back") and real()
    \n"""
    with farm.worker(prelude=prelude) as worker:
        assert farm.await_worker(worker)["toolchain"]["assembler"] == ""
        (tmp_path / "back").touch()
        wait_until(lambda: (said := worker.heartbeat(farm.queue)) and said.toolchain.frontend, 120)

"""A farm whose workers are scaled to zero, after a restart."""

import subprocess

import pytest

import cukiln
from cukiln_compilers.all_compilers import COMPILERS
from tests.support.kernels import signature
from tests.support.nvrtc import storing
from tests.support.service import CUKILN, Service


def test_hits_and_exports_need_no_worker(tmp_path, new_client, cold, monkeypatch):
    (tmp_path / "include").mkdir()
    (tmp_path / "include/cuda_fp16.hpp").write_text("#include_next <cuda_fp16.hpp>\n")
    kernel, source = cold(), storing(before="#include <cuda_fp16.h>")
    options = cukiln.NvrtcOptions("sm_90", extra=[f"-I{tmp_path}/include"])

    def compile_both(url):
        client = new_client(url, CUKILN_STRICT=1, CUKILN_CACHE_DIR="off")
        return client.compile(kernel, signature(), "sm_90"), client.compile_nvrtc(source, options)

    with Service(tmp_path / "data", "--workers", "1") as service:
        built = [(result.key, result.cubin, "hit") for result in compile_both(service.url)]
        with service.redis("queue") as queue:
            [name] = queue.keys("cukiln:toolkit-includes:*")
            includes = queue.get(name)
    with Service(tmp_path / "data", "--workers", "0") as service:
        assert [(r.key, r.cubin, r.outcome) for r in compile_both(service.url)] == built
        for compiler in COMPILERS.values():
            monkeypatch.setattr(type(compiler), "find", lambda _: None)
        assert [(r.key, r.cubin, r.outcome) for r in compile_both(service.url)] == built
        assert service.http.get(f"/v1/toolkit-includes/{name.decode()[-64:]}").content == includes
        with pytest.raises(cukiln.CacheError, match="no worker"):
            new_client(service.url).compile(cold(), signature(), "sm_90")
        export = [*CUKILN, "export", tmp_path / "bundle", "--url", service.url]
        assert "kernels  2" in subprocess.check_output(export, text=True)

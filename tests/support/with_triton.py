"""What the programs of the Triton tests share. Only their own processes can import it."""

import contextlib
import hashlib
import json
import os
import runpy
import threading
import types
from unittest import mock

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

import cukiln

SIGNATURE = {"x": "*fp32"}


def say(*values):
    print("said", json.dumps(values[0] if len(values) == 1 else values), flush=True)


def load(path):
    return runpy.run_path(str(path))["kernel"]


def build(kernel, arch=90, signature=SIGNATURE, constants=None, **options):
    source = (
        kernel if isinstance(kernel, str | ASTSource) else ASTSource(kernel, signature, constants)
    )
    return triton.compile(source, GPUTarget("cuda", arch, 32), options)


def digest(compiled):
    return hashlib.sha256(compiled.asm["cubin"]).hexdigest()


def differences(ours, theirs):
    """Text cannot carry every debug location, so the IR of the early stages is left out."""
    assert ours.asm.keys() == theirs.asm.keys()
    stock_repeats = ours.metadata.target.arch < 100 and b".ptx.o" not in theirs.asm["cubin"]
    parts = ["ptx", "cubin"] if stock_repeats else ["ptx"]
    found = [name for name in parts if ours.asm[name] != theirs.asm[name]]
    return found + ["metadata"] * (ours.metadata != theirs.metadata)


@contextlib.contextmanager
def stock():
    """Triton with no cache at all."""
    cukiln.uninstall()
    try:
        with mock.patch.dict(os.environ, TRITON_ALWAYS_COMPILE="1"):
            yield
    finally:
        cukiln.install()


def key_and_ir(source, options):
    """Gives the key that comes before the frontend, and what the frontend then makes."""
    from triton.backends.nvidia.compiler import CUDABackend

    from cukiln._boundary import Boundary
    from cukiln._settings import read_settings
    from cukiln_compilers.triton import capture, install, launch, preview
    from cukiln_compilers.triton.source import SourceQuery
    from cukiln_core.requests import key_of

    backend, cache = CUDABackend(GPUTarget("cuda", 90, 32)), Boundary(read_settings())
    parsed, toolkit = backend.parse_options(options), install.find_triton()
    imported = install.Imported(toolkit, toolkit.fingerprint())
    hooked = capture.Hooked(cache, imported, CUDABackend.add_stages)
    query = SourceQuery(cache, capture.BackEnd(hooked, backend, parsed), source)
    key = key_of(query.request(cache.select(query.selector)))
    cache.close()
    return key, str(preview.ir_of(launch.Specialization(source, backend, parsed, None, {})))


class Tensor:
    dtype = tl.float32

    def __init__(self, events):
        self._events = events

    def data_ptr(self):
        return 4096

    def zero_(self):
        self._events.append("zero")

    def clone(self):
        self._events.append("save")

    def copy_(self, _):
        self._events.append("restore")


def use_mock_gpu(events, describe_launch=lambda metadata, _: metadata.num_warps):
    """Stands in for the driver. A kernel takes as long as it has warps, or the reverse."""
    refused, sign = (
        int(os.environ.get("GPU_REFUSES", 0)),
        -1 if "GPU_PREFERS_WIDE" in os.environ else 1,
    )
    latest = threading.local()
    max_threads = int(os.environ.get("GPU_MAX_THREADS", 1024))

    def launcher(_, metadata):
        if metadata.num_warps == refused:
            raise triton.OutOfResources(refused, 0, "warps")

        def launch(*given):
            latest.warps = metadata.num_warps
            events.append(describe_launch(metadata, given))

        return launch

    def bench(call, quantiles):
        latest.warps = 0
        call()
        return [100 + sign * latest.warps for _ in quantiles]

    driver = types.SimpleNamespace(
        get_current_device=lambda: 0,
        set_current_device=lambda _: None,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
        get_benchmarker=lambda: bench,
        launcher_cls=launcher,
        utils=types.SimpleNamespace(
            get_device_properties=lambda _: {"max_shared_mem": 1 << 17},
            load_binary=lambda _name, cubin, *_: (
                1,
                hashlib.sha256(cubin).hexdigest(),
                32,
                0,
                max_threads,
            ),
            unload_module=lambda _: None,
        ),
    )
    triton.runtime.driver.set_active(driver)

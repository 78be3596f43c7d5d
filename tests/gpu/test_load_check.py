"""The load check, against a real driver."""

import asyncio
import contextlib
import struct

import pytest

from cukiln_compilers.all_compilers import compiler_of
from cukiln_compilers.cubin import is_whole_cubin
from cukiln_compilers.tileiras.assemble import assemble
from cukiln_compilers.tileiras.install import find_toolkit
from cukiln_compilers.tileiras.request import BytecodeRequest
from cukiln_core.entries import decode_entry
from cukiln_core.jobs import Lease
from cukiln_core.mode import Optimized
from cukiln_core.requests import Assembly, key_of
from cukiln_worker.build import control_request_for
from cukiln_worker.gpu.load_check import Gpus, Rejected
from tests.support.kernels import bytecode, signature
from tests.support.service import Service
from tests.worker.workers import Farm

SECTION_BYTES = 64


def assembled(request):
    return assemble(find_toolkit(), request.bytecode, request.flags).cubin


@pytest.fixture(scope="module")
def target():
    asyncio.run((gpus := Gpus()).find())
    return gpus.targets[0]


@pytest.fixture
def plain(target, cold):
    assembly = Assembly("", target, Optimized(3, True), False)
    return BytecodeRequest(assembly, bytecode(cold(), signature(symbol="kernel")), "kernel")


def check(request, cubin):
    async def make_control():
        return assembled(control_request_for(compiler_of(request), request, cubin))

    async def run():
        async with contextlib.aclosing(Gpus()) as gpus:
            await gpus.find()
            return await gpus.check(cubin, request.assembly.target, make_control)

    return asyncio.run(run())


def test_a_good_cubin_passes_and_so_does_the_control(plain):
    loaded = check(plain, cubin := assembled(plain))
    assert loaded["gpu"] and loaded["driver"] >= 13000
    assert 0 < loaded["functions"]["kernel"]["registers"] <= 255
    assert loaded["functions"]["kernel"]["shared_bytes"] >= 0
    assert (
        check(plain, assembled(control_request_for(compiler_of(plain), plain, cubin)))["functions"]
        == {}
    )


def test_a_damaged_cubin_is_stopped(plain):
    """Its layout is whole, and the content of every section is overwritten."""
    cubin = bytearray(assembled(plain))
    table, count = struct.unpack_from("<Q12xH", cubin, 40)
    for at in range(table, table + count * SECTION_BYTES, SECTION_BYTES):
        kind, offset, size = struct.unpack_from("<4xI16xQQ", cubin, at)
        if 1 <= kind <= 7:
            cubin[offset : offset + size] = b"\xff" * size
    assert is_whole_cubin(bytes(cubin))
    with pytest.raises(Rejected):
        check(plain, bytes(cubin))


def test_a_worker_records_registers_and_publishes_nothing_that_is_rejected(tmp_path, target, cold):
    with Service(tmp_path / "data", "--workers", "0") as service:
        farm = Farm(service, tmp_path, Lease())
        with farm.queue, farm.worker() as worker:
            assert target in farm.await_worker(worker)["gpus"]
            good, bad = (
                farm.request(bytecode(cold(), signature(symbol="kernel")), target) for _ in range(2)
            )
            entry = decode_entry(farm.post(good)[1], key_of(good))
            assert entry.load_check["functions"]["kernel"]["registers"] > 0
            with farm.switch("foreign"):
                assert "driver rejected the cubin" in farm.post(bad)[0]["failure"]["log"]
            assert service.http.get(f"/v1/entries/{key_of(bad)}").status_code == 404

import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from cukiln_core.entries import CachedResult
from cukiln_core.jobs import entry_name
from cukiln_core.requests import key_of
from examples import EXAMPLES
from tests.support.kernels import filling, load, signature, stock
from tests.support.programs import ROOT
from tests.support.requests import last_line, source_request, toolchain_of

pytestmark = pytest.mark.quick


def test_64_requests_for_one_cold_kernel_make_one_assembler_run(online, new_client):
    example = EXAMPLES["flash_attention"]
    kernel, chosen = example.kernel.replace_hints(occupancy=3), example.signature()
    clients, together = [new_client() for _ in range(64)], threading.Barrier(64)

    def request(client):
        together.wait()
        return client.compile(kernel, chosen, "sm_90")

    with online.expect_runs(frontend=1, assembler=1), ThreadPoolExecutor(64) as pool:
        results = list(pool.map(request, clients))
    outcomes = Counter(result.outcome for result in results)
    assert (outcomes["compiled"], outcomes["joined"] + outcomes["hit"]) == (1, 63)
    assert outcomes["joined"] > 0
    assert {result.cubin for result in results} == {stock(kernel, chosen, root=ROOT)}


def test_many_sources_of_one_bytecode_make_one_assembler_run(online, client, tmp_path):
    import cukiln

    source, no_lines = filling().rstrip(), cukiln.CompileOptions().debug_info("none")
    kernels = [load(tmp_path / f"k{n}.py", f"{source}  # {n}\n").kernel for n in range(24)]
    with online.expect_runs(frontend=24, assembler=1), ThreadPoolExecutor(24) as pool:
        results = list(
            pool.map(lambda k: client.compile(k, signature(), "sm_90", no_lines), kernels)
        )
    assert (len({r.key for r in results}), len({r.cubin for r in results})) == (24, 1)


def test_the_job_goes_on_when_its_only_client_leaves(service, cold):
    from tests.support.service import wait_until

    request = source_request(cold(), toolchain=toolchain_of(service))
    with service.expect_runs(frontend=1, assembler=1):
        with httpx.stream("POST", f"{service.url}/v1/compile/source", json=request.to_json()):
            pass
        wait_until(lambda: service.http.get(f"/v1/entries/{key_of(request)}").status_code == 200)


def test_a_damaged_or_evicted_cubin_is_built_again(service, cold):
    for spoil in (lambda r, name: r.setrange(name, 300, "?!"), lambda r, name: r.delete(name)):
        request = source_request(cold(), toolchain=toolchain_of(service))

        def compile_it(request=request):
            line, rest = last_line(service.http.post("/v1/compile/source", json=request.to_json()))
            return line["outcome"], CachedResult.from_bytes(rest, key_of(request)).final

        _, first = compile_it()
        service.stored_file(first.key).unlink()
        with service.redis() as cache:
            spoil(cache, entry_name(first.key))
        with service.expect_runs(frontend=0, assembler=1):
            outcome, second = compile_it()
        assert (outcome, second.main_output) == ("compiled", first.main_output)

import json
import sys
import uuid

import pytest

import cukiln
from tests.support.kernels import signature
from tests.support.requests import last_line, source_request, toolchain_of
from tests.support.runs import command, output_of

SOURCE = """
import cuda.tile as ct

TILE = 64

def swizzle(index):
    return index + {salt}

@ct.kernel
def {name}(out):
    ct.store(out, (swizzle(ct.bid(0)),), ct.full((TILE,), 1.5, ct.float32))

kernel = {name}
"""


@pytest.fixture
def name():
    return f"fill_{uuid.uuid4().hex}"


@pytest.fixture
def source(name):
    return SOURCE.format(name=name, salt=uuid.uuid4().int % 10**9)


def reasons(service, name):
    misses = service.http.get("/v1/misses", params={"kernel": name}).json()["misses"]
    return [miss["reason"] for miss in reversed(misses)]


@pytest.mark.parametrize(
    ("edit", "changes", "reason"),
    [
        (("index + ", "index - "), {}, "helper `swizzle` changed"),
        (("1.5", "2.5"), {}, "the kernel changed"),
        (("TILE = 64", "TILE = 128"), {}, "constant `TILE` 64 → 128"),
        (("ct.kernel", "ct.kernel(occupancy=2)"), {}, "the kernel changed; the hints changed"),
        (
            ("TILE = 64", "\nTILE = 64"),
            {},
            "only line numbers moved; `CUTILE_JIT_DEBUG=none` would have hit",
        ),
        (("", ""), {"arch": "sm_100"}, "target sm_90 → sm_100"),
        (
            ("", ""),
            {"options": cukiln.CompileOptions().debug_info("full")},
            "mode O3+line → debug",
        ),
    ],
)
def test_each_kind_of_miss_gets_its_reason(
    online, new_client, write, name, source, edit, changes, reason
):
    client = new_client()
    client.compile(write(source).kernel, signature(), "sm_90")
    client.compile(write(source.replace(*edit)).kernel, signature(), **{"arch": "sm_90"} | changes)
    first, second = reasons(online, name)
    assert (first, set(second.split("; "))) == ("first seen", set(reason.split("; ")))


def test_an_evicted_entry_is_named(service, write, name, source):
    from cukiln_core.requests import key_of

    request = source_request(write(source).kernel, toolchain=toolchain_of(service))
    for _ in range(2):
        last_line(service.http.post("/v1/compile/source", json=request.to_json()))
        [(cubin,)] = service.sql("SELECT bytecode_key FROM requests WHERE key = ?", key_of(request))
        service.evict(cubin)
    assert reasons(service, name) == ["first seen", "evicted"]


def test_a_changing_constant_argument_is_flagged(online, new_client, write, name, source):
    from cuda.tile.compilation import ConstantConstraint, KernelSignature

    edited = source.replace("(out):", "(out, STEP: ct.Constant[int]):").replace("1.5", "STEP")
    kernel, client, plain = write(edited).kernel, new_client(CUKILN_JOB=name), signature()
    for step in range(6):
        parameters = [*plain.parameters, ConstantConstraint(step)]
        result = client.compile(
            kernel, KernelSignature(parameters, plain.calling_convention), "sm_90"
        )
    said = output_of("why", "--job", name)
    assert f"{name}: constant `STEP` 4 → 5" in said
    assert f"{name} was compiled 5 more times for the changing constant `STEP`" in said
    assert output_of("why", name) == said
    [miss] = json.loads(output_of("why", result.key, "--json"))["misses"]
    assert (miss["kind"], miss["job"]) == ("constant", name)


def test_the_summary_calls_a_nameless_kernel_by_its_key(online, write, source):
    program = (
        "import cukiln; from tests.support.kernels import *\n"
        f"made = bytecode(load({write(source).__file__!r}).kernel)\n"
        "print(cukiln.Client().compile_tileir(made, 'sm_90').key)"
    )
    ran = command("run", "--", sys.executable, "-c", program)
    assert ran.returncode == 0, ran.stderr
    assert f" s  {ran.stdout[:12]} missed: first seen\n" in ran.stderr


def test_the_summary_of_run_gives_the_reason(online, write, name, source):
    program = (
        f"from tests.support.kernels import *; export(load({write(source).__file__!r}).kernel)"
    )
    ran = command("run", "--", sys.executable, "-c", program)
    assert ran.returncode == 0, ran.stderr
    first, _its_seconds, cause, link = ran.stderr.splitlines()
    assert first == "cuKiln: 1 kernel: 1 compiled"
    assert cause.endswith(f" s  {name} missed: first seen")
    assert link.startswith(f"  {online.url}/#/runs/")

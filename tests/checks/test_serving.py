"""Checked kernels through the cache, and that no path serves one unchecked."""

import hashlib

import cuda.tile as ct
import pytest

import cukiln
from tests.support import programs
from tests.support.checking import SIGNATURE, source
from tests.support.kernels import export, launch_compile, new_number

ASSERT = b"cuKiln: kernel: A, axis 0"


@pytest.fixture
def fresh(write):
    def make(decorator="@cukiln.checked", extra=""):
        body = f"i = at(0)\nfor k in range(n):\n    touch(A, i + k, {new_number()}{extra})"
        return write(source(body, decorator))

    return make


def test_a_worker_checks_and_a_hit_brings_the_findings(online, new_client, fresh):
    module = fresh()
    with online.expect_runs(frontend=1, assembler=1):
        results = [new_client().compile(module.kernel, SIGNATURE, "sm_90") for _ in "12"]
    assert [(r.route, r.outcome) for r in results] == [("source", "compiled"), ("source", "hit")]
    assert results[1].checks == cukiln.explain(module.kernel, SIGNATURE)
    assert {row.file for row in results[1].checks.axes} == {module.__file__}
    assert ASSERT in results[1].cubin


def test_a_bounded_view_takes_the_source_route_to_the_local_frontends_cubin(client, write):
    body = (
        "v = cukiln.bounded(A, (4, 8))\nfor i in v.tiles(0):\n    v.store((i, 0), v.load((i, 0)))"
    )
    kernel = write(source(body, "@cukiln.checked")).kernel
    result = client.compile(kernel, SIGNATURE, "sm_90")
    assert (result.route, result.cubin) == ("source", export(kernel, SIGNATURE))


def test_policy_preconditions_and_version_are_in_the_key(client, write):
    module = write(source("touch(A, 0, 0)"))
    plain = module.kernel
    kernels = [
        plain,
        cukiln.checked(plain),
        cukiln.checked(plain, deny_in_kernel_checks=True),
        cukiln.checked(plain, requires=lambda n: n > 0),
        cukiln.checked(plain, requires=lambda n: n > 1),
    ]
    results = [client.compile(kernel, SIGNATURE, "sm_90") for kernel in kernels]
    assert len({result.key for result in results}) == len(kernels)
    assert (results[0].checks, ASSERT in results[0].cubin) == (None, False)

    with_newer_checks = f"""
        import cukiln_core.toolchains
        cukiln_core.toolchains.CHECKS_VERSION += 1
        from tests.support.checking import SIGNATURE
        kernel = cukiln.checked(load({module.__file__!r}).kernel)
        report(cukiln.Client().compile(kernel, SIGNATURE, "sm_90"))
    """
    [newer] = programs.reports(programs.fork(with_newer_checks))
    assert newer["reason"] == "no worker has this frontend"
    assert newer["cubin"] == hashlib.sha256(results[1].cubin).hexdigest()


@pytest.mark.parametrize("where", ["server", "bytecode route", "fallback", "never", "uninstalled"])
def test_no_path_serves_a_checked_kernel_unchecked(request, fresh, where, warnings_of):
    if where in ("server", "bytecode route"):
        request.getfixturevalue("online")
    if where != "never":
        cukiln.install()
    kernel = fresh(extra=" + ct.static_eval(hash(0))" if where == "bytecode route" else "").kernel
    if where == "uninstalled":
        cukiln.uninstall()
    assert ASSERT in launch_compile(kernel, SIGNATURE)[0]
    assert ASSERT in launch_compile(kernel.replace_hints(occupancy=2), SIGNATURE)[0]
    assert ASSERT in launch_compile(ct.kernel(kernel._pyfunc), SIGNATURE)[0]
    assert ASSERT in export(kernel, SIGNATURE)
    assert ASSERT in export(kernel, SIGNATURE, output_format="tileir_bytecode")
    assert ASSERT not in export(fresh(decorator="").kernel, SIGNATURE)
    assert len(warnings_of()) == (where == "fallback")


def test_a_refusal_on_a_worker_is_raised_as_the_clients_own(client, fresh):
    module = fresh("@cukiln.checked(deny_in_kernel_checks=True)")
    with pytest.raises(cukiln.BoundsError, match="deny_in_kernel_checks") as raised:
        client.compile(module.kernel, SIGNATURE, "sm_90")
    assert module.__file__ in str(raised.value)


def test_on_an_unknown_cuda_tile_checking_is_an_error(fresh, monkeypatch):
    plain = fresh(decorator="").kernel
    monkeypatch.setattr(ct, "__version__", "99.0.0")
    monkeypatch.setenv("CUKILN_CHECKS", "1")
    for attempt in (
        lambda: cukiln.checked(plain),
        lambda: cukiln.launch(0, (1,), plain, ()),
        lambda: cukiln.explain(plain, SIGNATURE),
        cukiln.install,
    ):
        with pytest.raises(cukiln.CacheError, match="unknown cuda-tile"):
            attempt()


def test_the_variables_and_the_counts_in_separate_processes(online, fresh, new_cache):
    path = fresh(decorator="").__file__
    start = f"from tests.support.checking import SIGNATURE\nkernel = load({path!r}).kernel\n"
    by_client = start + "report(cukiln.Client().compile(kernel, SIGNATURE, 'sm_90'))"
    by_launcher = start + (
        "cukiln.install()\n"
        "print(json.dumps(hashlib.sha256(launch_compile(kernel, SIGNATURE)[0]).hexdigest()))"
    )
    cases = {
        "2 discharged, 1 hoisted, 0 in place": {},
        "2 discharged, 0 hoisted, 1 in place": {"CUTILE_JIT_DEBUG": "full"},
        "2 discharged, 0 hoisted, 1 in place,": {"CUTILE_DISABLE_CHECK_HOISTING": 1},
        "0 discharged, 0 hoisted, 3 in place": {"CUTILE_FORCE_DEVICE_CHECKS": 1},
    }
    for counts, variables in cases.items():
        # Forcing gives the bytecode that turning hoisting off gave.
        with online.expect_runs(1, assembler="CUTILE_FORCE_DEVICE_CHECKS" not in variables):
            [launched], [compiled] = (
                programs.reports(
                    programs.fork(code, CUKILN_CHECKS=1, CUKILN_CACHE_DIR=new_cache(), **variables)
                )
                for code in (by_launcher, by_client)
            )
        assert (compiled["outcome"], compiled["cubin"]) == ("hit", launched)
        assert compiled["checks"].startswith(f"kernel: {counts}")

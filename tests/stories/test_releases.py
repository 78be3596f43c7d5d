"""Two real cuda-tile releases and two real tileiras releases, side by side on one farm."""

import contextlib
import json
import os
import re
import subprocess
import uuid

import cuda.tile as ct
import pytest

import cukiln
from cukiln_compilers.cutile.adapter.versions import SUPPORTED
from tests.support import assemblers, programs
from tests.support.environments import environment_with
from tests.support.kernels import HEADER, filling, signature
from tests.support.network import Relay
from tests.support.releases import (
    OLDER_CUDA_TILE,
    OLDER_TILEIRAS,
    older_cuda_tile,
    older_tileiras,
    path_with,
)
from tests.support.service import CUKILN, Service, wait_until

UNSENDABLE = "7 + ct.static_eval(hash(0))"
# Not `export`, whose `debug_info` the older release does not take.
STOCK = """
import io
def exported(kernel):
    file = io.BytesIO()
    compilation.export_kernel(kernel, [signature()], file, gpu_code="sm_90", output_format="cubin")
    return hashlib.sha256(file.getvalue()).hexdigest()

def stock(kernel):
    with remapped_names():
        return exported(kernel)
"""


@pytest.fixture(scope="module")
def paths():
    """The PYTHONPATH for each pair of a frontend and an assembler."""
    frontend, assembler = older_cuda_tile(), older_tileiras()
    return {
        "old": path_with(frontend, assembler),
        "new": path_with(),
        "old frontend": path_with(frontend),
        "old assembler": path_with(assembler),
    }


@contextlib.contextmanager
def worker_of(service, path):
    cache, queue = re.findall(r"unix://\S+", service.output)[:2]
    flags = ["--redis-cache-url", cache, "--redis-queue-url", queue, "--slots", "1"]
    environment = programs.environment(PYTHONPATH=path)
    with subprocess.Popen([*CUKILN, "worker", *flags], env=environment) as worker:
        try:
            yield worker
        finally:
            worker.terminate()


def await_workers(service, *workers):
    def have_joined():
        assert all(worker.poll() is None for worker in workers)
        return len(service.stats()["workers"]) == len(workers)

    wait_until(have_joined, 120)


@pytest.fixture(scope="module")
def farm(tmp_path_factory, paths):
    with (
        Service(tmp_path_factory.mktemp("farm"), "--workers", "0") as service,
        worker_of(service, paths["old"]) as old,
        worker_of(service, paths["new"]) as new,
    ):
        await_workers(service, old, new)
        yield service


def on_farm(farm, path, code, **variables):
    process = programs.start(
        STOCK + code, PYTHONPATH=path, CUKILN_URL=farm.url, CUKILN_STRICT=1, **variables
    )
    return programs.reports(process)


def test_each_worker_offers_its_own_releases(farm):
    toolchains = [worker["toolchain"] for worker in farm.stats()["workers"]]
    by_frontend = {toolchain["frontend"]: toolchain for toolchain in toolchains}
    assert by_frontend.keys() == SUPPORTED.keys()
    old, new = by_frontend[OLDER_CUDA_TILE], by_frontend[ct.__version__]
    assert OLDER_TILEIRAS in old["assembler_version"]
    assert OLDER_TILEIRAS not in new["assembler_version"]
    assert (old["bytecode_version"], old["checks_version"]) == ("13.4", 0)


def test_a_miss_names_both_assembler_releases(farm, paths, write):
    name = f"fill_{uuid.uuid4().hex}"
    source = filling().replace("def kernel", f"def {name}") + f"\nkernel = {name}\n"
    code = programs.compiling(write(source).__file__)
    for release in ("old", "new"):
        on_farm(farm, paths[release], code)
    reason = farm.http.get("/v1/misses", params={"kernel": name}).json()["misses"][0]["reason"]
    assert re.fullmatch(
        rf"assembler {OLDER_TILEIRAS} → 13\.\d+\.\d+; cuda-tile 1\.8\.1 → 1\.9\.0(; .*)?", reason
    )


def test_each_client_gets_its_own_releases_stock_cubin(farm, paths, write):
    files = [write(filling()).__file__, write(filling(UNSENDABLE)).__file__]
    code = f"""
for kernel in [load(file).kernel for file in {files}]:
    report(cukiln.Client().compile(kernel, signature(), "sm_90"))
    print(json.dumps(stock(kernel)))
"""
    plain = {}
    for name, path in paths.items():
        plain[name], plain_stock, unsendable, unsendable_stock = on_farm(farm, path, code)
        assert (plain[name]["cubin"], unsendable["cubin"]) == (plain_stock, unsendable_stock)
        assert unsendable["route"] == "bytecode"
    assert plain["old"]["cubin"] != plain["new"]["cubin"]
    assert plain["old"]["route"] == plain["new"]["route"] == "source"
    for mixed in ("old frontend", "old assembler"):
        assert plain[mixed]["reason"] == "no worker has this frontend"


SCOPES = """
SCALE, STEP, shadowed = 3, 2, object()

def helper(tile, by=2):
    return tile * by + STEP

@ct.kernel
def kernel(x):
    shadowed = ct.load(x, (ct.bid(0),), (16,))
    def inner(tile, scale=SCALE):
        STEP = 5
        return helper(tile) * scale + STEP + shadowed
    for offset in ct.static_iter(range(2)):
        ct.store(x, (offset * STEP,), (lambda SCALE: inner(SCALE))(shadowed))
"""


def test_the_older_frontend_is_sent_the_names_that_it_reads(farm, paths, write):
    files = [write(HEADER + SCOPES).__file__]
    code = f"""
for scale in (3, 4):
    module = load(*{files})
    module.SCALE = scale
    report(cukiln.Client().compile(module.kernel, signature(), "sm_90"))
    print(json.dumps(stock(module.kernel)))
"""
    first, first_stock, second, second_stock = on_farm(farm, paths["old"], code)
    assert first["route"] == second["route"] == "source"
    assert first["cubin"] == first_stock != second_stock == second["cubin"]


def test_the_older_release_is_hooked_and_keeps_its_debug_build(farm, paths, write):
    code = f"""
kernel = load({write(filling()).__file__!r}).kernel
cukiln.install()
launched = hashlib.sha256(launch_compile(kernel)[0]).hexdigest()
imported = "cuda.tile._compile" in sys.modules
hooked = exported(kernel)
cukiln.uninstall()
print(json.dumps([imported, launched == hooked == stock(kernel)]))
"""
    with farm.expect_runs(frontend=1, assembler=1):
        said = on_farm(farm, paths["old"], code, EXPERIMENTAL_CUDA_TILE_DEBUG_BUILD=1)
    assert said == [[False, True]]


def test_the_older_release_can_leave_line_info_out(farm, paths, write):
    files = [write(filling(value)).__file__ for value in (7, UNSENDABLE)]
    code = f"""
for file in {files}:
    result = cukiln.Client().compile(load(file).kernel, signature(), "sm_90")
    print(json.dumps([result.route, b".debug_line" in result.cubin, b"kernels.py" in result.cubin]))
"""
    said = on_farm(farm, paths["old"], code, CUTILE_JIT_DEBUG="none")
    assert said == [["source", False, False], ["bytecode", False, False]]


def test_the_older_release_refuses_to_check_and_serves_nothing_unchecked(farm, paths, write):
    code = f"""
kernel = load({write(filling()).__file__!r}).kernel
del os.environ["CUKILN_STRICT"]
cukiln.install()
for attempt in (
    lambda: cukiln.checked(kernel),
    lambda: cukiln.explain(kernel, signature()),
    lambda: cukiln.Client().compile(kernel, signature(), "sm_90"),
    lambda: launch_compile(kernel),
    lambda: exported(kernel),
):
    try:
        attempt()
    except cukiln.ConfigurationError as error:
        print(json.dumps(str(error).partition(":")[0]))
"""
    with farm.expect_runs(frontend=0, assembler=0):
        said = on_farm(farm, paths["old"], code, CUKILN_CHECKS=1)
    assert said == [f"bounds checks need cuda-tile 1.9.0, and this is {OLDER_CUDA_TILE}"] * 5


def test_with_no_worker_that_fits_the_answer_is_immediate(
    farm, new_client, cold, tmp_path, no_uploads
):
    third = assemblers.wrapper(tmp_path / "a-third-tileiras", ":")
    with Relay(farm.port) as relay:
        client = new_client(relay.url, CUKILN_STRICT=1, CUTILE_TILEIRAS_PATH=third)
        with pytest.raises(cukiln.CacheError, match="none has this machine's tileiras"):
            client.compile(cold(), signature(), "sm_90")
        # It asks once for an upload, and then whether a worker is on its way.
        asked = [path.split("/")[2].partition("?")[0] for path in relay.paths()]
        assert [what for what in asked if what != "prefetch"] == [
            *("toolchains", "toolchains"),
            *("entries", "compile", "toolchains"),
        ]


def test_a_rolling_upgrade_loses_no_request(paths, write, tmp_path, monkeypatch):
    """The client has no tileiras, so nothing but the farm can give it a cubin."""
    files = [write(filling()).__file__ for _ in range(5)]
    python = environment_with(tmp_path / "bare", "cukiln", "cukiln_compilers", "cukiln_core")
    upgrading = tmp_path / "upgrading"
    code = f"""
import time
from cukiln_compilers.tileiras.install import find_toolkit
assert find_toolkit() is None
client = cukiln.Client()
for file in {files}:
    report(client.compile(load(file).kernel, signature(), "sm_90"))
    while not os.path.exists({str(upgrading)!r}):
        time.sleep(0.01)
"""
    with contextlib.ExitStack() as parts:
        service = parts.enter_context(Service(tmp_path / "farm", "--workers", "0"))
        old = parts.enter_context(worker_of(service, paths["old"]))
        await_workers(service, old)
        monkeypatch.delenv("CUDA_HOME", raising=False)
        bare = {"PYTHONPATH": paths["old frontend"], "PATH": os.defpath, "PYTHONUNBUFFERED": 1}
        client = parts.enter_context(programs.start(code, python, CUKILN_URL=service.url, **bare))
        parts.callback(client.kill)
        lines = [client.stdout.readline()]

        await_workers(service, old, parts.enter_context(worker_of(service, paths["new"])))
        upgrading.touch()
        lines.append(client.stdout.readline())
        old.terminate()  # as the third request goes out
        lines += client.stdout
        assert (client.wait(), old.wait(30)) == (0, 0), client.stderr.read()

    code = f"{STOCK}print(json.dumps([stock(load(file).kernel) for file in {files}]))"
    running = [programs.start(code, PYTHONPATH=paths[name]) for name in ("old", "old frontend")]
    [before], [after] = map(programs.reports, running)
    cubins = [json.loads(line)["cubin"] for line in lines]
    assert (cubins[0], cubins[-1]) == (before[0], after[-1])
    assert all(cubin in stock for cubin, *stock in zip(cubins, before, after, strict=True))

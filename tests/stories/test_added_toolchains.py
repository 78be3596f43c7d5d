"""A worker gets a tileiras that it did not start with: on demand, or by hand."""

import os
import shutil
import sys
import time

import pytest

from cukiln_compilers.nvrtc.compiler import NVRTC
from cukiln_compilers.packages import packages_of
from cukiln_compilers.tileiras.install import PACKAGES, toolkit_in
from cukiln_compilers.toolkit import WHEEL_ROOT
from cukiln_compilers.triton.install import ASSEMBLERS, LIBDEVICE
from cukiln_core.jobs import INSTALLS_HASH
from tests.support.network import Relay
from tests.support.projects import checkout, outcome, run, run_stock
from tests.support.releases import (
    OLDER_TILEIRAS,
    older_tileiras,
    older_tileiras_wheels,
    path_with,
    triton,
    triton_wheels,
)
from tests.support.runs import command
from tests.support.service import Service, wait_until

OLDER = dict.fromkeys(PACKAGES, OLDER_TILEIRAS)
ONE_TRITON_KERNEL = """
import sys, triton, triton.language as tl
from triton.backends.compiler import GPUTarget
@triton.jit
def kernel(x, V: tl.constexpr):
    tl.store(x, V)
signature, constants = {"x": "*i32", "V": "constexpr"}, {"V": int(sys.argv[1])}
triton.compile(triton.compiler.ASTSource(kernel, signature, constants), GPUTarget("cuda", 90, 32))
"""


@pytest.fixture(autouse=True)
def _own_index(monkeypatch):
    monkeypatch.delenv("CUKILN_INSTALL_TOOLCHAINS")
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(older_tileiras_wheels()))


@pytest.fixture(scope="module")
def older():
    older_tileiras_wheels(), triton_wheels(), triton()  # before pip's index is turned off
    return older_tileiras()


@pytest.fixture
def start(older, tmp_path, monkeypatch):
    def start(*flags):
        service = Service(tmp_path / "data", "--workers", "1", *flags)
        monkeypatch.setenv("CUKILN_URL", service.url)
        monkeypatch.setenv("CUKILN_DATA_DIR", str(service.data_dir))
        return service

    return start


def offered(service):
    return [each["assembler"] for each in service.http.get("/v1/toolchains").json()["offered"]]


def ask_to_install(service, identity, packages=OLDER, stage="assembler"):
    body = {"stage": stage, "identity": identity, "packages": packages}
    return service.http.post("/v1/installs", json=body)


def failure_of(service, *wanted):
    return wait_until(lambda: ask_to_install(service, *wanted).json()["detail"], 120)


def test_a_clients_tileiras_is_installed_while_the_client_goes_on(
    start, older, tmp_path, new_cache, no_uploads
):
    first, second = checkout(tmp_path / "first"), checkout(tmp_path / "second")
    with start() as service:
        [own] = offered(service)
        assert "will install" in command("doctor", PYTHONPATH=path_with(older)).stdout
        ran = run(older, first)
        assert (outcome(ran), ran.stdout) == ("1 fallback", run_stock(older, first).stdout)
        assert "one is installing it" in ran.stderr

        with service.expect_runs(frontend=1, assembler=1):
            ran = run(older, second, flags=["--strict"])
        assert (outcome(ran), ran.stdout) == ("1 compiled", run_stock(older, second).stdout)
        assert ran.stdout != run_stock(second).stdout
        assert service.output.count("installing nvidia") == 1
        assert (
            f"on demand  nvidia-cuda-nvcc=={OLDER_TILEIRAS}" in command("toolchain", "list").stdout
        )
        assert service.http.get("/v1/toolchains").json()["chosen"]["assembler"] == own
        assert [worker["slots"] for worker in service.stats()["workers"]] == [1]
    with start() as service:
        assert len(offered(service)) == 2
        assert outcome(run(older, second, CUKILN_CACHE_DIR=new_cache())) == "1 hit"


def test_a_client_that_uploads_asks_for_an_install_though_none_was_on_offer_at_first(
    start, older, tmp_path
):
    with Relay(0) as relay:
        with start("--install-toolchains=off") as service:
            relay.upstream = ("127.0.0.1", int(service.port))
            assert (
                outcome(run(older, checkout(tmp_path / "first"), CUKILN_URL=relay.url))
                == "1 compiled"
            )
        with start() as service:
            relay.upstream = ("127.0.0.1", int(service.port))
            ran = run(older, checkout(tmp_path / "second"), CUKILN_URL=relay.url)
            assert (outcome(ran), "no worker" in ran.stderr) == ("1 compiled", False)
            wait_until(lambda: "installing nvidia" in service.output)


def test_what_cannot_be_installed_is_reported_once_and_never_served(
    start, older, tmp_path, no_uploads
):
    edited = shutil.copytree(older, tmp_path / "edited")
    with (edited / WHEEL_ROOT / "nvvm/libdevice/libdevice.10.bc").open("ab") as file:
        file.write(bytes(4))
    source, identity = (
        checkout(tmp_path / "project"),
        toolkit_in(f"{older}/{WHEEL_ROOT}").identity(),
    )
    with start("--toolchain-mb", "100") as service:
        for _ in range(2):
            ran = run(edited, source, flags=["--strict"])
            assert "installing it failed: the published files are not the same" in ran.stderr
        doctor = command("doctor", PYTHONPATH=edited)
        assert (doctor.returncode, "installing it failed" in doctor.stdout) == (1, True)
        assert "not the same" in failure_of(service, "0" * 64)
        assert service.output.count("installing nvidia") == 1
        assert "No matching distribution" in failure_of(
            service, identity, OLDER | {PACKAGES[0]: "9.9"}
        )
        assert "--toolchain-mb is 100" in failure_of(service, identity)
        for packages, stage in (
            ({"pip": "1"}, "assembler"),
            (OLDER, "frontend"),
            ({}, "assembler"),
        ):
            assert ask_to_install(service, identity, packages, stage).status_code == 422
        assert ask_to_install(service, identity, {PACKAGES[0]: "1 --pre"}).status_code == 422
        assert len(offered(service)) == 1
        assert [path.name for path in (service.data_dir / "toolchains").iterdir()] == ["lock"]


def test_with_tokens_it_is_off_and_the_doctors_advice_works(start, older, tmp_path, monkeypatch):
    monkeypatch.setenv("CUKILN_DATA_DIR", str(tmp_path / "data"))
    token = command("token", "create", "ci").stdout.strip()
    monkeypatch.setenv("CUKILN_TOKEN", token)
    source = checkout(tmp_path / "project")
    with start("--require-tokens") as service:
        service.http.headers["Authorization"] = f"Bearer {token}"
        assert "none has this machine's tileiras\n" in run(older, source, flags=["--strict"]).stderr
        advice = command("doctor", PYTHONPATH=path_with(older)).stdout
        assert command(*advice.split("machine: cukiln ")[1].split(";")[0].split()).returncode == 0
        wait_until(lambda: len(offered(service)) == 2)
        assert outcome(run(older, source, flags=["--strict"])) == "1 compiled"

        assert "Nothing is added" in command("toolchain", "remove", OLDER_TILEIRAS).stdout
        wait_until(lambda: len(offered(service)) == 1)
        assert outcome(run(source, flags=["--strict"])) == "1 compiled"


def test_a_version_and_a_folder_give_the_same_toolchain_with_no_server(
    older, tmp_path, monkeypatch
):
    monkeypatch.setenv("CUKILN_DATA_DIR", str(tmp_path))
    name = toolkit_in(f"{older}/{WHEEL_ROOT}").identity()[:12]
    for what in (OLDER_TILEIRAS, OLDER_TILEIRAS.rpartition(".")[0], older, older / WHEEL_ROOT):
        [_, row] = command("toolchain", "add", what).stdout.splitlines()
        assert row.split()[:2] == [name, "tileiras"] and "by hand" in row
    for words, status, said in (
        (("add", "requests==1"), 2, "is not a folder, a version"),
        (("add", tmp_path), 2, "has no bin/tileiras"),
        (("add", "9.9.9"), 1, "No matching distribution"),
        (("remove", "13"), 2, "nothing is added as 13"),
    ):
        ran = command("toolchain", *words)
        assert (ran.returncode, said in ran.stderr) == (status, True), ran.stderr
    assert "Nothing is added" in command("toolchain", "remove", name).stdout


def test_the_least_recently_used_on_demand_goes_and_never_one_added_by_hand(tmp_path):
    from cukiln_worker.toolchains.folder import ToolchainFolder

    folder = ToolchainFolder(tmp_path / "kept")

    def add(name, max_bytes):
        (program := tmp_path / name / "bin/tileiras").parent.mkdir(parents=True)
        program.write_bytes(name.encode().ljust(10_000))
        program.chmod(0o755)
        with folder.staging() as staging:
            folder.add(staging, "assembler", tmp_path / name, name, max_bytes)
        time.sleep(0.02)  # before Linux 6.13, a file's times move in ticks

    for name, max_bytes in (("by hand", None), ("used", 25_000), ("idle", 25_000)):
        add(name, max_bytes)
    next(added for added in folder.all() if added.origin == "used").mark_used()
    (next(added.root for added in folder.all() if added.origin == "idle") / "x").symlink_to("x")
    add("new", 25_000)
    assert {added.origin for added in folder.all()} == {"by hand", "used", "new"}


def test_an_nvrtc_from_wheels_names_the_packages_that_give_its_headers():
    packages = packages_of(NVRTC.find(), NVRTC.packages)
    assert {"nvidia-cuda-nvrtc", "nvidia-cuda-runtime"} <= packages.keys()
    assert packages_of(NVRTC.find(), NVRTC.packages[:1]) is None


def test_a_client_may_take_the_servers_assembler_and_keeps_its_own_for_an_outage(
    online, older, tmp_path, monkeypatch
):
    monkeypatch.setenv("CUKILN_ASSEMBLER", "server")
    first, second = checkout(tmp_path / "first"), checkout(tmp_path / "second")
    with Relay(online.port) as relay:
        ran = run(older, first, CUKILN_URL=relay.url, CUKILN_STRICT=0)
        assert (outcome(ran), ran.stdout) == ("1 compiled", run_stock(first).stdout)
        relay.fault = "refuse"
        ran = run(older, second, CUKILN_URL=relay.url, CUKILN_STRICT=0)
        assert (outcome(ran), ran.stdout) == ("1 fallback", run_stock(older, second).stdout)


def test_a_damaged_toolchain_is_named_and_installed_again(start, older, tmp_path, no_uploads):
    identity = toolkit_in(f"{older}/{WHEEL_ROOT}").identity()
    with start() as service:
        root = service.data_dir / "toolchains" / identity
        damages = (
            lambda: None,
            lambda: os.truncate(root / "bin/tileiras", 1000),
            lambda: (root / "bin/ptxas").chmod(0o644),
            lambda: (root / "nvvm/libdevice/libdevice.10.bc").unlink(),
        )
        for installs, damage in enumerate(damages, 1):
            damage()
            wait_until(lambda: identity not in offered(service))
            ran = run(older, checkout(tmp_path / str(installs)), flags=["--strict"])
            assert outcome(ran) == "1 compiled"
            assert service.output.count("installing nvidia") == installs
            assert service.output.count("is damaged") == installs - 1
            assert len(offered(service)) == 2


def test_adding_again_repairs_and_a_lost_description_loses_nothing(older, tmp_path, monkeypatch):
    monkeypatch.setenv("CUKILN_DATA_DIR", str(tmp_path))
    command("toolchain", "add", older).check_returncode()
    [root] = (tmp_path / "toolchains").glob("?" * 64)
    (root / "added.json").write_bytes(b"")
    assert root.name[:12] in command("toolchain", "list").stdout
    os.truncate(root / "bin/ptxas", 1000)
    assert "(damaged)" in command("toolchain", "list").stdout
    command("toolchain", "add", older).check_returncode()
    assert "damaged" not in command("toolchain", "list").stdout
    assert toolkit_in(str(root)).identity() == root.name


def test_a_triton_that_this_python_cannot_import_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("CUKILN_DATA_DIR", str(tmp_path / "data"))
    package = tmp_path / "venv/lib/python3.9/site-packages/triton"
    for name in ("_C/libtriton.so", *ASSEMBLERS, LIBDEVICE):
        (package / name).parent.mkdir(parents=True, exist_ok=True)
        (package / name).touch()
    refusal = "raise ImportError('compiled for Python 3.9')"
    (package / "__init__.py").write_text(f"__version__ = '3.6.0'\n{refusal}\n")
    ran = command("toolchain", "add", tmp_path / "venv")
    assert (ran.returncode, "compiled for Python 3.9" in ran.stderr) == (2, True), ran.stderr
    assert "Nothing is added" in command("toolchain", "list").stdout


def test_an_evicted_triton_comes_back_for_machines_that_each_compile_one_kernel(
    start, tmp_path, monkeypatch, new_cache, no_uploads
):
    monkeypatch.setenv("PIP_FIND_LINKS", str(triton_wheels()))
    (program := tmp_path / "program.py").write_text(ONE_TRITON_KERNEL)

    def compile_on_a_new_machine(value, *flags):
        return command(
            *("run", *flags, "--", sys.executable, program, str(value)),
            PYTHONPATH=path_with(triton()),
            CUKILN_FRONTENDS="triton",
            CUKILN_CACHE_DIR=new_cache(),
            TRITON_CACHE_DIR=tmp_path / str(value),
        )

    with start() as service:
        before = len(offered(service))
        for value, flags in enumerate((["--strict"], ["--strict"], [])):
            ran = compile_on_a_new_machine(value, *flags)
            assert outcome(ran) == ("1 compiled" if flags else "1 fallback"), ran.stderr
            wait_until(lambda: len(offered(service)) > before, 120)
            with service.redis("queue") as queue:
                wait_until(lambda: not queue.exists(INSTALLS_HASH))
            [added] = (service.data_dir / "toolchains").glob("?" * 64)
            command("toolchain", "remove", added.name).check_returncode()
            wait_until(lambda: len(offered(service)) == before)


def test_an_nvrtc_for_another_cpu_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("CUKILN_DATA_DIR", str(tmp_path / "data"))
    (folder := tmp_path / "toolkit/lib").mkdir(parents=True)
    (folder.parent / "include").mkdir()
    for library in NVRTC.find().files:
        with open(shutil.copy(library, folder), "r+b") as file:
            file.seek(18)  # of the ELF header's machine
            file.write(b"\x15\0")  # PowerPC
    ran = command("toolchain", "add", folder.parent)
    assert ran.returncode == 2 and f"on {os.uname().machine}): it is for another CPU" in ran.stderr
    assert "Nothing is added" in command("toolchain", "list").stdout

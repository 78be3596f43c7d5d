"""Faults that other compile caches have had."""

import hashlib
import re
import sys
import venv
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cuda.tile as ct
import pytest

from cukiln import CompileOptions
from tests.support import programs
from tests.support.assemblers import wrapper
from tests.support.kernels import HEADER, filling, load, new_number, signature, stock
from tests.support.service import Service, wait_until

NO_LINES = CompileOptions().debug_info("none")


def digest(cubin):
    return hashlib.sha256(cubin).hexdigest()


def compile_and_compare(path, **variables):
    """In a new process, through the cache and then directly. Gives the outcome."""
    code = programs.compiling(path) + "print(json.dumps(hashlib.sha256(stock(kernel)).hexdigest()))"
    served, direct = programs.reports(programs.fork(code, **variables))
    assert served["cubin"] == direct
    return served["outcome"]


@pytest.mark.quick
def test_a_changed_module_constant_misses(online, tmp_path):
    for value in (123, 1234):
        (tmp_path / "k.py").write_text(filling("VALUE", f"VALUE = {value}"))
        assert compile_and_compare(tmp_path / "k.py") == "compiled"


@pytest.mark.parametrize(
    ("importing", "name"),
    [
        ("from helpers import bump", "bump"),
        ("from helpers import bump as other", "other"),
        ("import helpers", "helpers.bump"),
    ],
)
def test_a_changed_imported_helper_misses(online, tmp_path, importing, name):
    setup = f"import sys; sys.path.insert(0, {str(tmp_path)!r}); {importing}"
    (tmp_path / "k.py").write_text(filling(f"{name}(5)", setup))
    for step in (1, 2):
        (tmp_path / "helpers.py").write_text(f"def bump(n):\n    return n + {step}\n")
        assert compile_and_compare(tmp_path / "k.py", PYTHONDONTWRITEBYTECODE="1") == "compiled"


@pytest.mark.quick
def test_one_factory_with_two_helpers_makes_two_cubins(client, write):
    module = write(
        HEADER
        + "def one(): return 1\ndef two(): return 2\n"
        + "def make(helper):\n    @ct.kernel\n    def kernel(x):\n"
        + "        ct.store(x, (0,), ct.full((16,), helper(), ct.float32))\n    return kernel\n"
    )
    kernels = [module.make(module.one), module.make(module.two)]
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lambda k: client.compile(k, signature(), "sm_90"), kernels)
    assert first.key != second.key
    assert stock(kernels[0]) == first.cubin != second.cubin == stock(kernels[1])


CHANGES_THE_KEY = {
    "CUDA_TILE_TESTING_DISABLE_DIV": "1",
    "CUDA_TILE_TESTING_DISABLE_TOKEN_ORDER": "1",
    "EXPERIMENTAL_CUDA_TILE_DEBUG_BUILD": "1",
    "CUTILE_JIT_DEBUG": "none",
    "CUTILE_JIT_OPT_LEVEL": "1",
    "CUTILE_JIT_SANITIZE": "memcheck",
    "CUKILN_PATH_MAP": "off",
}
HARMLESS = {
    "CUDA_TILE_CACHE_SIZE": "1000",
    "CUDA_TILE_COMPILER_TIMEOUT_SEC": "100",
    "CUDA_TILE_ENABLE_CRASH_DUMP": "1",
    "CUDA_TILE_TEMP_DIR": ".",
    "CUDA_TILE_DISABLE_AUTOTUNE_SUBPROCESS": "1",
}
# These send a compile by the bytecode route, whose key is the bytecode itself.
RUN_THE_LOCAL_FRONTEND = {"CUDA_TILE_DUMP_BYTECODE", "CUDA_TILE_DUMP_TILEIR", "CUDA_TILE_LOGS"}


def test_every_variable_of_cuda_tile_is_accounted_for():
    """A release of cuda-tile that reads a new variable fails here."""
    text = "".join(path.read_text() for path in Path(ct.__file__).parent.rglob("*.py"))
    read = set(re.findall(r"""["'](\w*CUDA_TILE_\w+)["']""", text))
    assert len(read) > 8
    assert read <= {*CHANGES_THE_KEY, *HARMLESS, *RUN_THE_LOCAL_FRONTEND}


def test_each_variable_changes_the_key_or_is_harmless(online, write, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = write(filling()).__file__
    plain = programs.compile_in_new_process(path)["key"]
    assert programs.compile_in_new_process(path, **HARMLESS)["key"] == plain
    changed = [programs.compile_in_new_process(path, **{n: v}) for n, v in CHANGES_THE_KEY.items()]
    assert len({plain, *(result["key"] for result in changed)}) == len(changed) + 1


@pytest.mark.parametrize("name", [name for name in CHANGES_THE_KEY if "TESTING" in name])
def test_a_worker_obeys_the_clients_switches(online, write, name):
    source = (
        filling()
        + "    ct.store(x, (1,), ct.load(x, (ct.assume_divisible_by(ct.bid(0), 4),), (16,)))\n"
    )
    assert compile_and_compare(write(source).__file__, **{name: "1"}) == "compiled"


def test_a_workers_own_environment_changes_nothing(tmp_path, new_client, cold):
    variables = CHANGES_THE_KEY | {"CUDA_HOME": "/", "CUDA_ROOT": "/"}
    with Service(tmp_path, "--workers", "1", **variables) as service:
        kernel = cold()
        result = new_client(service.url, CUKILN_STRICT=1).compile(kernel, signature(), "sm_90")
        assert result.cubin == stock(kernel)


def test_assemblers_with_one_version_share_nothing_even_when_swapped_live(
    tmp_path, new_client, cold
):

    def marking(mark):
        return wrapper(tmp_path / "tileiras", f'"$real" "$@" && printf {mark} >> "$3"; exit')

    def identities():
        return [worker["toolchain"] for worker in service.stats()["workers"]]

    kernel, assembler = cold(), marking("first")
    with Service(tmp_path / "data", "--workers", "1", CUTILE_TILEIRAS_PATH=assembler) as service:
        client = new_client(service.url, CUTILE_TILEIRAS_PATH=assembler)
        first, [old] = client.compile(kernel, signature(), "sm_90"), identities()
        marking("other")
        at_once = client.compile(kernel, signature(), "sm_90")
        [new] = wait_until(lambda: identities() != [old] and identities())
        second = new_client(service.url).compile(kernel, signature(), "sm_90")
    assert old["assembler_version"] == new["assembler_version"]
    assert (first.outcome, first.cubin[-5:]) == ("compiled", b"first")
    assert (second.route, second.cubin[-5:], at_once.cubin) == ("source", b"other", second.cubin)


def test_an_assembler_swapped_during_a_job_stores_nothing(tmp_path, new_client, cold):
    assembler = wrapper(tmp_path / "tileiras", "sleep 4")
    with Service(tmp_path / "data", "--workers", "1", CUTILE_TILEIRAS_PATH=assembler) as service:
        client = new_client(service.url, CUTILE_TILEIRAS_PATH=assembler, CUKILN_STRICT=1)
        with ThreadPoolExecutor(1) as pool:
            compiling = pool.submit(client.compile, cold(), signature(), "sm_90")
            wait_until(lambda: service.running("sleep"))
            old = service.stats()["workers"][0]["toolchain"]["assembler"]
            wrapper(assembler, ":")
            # The client's second try may come before or after the worker names the new one.
            assert compiling.exception() is None or "no worker" in str(compiling.exception())
        [(key, failure)] = service.sql("SELECT key, failure FROM runs WHERE failure IS NOT NULL")
        assert "replaced" in failure
        with service.redis() as cache:
            stored = [cache.get(name) for name in service.stored_cubins()]
        assert not any(old.encode() in entry or key.encode() in entry for entry in stored)


@pytest.mark.quick
def test_moving_a_kernel_matters_only_with_line_info(online, client, tmp_path):
    source = filling()
    kernel = load(tmp_path / "k.py", source).kernel
    before = [client.compile(kernel, signature(), "sm_90", o) for o in (NO_LINES, None)]
    moved = load(tmp_path / "k.py", b"\n" * 5 + source.encode()).kernel
    after = [client.compile(moved, signature(), "sm_90", o) for o in (NO_LINES, None)]
    assert [result.outcome for result in after] == ["local_hit", "compiled"]
    assert before[1].cubin != after[1].cubin == stock(moved)


@pytest.mark.quick
def test_a_comment_costs_no_assembler_run(online, client, tmp_path):
    source = filling()
    first = client.compile(load(tmp_path / "k.py", source).kernel, signature(), "sm_90")
    edited = load(tmp_path / "k.py", source.rstrip() + "  # a comment\n").kernel
    with online.expect_runs(frontend=1, assembler=0):
        second = client.compile(edited, signature(), "sm_90")
    assert (second.key != first.key, second.cubin) == (True, first.cubin)


@pytest.mark.parametrize(
    "unsendable", ["", " + ct.static_eval(hash(0))"], ids=["source", "bytecode"]
)
def test_two_checkouts_with_two_environments_compile_once(online, tmp_path, new_cache, unsendable):
    """The helper lives in each checkout's own virtual environment."""
    number, results = new_number(), []
    for name in ("one", "another place"):
        checkout = tmp_path / name
        venv.create(checkout / ".venv", symlinks=True)
        [packages] = checkout.glob(".venv/lib/*/site-packages")
        (packages / "tests.pth").write_text("\n".join(filter(None, sys.path)))
        (packages / "library.py").write_text(f"def value():\n    return {number}\n")
        (checkout / "pyproject.toml").touch()
        (checkout / "ops").mkdir()
        (checkout / "ops/k.py").write_text(filling("value()" + unsendable, "from library import *"))
        code = "".join(
            programs.compiling(
                checkout / "ops/k.py", f"cukiln.CompileOptions().debug_info({info!r})"
            )
            for info in ("none", "line", "full")
        )
        python = checkout / ".venv/bin/python"
        started = programs.start(code, python, CUKILN_CACHE_DIR=new_cache())
        results.append(programs.reports(started))
    assert [[r["outcome"] for r in each] for each in results] == [["compiled"] * 3, ["hit"] * 3]


@pytest.mark.quick
def test_both_routes_remap_alike_and_leave_no_real_path(online, new_client, tmp_path):
    (tmp_path / "pyproject.toml").touch()
    module = load(tmp_path / "ops/k.py", filling())
    by_source = new_client().compile(module.kernel, signature(), "sm_90")
    by_bytecode = programs.compile_in_new_process(module.__file__, CUDA_TILE_LOGS="CUTILEIR")
    assert (by_bytecode["route"], by_bytecode["cubin"]) == ("bytecode", digest(by_source.cubin))
    assert b"\0ops\0" in by_source.cubin.replace(b"\x01", b"\0")
    assert str(tmp_path).encode() not in by_source.cubin


def test_five_hash_seeds_make_one_key(online, write):
    names = ["alpha", "beta", "gamma", "delta", "epsilon", "zeta"]
    helpers = "".join(
        f"{n.upper()} = {new_number()}\ndef {n}(): return {n.upper()}\n" for n in names
    )
    code = programs.compiling(write(filling(" + ".join(f"{n}()" for n in names), helpers)).__file__)
    started = [programs.start(code, PYTHONHASHSEED=seed) for seed in range(5)]
    assert len({programs.reports(process)[0]["key"] for process in started}) == 1


@pytest.mark.parametrize("info", ["none", "line", "full"])
def test_a_helper_in_another_projects_file_of_the_same_name(online, new_client, tmp_path, info):
    """The kernel's file has a function of the helper's name, on the helper's line."""
    for project in ("app", "library"):
        (tmp_path / project / ".git").mkdir(parents=True)
    right = new_number()
    library = load(
        tmp_path / "library/kernels.py", f"{HEADER}def value():\n    return ct.bid(1) + {right}\n"
    )
    app = load(tmp_path / "app/kernels.py", filling("theirs()", "def value():\n    return -1"))
    app.theirs = library.value
    options = CompileOptions().debug_info(info)
    result = new_client().compile(app.kernel, signature(), "sm_90", options)
    assert result.route == "source"
    if info == "none":
        assert result.cubin == stock(app.kernel, debug_info="none")
    else:
        # The disassembly in the cubin's debug info shows the constant, and each file has its name.
        assert f"<i32: {right}>".encode() in result.cubin
        assert str(tmp_path / "library").encode() in result.cubin
        assert str(tmp_path / "app").encode() not in result.cubin

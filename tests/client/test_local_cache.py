import concurrent.futures
import os
import subprocess
import sys
from pathlib import Path

import pytest

import cukiln
from cukiln._disk import Disk
from tests.support import programs
from tests.support.assemblers import logging_wrapper
from tests.support.kernels import filling, signature, stock
from tests.support.network import Relay


def files_in(folder):
    return [path for path in Path(folder, "files").rglob("*") if path.is_file()]


def test_a_local_hit_makes_no_request(online, new_client, cold):
    kernel = cold()
    with Relay(online.port) as relay:
        first = new_client(relay.url).compile(kernel, signature(), "sm_90")
        relay.requests.clear()
        with cukiln.Client(relay.url) as later:
            second = later.compile(kernel, signature(), "sm_90")
            assert relay.requests == []
    assert (first.outcome, second.outcome, second.cubin) == ("compiled", "local_hit", first.cubin)


def test_off_writes_nothing(online, new_client, cold, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    client, kernel = new_client(CUKILN_CACHE_DIR="off", XDG_CACHE_HOME=tmp_path), cold()
    outcomes = [client.compile(kernel, signature(), "sm_90").outcome for _ in range(2)]
    assert outcomes == ["compiled", "hit"]
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    "damage", [lambda b: b[:-1], lambda b: b"", lambda b: b[:40] + b"?" + b[41:]]
)
def test_damaged_files_are_a_miss_and_are_replaced(client, cold, damage):
    kernel = cold()
    good = client.compile(kernel, signature(), "sm_90").cubin
    for path in files_in(os.environ["CUKILN_CACHE_DIR"]):
        path.write_bytes(damage(path.read_bytes()))
    with cukiln.Client() as later:
        results = [later.compile(kernel, signature(), "sm_90") for _ in range(2)]
    assert [(r.outcome, r.cubin) for r in results] == [("hit", good), ("local_hit", good)]


def test_the_least_recently_used_go_first(tmp_path):
    disk = Disk(str(tmp_path), 10_000)
    for number in range(10):
        disk.write(f"{number:04}", bytes(1000))
        os.utime(tmp_path / "files/00" / f"{number:04}", (number, number))
    disk.read("0000")
    disk.write("0010", bytes(1000))
    kept = sorted(int(path.name) for path in files_in(tmp_path))
    assert kept == [0, 4, 5, 6, 7, 8, 9, 10]


def fill(folder, writer):
    disk = Disk(folder, 50_000)
    for number in range(150):
        name = f"{(number * 7 + writer) % 90:04}"
        disk.write(name, name.encode() * 500)
        assert disk.read(name) in (None, name.encode() * 500)


def test_processes_keep_the_bound_and_never_read_half_a_file(tmp_path):
    with concurrent.futures.ThreadPoolExecutor() as pool:
        code = "from tests.client.test_local_cache import fill; fill({!r}, {})"
        started = [programs.fork(code.format(str(tmp_path), writer)) for writer in range(4)]
        assert list(pool.map(programs.reports, started)) == [[]] * 4
    assert 30_000 < sum(path.stat().st_size for path in files_in(tmp_path)) <= 50_000


@pytest.mark.parametrize("with_server", [True, False])
def test_eight_processes_with_one_folder_compile_once(request, write, tmp_path, with_server):
    code = programs.compiling(write(filling()).__file__)
    if with_server:
        with request.getfixturevalue("online").expect_runs(frontend=1, assembler=1):
            results = [programs.reports(p)[0] for p in [programs.fork(code) for _ in range(8)]]
    else:
        assembler, compiles = logging_wrapper(tmp_path)
        started = [programs.fork(code, CUTILE_TILEIRAS_PATH=assembler) for _ in range(8)]
        results = [programs.reports(process)[0] for process in started]
        assert len(compiles()) == 1
    assert len({result["cubin"] for result in results}) == 1


# Root ignores a folder's mode, so the kernel is asked to refuse the writes in other ways.
READ_ONLY = """
from py_landlock import Landlock
Landlock(strict=False).allow_read("/").allow_execute("/").allow_all_network().apply()
"""
FULL = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))\n"


@pytest.mark.parametrize("fault", [READ_ONLY, FULL], ids=["read-only", "full"])
def test_a_folder_that_takes_no_writes_still_serves_and_warns_once(client, write, fault):
    modules = [write(filling()) for _ in range(3)]
    client.compile(modules[0].kernel, signature(), "sm_90")
    before = files_in(os.environ["CUKILN_CACHE_DIR"])
    code = f"""
kernels = [load(path).kernel for path in {[module.__file__ for module in modules]}]
{fault}
client = cukiln.Client()
print([client.compile(kernel, signature(), "sm_90").outcome for kernel in kernels])
"""
    ran = programs.finish(programs.fork(code, CUKILN_STRICT=0))
    assert ran.stdout.strip() == "['local_hit', 'compiled', 'compiled']", ran.stderr
    assert ran.stderr.count("cuKiln") == ran.stderr.count("local cache unusable") == 1
    assert files_in(os.environ["CUKILN_CACHE_DIR"]) == before


def test_a_file_in_the_folders_place_does_not_stop_a_fallback(new_client, cold, tmp_path):
    (tmp_path / "file").touch()
    kernel = cold()
    result = new_client(CUKILN_CACHE_DIR=tmp_path / "file").compile(kernel, signature(), "sm_90")
    assert (result.outcome, result.cubin) == ("fallback", stock(kernel))


def test_a_stopped_holder_of_a_lock_is_not_waited_for_forever(tmp_path):
    hold = """if True:
        import sys
        from cukiln._disk import Disk
        with Disk(sys.argv[1], 9).lock("abc") as acquire:
            print(acquire(1), flush=True)
            sys.stdin.read()
    """
    command = [sys.executable, "-c", hold, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline() == b"True\n"
        with Disk(str(tmp_path), 9).lock("abc") as acquire:
            assert not acquire(0.1)

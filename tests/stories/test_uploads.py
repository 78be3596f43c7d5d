"""A farm with no worker is a working cache: clients build under leases, and upload."""

import hashlib
import re
import signal
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import cuda.tile as ct
import pytest
from cuda.tile.tune import exhaustive_search

import cukiln
from cukiln_core.limits import LEASE_SECONDS
from tests.support import programs
from tests.support.assemblers import REAL, wrapper
from tests.support.kernels import (
    bytecode,
    filling,
    launch_compile,
    signature,
    stock,
)
from tests.support.network import Relay
from tests.support.nvrtc import direct, storing
from tests.support.service import CUKILN, Service, wait_until
from tests.support.uploads import create_token, fetch

PROMISED_SECONDS = 15
DROP_IN = [sys.executable, "-P", "-m", "cukiln._drop_in"]
UPLOADS = b"/v1/uploads/"


@pytest.fixture(scope="module")
def farm(tmp_path_factory):
    with Service(tmp_path_factory.mktemp("farm"), "--workers", "0") as service:
        yield service


class Assembler:
    """Counts its runs, in whatever process, and can be made to stop or to fail."""

    def __init__(self, folder):
        self._log, self._failing = folder / "log", folder / "failing"
        self._next, self._closed = folder / "next", folder / "closed"
        self._log.touch()
        script = f"""
            if rmdir '{self._next}' 2> /dev/null; then
                echo >> '{self._log}'
                while [ -e '{self._closed}' ]; do sleep 0.1; done
            else
                echo >> '{self._log}'
            fi
            if [ -e '{self._failing}' ]; then echo 'error: too large' >&2; exit 1; fi
        """
        self.path = wrapper(folder / "tileiras", script)

    def runs(self):
        return len(self._log.read_text())

    def fail(self):
        self._failing.touch()

    def hold_next_run(self):
        self._closed.touch()
        self._next.mkdir()

    def go_on(self):
        self._closed.unlink(missing_ok=True)


@pytest.fixture(autouse=True)
def assembler(farm, tmp_path_factory, monkeypatch, no_prefetch):
    assembler = Assembler(tmp_path_factory.mktemp("assembler"))
    monkeypatch.setenv("CUTILE_TILEIRAS_PATH", assembler.path)
    monkeypatch.setenv("CUKILN_URL", farm.url)
    yield assembler
    assembler.go_on()


@pytest.fixture
def runs(assembler):
    return assembler.runs


@pytest.fixture
def relay(farm):
    with Relay(farm.port) as relay:
        yield relay


def digest(cubin):
    return hashlib.sha256(cubin).hexdigest()


def compile_with(client, kernel):
    return client.compile(kernel, signature(), "sm_90")


def asked(relay, prefix):
    return sum(path.startswith(prefix) for path in relay.paths())


def leases(service):
    with service.redis("queue") as queue:
        return queue.keys("cukiln:lease:*")


def drop_in(folder, output, **variables):
    command = [*DROP_IN, "in", "-o", output, "--gpu-name", "sm_90", "--opt-level", "3"]
    environment = programs.environment(**variables)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, cwd=folder, env=environment, text=True, **pipes)


def assembled_by_stock(folder, module):
    (folder / "in").write_bytes(module)
    subprocess.run([REAL, "in", "-o", "stock", "--gpu-name=sm_90", "-O3"], cwd=folder, check=True)
    return (folder / "stock").read_bytes()


@pytest.mark.parametrize("strict", [0, 1])
def test_each_way_to_compile_is_built_once_and_then_a_hit_on_a_new_machine(
    new_client, cold, tmp_path, runs, warnings_of, strict
):
    first, *many = kernels = [cold() for _ in range(3)]
    module, source = bytecode(cold()), storing()
    expected = [*map(stock, kernels), assembled_by_stock(tmp_path, module)]
    expected.append(direct(source, "--gpu-architecture=sm_90")[1])

    def compile_all(client):
        with client:
            results = [
                compile_with(client, first),
                *client.compile_many([(kernel, signature(), "sm_90") for kernel in many]),
                client.compile_tileir(module, "sm_90"),
                client.compile_nvrtc(source, cukiln.NvrtcOptions("sm_90")),
            ]
        assert [result.cubin for result in results] == expected
        return {(result.outcome, result.reason) for result in results}

    assert compile_all(new_client(CUKILN_STRICT=strict)) == {("compiled", None)}
    assert compile_all(new_client()) == {("hit", None)}
    assert compile_all(new_client(CUKILN_UPLOAD=0)) == {("hit", None)}
    assert (runs(), warnings_of()) == (4, [])


@pytest.mark.parametrize("strict", [0, 1])
def test_a_sweep_is_built_once(cold, new_cache, monkeypatch, runs, warnings_of, strict):
    kernels, timed = [cold(), cold()], {}

    def launch(stream, grid, kernel, args, *_):
        if args not in timed:
            timed[args] = launch_compile(kernel)[0]
        return 1.0

    monkeypatch.setattr("cuda.tile._cext.launch", launch)
    monkeypatch.setattr("cuda.tile.tune._tune._benchmark", launch)
    monkeypatch.setenv("CUKILN_STRICT", str(strict))
    expected = [stock(kernel) for kernel in kernels]
    for _ in range(2):
        monkeypatch.setenv("CUKILN_CACHE_DIR", str(new_cache()))
        timed.clear()
        cukiln.install()
        result = exhaustive_search(
            [0, 1], 0, lambda _: (1,), lambda n: kernels[n], lambda n: (n,), quiet=True
        )
        cukiln.uninstall()
        assert (len(result.successes), [*timed.values()], runs()) == (2, expected, 2)
    assert warnings_of() == []


@pytest.mark.parametrize("strict", [0, 1])
def test_the_drop_in_builds_once_for_several_machines(cold, tmp_path, new_cache, runs, strict):
    expected = assembled_by_stock(tmp_path, bytecode(cold()))

    def start(output):
        return drop_in(tmp_path, output, CUKILN_CACHE_DIR=new_cache(), CUKILN_STRICT=strict)

    ran = [programs.finish(each) for each in [*map(start, "abc")]] + [programs.finish(start("d"))]
    assert {(each.returncode, each.stderr) for each in ran} == {(0, "")}
    assert ({(tmp_path / name).read_bytes() for name in "abcd"}, runs()) == ({expected}, 1)


def test_a_client_that_may_not_upload_gets_hits_and_its_misses_fall_back(
    tmp_path, new_client, cold, warnings_of
):
    rights = {"upload": ["--upload"], "compile": [], "read": ["--role", "read"]}
    headers = {name: create_token(tmp_path, name, *flags) for name, flags in rights.items()}
    shared, unshared = cold(), cold()
    with Service(tmp_path, "--workers", "0", "--require-tokens") as service:

        def client_of(name, **variables):
            token = headers[name]["Authorization"].split()[1]
            return new_client(service.url, CUKILN_TOKEN=token, **variables)

        with client_of("upload") as client:
            assert compile_with(client, shared).outcome == "compiled"
        for faults, (name, uploads) in enumerate([("upload", 0), ("compile", 1), ("read", 1)]):
            with client_of(name, CUKILN_UPLOAD=uploads, CUKILN_STRICT=0) as client:
                assert (compile_with(client, shared).outcome, len(warnings_of())) == ("hit", faults)
                result = compile_with(client, unshared)
            assert (result.outcome, result.reason) == ("fallback", "no worker")
            assert result.cubin == stock(unshared)
            assert fetch(service, result.key, headers[name]) is None
            assert ["none has joined" in each for each in warnings_of()[faults:]] == [True]

            with client_of(name, CUKILN_STRICT=1) as client:
                assert compile_with(client, shared).outcome == "hit"
                with pytest.raises(cukiln.CacheError, match="no worker"):
                    compile_with(client, unshared)


def test_eight_machines_compile_each_kernel_once(write, new_cache, tmp_path, runs):
    modules, source = [write(filling()) for _ in range(3)], storing()
    code = f"""
        import time
        started = []
        sys.addaudithook(lambda event, given: event == "subprocess.Popen" and started.append(given))
        first, *others = [load(path).kernel for path in {[each.__file__ for each in modules]}]
        client = cukiln.Client()
        open(f"{tmp_path}/ready-{{os.getpid()}}", "w").close()
        while sum(name.startswith("ready") for name in os.listdir("{tmp_path}")) < 8:
            time.sleep(0.05)
        report(client.compile(first, signature(), "sm_90"))
        for result in client.compile_many([(each, signature(), "sm_90") for each in others]):
            report(result)
        report(client.compile_nvrtc({source!r}, cukiln.NvrtcOptions("sm_90")))
        print(sum("nvrtc.program" in str(given[1]) for given in started))
    """
    machines = [programs.fork(code, CUKILN_CACHE_DIR=new_cache()) for _ in range(8)]
    *results, nvrtc_runs = zip(*map(programs.reports, machines), strict=True)
    expected = [stock(each.kernel) for each in modules]
    expected.append(direct(source, "--gpu-architecture=sm_90")[1])
    for of_one_kernel, cubin in zip(results, expected, strict=True):
        outcomes = Counter(result["outcome"] for result in of_one_kernel)
        assert (outcomes["compiled"], outcomes["joined"] + outcomes["hit"]) == (1, 7)
        assert {result["cubin"] for result in of_one_kernel} == {digest(cubin)}
    assert (runs(), sum(nvrtc_runs)) == (3, 1)


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_waiters_take_over_from_a_lost_holder(
    farm, relay, write, new_client, assembler, runs, warnings_of, how
):
    module = write(filling())
    assembler.hold_next_run()
    holder = programs.start(programs.compiling(module.__file__))
    wait_until(runs)
    waiters = [new_client(relay.url, CUKILN_STRICT=strict) for strict in (0, 0, 1)]
    with holder, ThreadPoolExecutor(3) as pool:
        waiting = [pool.submit(compile_with, each, module.kernel) for each in waiters]
        try:
            wait_until(lambda: asked(relay, "/v1/compile/") == 3)
            holder.send_signal(how)
            lost_at = time.monotonic()
            results = [each.result(PROMISED_SECONDS) for each in waiting]
            assert time.monotonic() - lost_at < PROMISED_SECONDS
            standing = fetch(farm, results[0].key).to_bytes()
        finally:
            assembler.go_on()
            holder.send_signal(signal.SIGCONT)
        ran = programs.finish(holder)
    assert sorted(result.outcome for result in results) == ["compiled", "joined", "joined"]
    assert {result.cubin for result in results} == {stock(module.kernel)}
    assert (runs(), warnings_of()) == (2, [])
    if how == signal.SIGSTOP:
        assert (ran.returncode, ran.stderr, digest(results[0].cubin) in ran.stdout) == (0, "", True)
        # The entry says how long it took, so the holder's is not the same.
        assert fetch(farm, results[0].key).to_bytes() == standing


def test_a_long_compile_keeps_its_lease(new_client, cold, assembler, runs, warnings_of):
    kernel, clients = cold(), [new_client(), new_client()]
    assembler.hold_next_run()
    with ThreadPoolExecutor(2) as pool:
        compiling = [pool.submit(compile_with, client, kernel) for client in clients]
        try:
            wait_until(runs)
            time.sleep(LEASE_SECONDS + 1.5)
        finally:
            assembler.go_on()
    assert sorted(each.result().outcome for each in compiling) == ["compiled", "joined"]
    assert (runs(), warnings_of()) == (1, [])


def test_when_the_holders_kernel_fails_each_waiter_raises_stocks_error(
    farm, relay, new_client, cold, assembler, runs, warnings_of
):
    assembler.hold_next_run()
    assembler.fail()
    clients = [new_client(relay.url, CUKILN_STRICT=strict) for strict in (0, 0, 1)]
    kernel = cold()
    with ThreadPoolExecutor(3) as pool:
        compiling = [pool.submit(compile_with, client, kernel) for client in clients]
        try:
            wait_until(lambda: runs() and asked(relay, "/v1/compile/") == 3)
        finally:
            assembler.go_on()
    for error in (each.exception() for each in compiling):
        assert (type(error), "too large" in str(error)) == (ct.TileCompilerExecutionError, True)
    assert (runs(), leases(farm), warnings_of()) == (3, [], [])


def test_a_waiters_time_limit_gives_stocks_error_in_strict_mode_too(new_client, cold, assembler):
    kernel, holder, waiter = cold(), new_client(), new_client(CUKILN_STRICT=1)
    assembler.hold_next_run()
    with ThreadPoolExecutor(1) as pool:
        holding = pool.submit(compile_with, holder, kernel)
        try:
            wait_until(assembler.runs)
            assembler.hold_next_run()
            with ct.compiler_timeout(1), pytest.raises(ct.TileCompilerTimeoutError):
                compile_with(waiter, kernel)
        finally:
            assembler.go_on()
    assert holding.result().outcome == "compiled"


def test_a_holder_that_fails_and_exits_has_released_its_lease(farm, relay, cold, tmp_path):
    (tmp_path / "in").write_bytes(bytecode(cold())[:-20])
    relay.delay = 0.2
    ran = programs.finish(drop_in(tmp_path, "out", CUKILN_URL=relay.url))
    assert (ran.returncode != 0, asked(relay, "/v1/compile/"), leases(farm)) == (True, 1, [])


ENDINGS = {
    "an exit": "work()",
    "multiprocessing": "(child := get_context('fork').Process(target=work)).start(); child.join()",
    "a bare fork": "os.wait() if os.fork() else (work(), sys.stdout.flush(), os._exit(0))",
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_the_last_upload_survives_the_end_of_its_process(farm, relay, write, ending):
    relay.slow_path = UPLOADS
    code = f"""
        from multiprocessing import get_context
        client = cukiln.Client()
        first, last = [load(path).kernel for path in {[write(filling()).__file__ for _ in "ab"]}]

        def work():
            # The second upload is still behind the first when the work ends.
            for kernel in (first, last):
                report(client.compile(kernel, signature(), "sm_90"))

        {ENDINGS[ending]}
    """
    results = programs.reports(programs.fork(code, CUKILN_URL=relay.url))
    assert [bool(fetch(farm, result["key"])) for result in results] == [True, True]


def test_a_fork_during_an_upload_leaves_it_to_the_parent(farm, relay, write):
    relay.slow_path = UPLOADS
    code = f"""
        client = cukiln.Client()
        kernels = [load(path).kernel for path in {[write(filling()).__file__ for _ in "abc"]}]
        report(client.compile(kernels[0], signature(), "sm_90"))
        sys.stdout.flush()
        child = os.fork()
        report(client.compile(kernels[1 + bool(child)], signature(), "sm_90"))
        sys.exit(child and os.waitpid(child, 0)[1])
    """
    results = programs.reports(programs.fork(code, CUKILN_URL=relay.url))
    assert [(r["outcome"], bool(fetch(farm, r["key"]))) for r in results] == [
        ("compiled", True)
    ] * 3
    assert asked(relay, UPLOADS.decode()) == 3


def test_a_client_that_closes_before_its_uploads_keeps_no_lease(
    farm, relay, new_client, cold, warnings_of
):
    relay.stalled_path = UPLOADS
    with new_client(relay.url, CUKILN_WAIT_SECONDS=2) as client:
        assert [compile_with(client, cold()).outcome for _ in range(2)] == ["compiled"] * 2
    assert ["not shared" in each for each in warnings_of()] == [True]
    wait_until(lambda: not leases(farm), PROMISED_SECONDS)


def test_a_server_that_freezes_or_dies_during_an_upload_costs_one_wait_and_one_warning(
    tmp_path, new_client, cold, warnings_of
):
    with Service(tmp_path / "data", "--workers", "0") as service, Relay(service.port) as relay:
        relay.slow_path = UPLOADS
        for faults, how in enumerate((signal.SIGSTOP, signal.SIGKILL), start=1):
            kernels, client = [cold(), cold()], new_client(relay.url)
            relay.requests.clear()
            results = [compile_with(client, kernels[0])]
            wait_until(lambda: asked(relay, UPLOADS.decode()))
            service.process.send_signal(how)
            try:
                lost_at = time.monotonic()
                results.append(compile_with(client, kernels[1]))
                client.close()
                assert time.monotonic() - lost_at < PROMISED_SECONDS
            finally:
                service.process.send_signal(signal.SIGCONT)
            assert [result.outcome for result in results] == ["compiled", "fallback"]
            assert [result.cubin for result in results] == [*map(stock, kernels)]
            assert len(warnings_of()) == faults


def test_strict_mode_raises_if_the_upload_is_lost(relay, new_client, cold):
    relay.refused_path = UPLOADS
    with pytest.raises(cukiln.CacheError, match="server"):
        compile_with(new_client(relay.url, CUKILN_STRICT=1), cold())


def test_a_worker_that_joins_later_is_used(tmp_path, new_client, cold, monkeypatch):
    monkeypatch.delenv("CUTILE_TILEIRAS_PATH")
    with Service(tmp_path / "data", "--workers", "0") as service:
        client = new_client(service.url, CUKILN_STRICT=1)

        def build():
            result = compile_with(client, cold())
            return result.outcome, result.route, fetch(service, result.key).final.writer == "owner"

        assert build() == ("compiled", "bytecode", True)
        cache, queue = re.findall(r"unix://\S+", service.output)
        flags = ["--redis-cache-url", cache, "--redis-queue-url", queue, "--slots", "1"]
        with subprocess.Popen([*CUKILN, "worker", *flags]) as worker:
            try:
                wait_until(lambda: service.http.get("/v1/toolchains").json()["offered"], 120)
                assert build() == ("compiled", "bytecode", False)
                assert build() == ("compiled", "source", False)
            finally:
                worker.terminate()


def test_a_local_hit_asks_nothing_until_it_is_time_to_ask_for_purges(
    farm, relay, new_client, cold, runs, an_hour_passes
):
    kept, purged = cold(), cold()
    with new_client(relay.url) as client:
        results = client.compile_many([(each, signature(), "sm_90") for each in (kept, purged)])
    farm.http.post("/v1/purges", json={"key": results[1].key}).raise_for_status()
    farm.wait_until_clients_are_told_of_purges()

    relay.requests.clear()
    with cukiln.Client(relay.url) as client:
        assert [compile_with(client, each).outcome for each in (kept, purged)] == ["local_hit"] * 2
    assert set(relay.paths()) == {"/v1/reports"}

    an_hour_passes()
    with cukiln.Client(relay.url) as client:
        outcomes = [compile_with(client, each).outcome for each in (kept, purged)]
    assert (outcomes, runs()) == (["local_hit", "compiled"], 3)

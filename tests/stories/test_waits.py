"""A part that is frozen or slow costs a program one wait. `benchmarks frozen` times it."""

import base64
import contextlib
import fcntl
import os
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cuda.tile as ct
import psutil
import pytest

import cukiln
from cukiln._faults import WaitBudget
from cukiln_compilers.all_compilers import queues_of
from cukiln_core.entries import CachedResult, OutputEntry
from tests.support import programs
from tests.support.assemblers import wrapper
from tests.support.kernels import bytecode, filling, signature, stock
from tests.support.leases import let_leases_lapse
from tests.support.network import Relay
from tests.support.requests import toolchain_of
from tests.support.service import Service, is_gone, wait_until

DROP_IN = [sys.executable, "-P", "-m", "cukiln._drop_in"]


@pytest.fixture(scope="module")
def farm(tmp_path_factory):
    """A file named `workers-N` or `all-N` makes those assemblers sleep for N seconds."""
    folder = tmp_path_factory.mktemp("waits")
    assembler = wrapper(
        folder / "tileiras",
        f"""
        for seconds in 3 600; do
            [ -e '{folder}/all-'$seconds ] && sleep $seconds
            [ -z "$CUKILN_URL" ] && for tenth in $(seq ${{seconds}}0); do
                [ -e '{folder}/workers-'$seconds ] && sleep 0.1 || break
            done
        done""",
    )
    with Service(folder / "data", "--workers", "2", CUTILE_TILEIRAS_PATH=assembler) as service:
        service.folder, service.assembler = folder, assembler
        yield service


@contextlib.contextmanager
def sleeping(farm, who, seconds):
    (marker := farm.folder / f"{who}-{seconds}").touch()
    try:
        yield
    finally:
        marker.unlink()


@contextlib.contextmanager
def frozen(process):
    process.suspend()
    try:
        yield
    finally:
        if not is_gone(process):
            process.resume()


@pytest.fixture
def connect(farm, new_client, cold):
    """Makes clients that know the farm. A busy machine must not use up a small budget on that."""

    def make(url=None, budget=""):
        wait_until(lambda: farm.http.get("/readyz").is_success)
        given = {"CUTILE_TILEIRAS_PATH": farm.assembler, "CUKILN_WAIT_SECONDS": ""}
        with new_client(url or farm.url, **given) as first:
            assert first.compile(cold(), signature(), "sm_90").outcome == "compiled"
        given |= {"CUKILN_CACHE_DIR": os.environ["CUKILN_CACHE_DIR"], "CUKILN_WAIT_SECONDS": budget}
        return new_client(url or farm.url, **given)

    return make


@pytest.fixture
def waits(monkeypatch, caplog):
    """Lists, for each wait that was given up, whether it had any of the budget."""
    monkeypatch.setenv("CUKILN_LOG_LEVEL", "debug")
    return lambda: had_budget_in(caplog.text)


def had_budget_in(log):
    return [said == "has run out" for said in re.findall("the wait budget (.*)", log)]


def outcomes_of(client, kernels):
    results = [client.compile(kernel, signature(), "sm_90") for kernel in kernels]
    assert [result.cubin for result in results] == [stock(kernel) for kernel in kernels]
    return [result.outcome for result in results]


def fork_server_of(farm):
    [worker] = farm.running("worker")
    return next(each for each in worker.children() if "fork_server" in " ".join(each.cmdline()))


def test_a_stuck_job_is_waited_for_once_and_hits_go_on(farm, connect, cold, waits, warnings_of):
    known, other = cold(), connect()
    outcomes_of(other, [known])
    client = connect(budget=1.5)
    with sleeping(farm, "workers", 600):
        assert outcomes_of(client, [cold() for _ in range(3)]) == ["fallback"] * 3
        assert outcomes_of(client, [known]) == ["hit"]
    assert waits()[:3] == [True, False, False]
    with sleeping(farm, "all", 3):  # so that the trip to a worker is a small part of the time
        wait_until(lambda: outcomes_of(client, [cold()]) == ["compiled"], 60)
    assert len(warnings_of()) == 1


def test_drop_in_processes_share_one_budget(farm, connect, cold, tmp_path):
    def had_budget():
        (tmp_path / "in").write_bytes(bytecode(cold()))
        command = [*DROP_IN, "in", "-o", "out", "--gpu-name", "sm_90"]
        variables = programs.environment(CUKILN_URL=farm.url, CUKILN_LOG_LEVEL="debug")
        ran = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, check=True)
        return False not in had_budget_in(ran.stderr.decode())

    connect(budget=1.5)
    with sleeping(farm, "workers", 600):
        assert [had_budget() for _ in range(3)] == [True, False, False]
    with sleeping(farm, "all", 3):
        wait_until(had_budget, 60)


def test_an_outage_is_told_of_even_if_the_local_cache_has_the_bytecode(
    farm, connect, write, warnings_of
):
    source = filling()
    with Relay(farm.port) as relay:
        client = connect(relay.url)
        assert outcome_and_reason(client, write(source)) == ("compiled", None)
        relay.fault = "refuse"
        commented = write(source.replace("(x):", "(x):  # the same bytecode"))
        assert outcome_and_reason(client, commented) == ("local_hit", "server away")
    assert len(warnings_of()) == 1


def outcome_and_reason(client, module):
    result = client.compile(module.kernel, signature(), "sm_90")
    return result.outcome, result.reason


def test_a_request_that_nobody_waits_for_is_ended(farm, connect, cold):
    def threads():
        return {thread for thread in threading.enumerate() if thread.name == "cukiln"}

    def interrupt():
        wait_until(lambda: farm.running("sleep"))
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    client, before = connect(budget=60), threads()
    threading.Thread(target=interrupt).start()
    with sleeping(farm, "workers", 600):
        with pytest.raises(KeyboardInterrupt):
            client.compile(cold(), signature(), "sm_90")
        wait_until(lambda: threads() <= before)


def test_a_job_that_has_begun_is_not_called_queued(farm, connect, cold):
    client = connect(budget=0.5)  # over before the first heartbeat
    with sleeping(farm, "workers", 600):
        assert client.compile(cold(), signature(), "sm_90").reason == "server too slow"


def test_a_worker_that_is_always_slow_is_given_up(farm, connect, cold, warnings_of):
    client = connect(budget=7)
    with sleeping(farm, "workers", 3):
        outcomes = outcomes_of(client, [cold() for _ in range(4)])
    assert (outcomes[0], outcomes[-2:], len(warnings_of())) == ("compiled", ["fallback"] * 2, 1)


def test_a_compile_that_is_slow_everywhere_is_no_fault(farm, connect, cold, waits, warnings_of):
    client = connect(budget=1.5)
    with sleeping(farm, "all", 3):
        assert outcomes_of(client, [cold(), cold()]) == ["compiled"] * 2
    assert (waits()[0], warnings_of()) == (True, [])


def test_a_slow_link_is_given_up(farm, connect, cold, waits, warnings_of):
    with Relay(farm.port) as relay:
        client = connect(relay.url, budget=1.5)
        relay.delay = 1
        assert outcomes_of(client, [cold() for _ in range(3)]) == ["fallback"] * 3
    [warning] = warnings_of()
    assert (waits(), "server too slow" in warning) == ([True, False, False], True)


def test_a_frozen_cache_is_waited_for_once_and_compiles_go_on(
    no_store, tmp_path, new_client, cold, warnings_of
):
    with Service(tmp_path, "--workers", "1") as service, new_client(service.url) as client:
        assert outcomes_of(client, [cold()]) == ["compiled"]
        with frozen(service.redis_process("cache")):
            assert outcomes_of(client, [cold() for _ in range(3)]) == ["compiled"] * 3
            assert "nor stored in Redis: the cache's Redis does not answer" in service.output
        [warning] = warnings_of()
        assert "shared cache unusable" in warning
        wait_until(lambda: client.compile(cold(), signature(), "sm_90").reason is None)


def test_a_frozen_fork_server_is_replaced_and_readiness_says_so(farm, connect, cold, monkeypatch):
    connect()
    monkeypatch.setattr("cukiln_compilers.tileiras.compiler.find_toolkit", lambda: None)
    with frozen(fork_server := fork_server_of(farm)), cukiln.Client(farm.url) as bare:
        assert "can start a job" in wait_until(
            lambda: farm.http.get("/readyz").json().get("detail")
        )
        assert is_gone(fork_server)
        assert outcomes_of(bare, [cold()]) == ["compiled"]
        assert farm.http.get("/readyz").is_success


def test_a_job_whose_supervisor_is_frozen_fails_by_the_workers_clock(farm, connect, cold):
    connect()
    body = {"assembler": farm.stats()["workers"][0]["toolchain"]["assembler"], "target": "sm_90"}
    body |= {
        "mode": "O3",
        "memcheck": False,
        "bytecode": base64.b64encode(bytecode(cold())).decode(),
    }
    with (
        sleeping(farm, "workers", 600),
        farm.http.stream("POST", "/v1/compile/bytecode", json=body) as reply,
    ):
        wait_until(lambda: farm.running("sleep"))
        with contextlib.ExitStack() as supervisors:
            for supervisor in fork_server_of(farm).children():
                supervisors.enter_context(frozen(supervisor))
            assert b"was silent for 5 s" in reply.read()


@pytest.mark.parametrize("has_assembler", [True, False])
def test_a_lost_worker_is_no_timeout(farm, connect, cold, monkeypatch, has_assembler):
    client, [worker] = connect(), farm.running("worker")
    if not has_assembler:
        monkeypatch.setattr("cukiln_compilers.tileiras.compiler.find_toolkit", lambda: None)
        client = connect()

    def freeze_in_mid_job():
        wait_until(lambda: farm.running("sleep"))
        with frozen(worker):
            (farm.folder / "workers-600").unlink()
            time.sleep(4)

    (farm.folder / "workers-600").touch()
    (freezing := threading.Thread(target=freeze_in_mid_job)).start()
    with ct.compiler_timeout(2):
        assert outcomes_of(client, [cold()]) == ["compiled"]
    freezing.join()


def test_a_job_that_runs_again_is_told_of(farm, connect, cold, warnings_of):
    client, [worker] = connect(), farm.running("worker")
    with ThreadPoolExecutor(1) as pool:
        with sleeping(farm, "workers", 600):
            compiling = pool.submit(client.compile, cold(), signature(), "sm_90")
            wait_until(lambda: farm.running("sleep"))
            worker.send_signal(signal.SIGINT)  # it hands the job back, and is started again
            wait_until(lambda: is_gone(worker))
            with farm.redis("queue") as queue:
                for name in queues_of(toolchain_of(farm)):
                    let_leases_lapse(queue, name)
        assert compiling.result().reason is not None
    assert len(warnings_of()) == 1


def test_a_timeout_on_a_slow_worker_is_not_believed(farm, connect, cold):
    client = connect()
    with sleeping(farm, "workers", 600), ct.compiler_timeout(1):
        assert outcomes_of(client, [cold()]) == ["fallback"]


def test_a_job_that_ends_while_its_timeout_is_checked_here_gives_the_result(farm, connect, cold):
    client, kernel = connect(), cold()
    with ThreadPoolExecutor(1) as pool, contextlib.ExitStack() as later:
        later.enter_context(ct.compiler_timeout(5))
        with sleeping(farm, "workers", 600):
            compiling = pool.submit(client.compile, kernel, signature(), "sm_90")
            wait_until(lambda: farm.running("sleep"))
            later.enter_context(sleeping(farm, "all", 600))  # the worker's is past this
            wait_until(own_assemblers_sleeps)
            later.callback(own_assemblers_sleeps()[0].kill)  # it outlives the script that began it
        result = compiling.result()
    assert (result.outcome, result.cubin) == ("compiled", stock(kernel))


def own_assemblers_sleeps():
    def is_one(process):
        with contextlib.suppress(psutil.Error):
            return process.cmdline() == ["sleep", "600"] and process.parent().ppid() == os.getpid()

    return [*filter(is_one, psutil.Process().children(recursive=True))]


def test_a_cut_reply_is_asked_for_again_and_joins_the_job(farm, connect, cold, monkeypatch):
    monkeypatch.setattr("cukiln_compilers.tileiras.compiler.find_toolkit", lambda: None)
    with Relay(farm.port) as relay:
        client, kernel = connect(relay.url), cold()
        relay.longest_reply = 2.2
        with farm.expect_runs(1, 1), sleeping(farm, "workers", 3):
            assert outcomes_of(client, [kernel]) == ["joined"]


def test_a_slow_name_lookup_counts_as_connecting(
    service, new_client, cold, monkeypatch, warnings_of
):
    real, answering = socket.getaddrinfo, threading.Event()
    monkeypatch.setattr(socket, "getaddrinfo", lambda *a, **k: answering.wait() and real(*a, **k))
    client = new_client(service.url)
    assert outcomes_of(client, [cold(), cold()]) == ["fallback"] * 2
    answering.set()
    wait_until(lambda: outcomes_of(client, [cold()]) == ["compiled"])
    [warning] = warnings_of()
    assert "looking up 127.0.0.1 takes more than 2 s" in warning


def test_a_stopped_holder_of_the_size_lock_is_waited_for_once(
    client, cold, monkeypatch, warnings_of
):
    real, tries, kernels = fcntl.flock, [], [cold(), cold()]
    with open(os.path.join(os.environ["CUKILN_CACHE_DIR"], "size")) as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert outcomes_of(client, kernels[:1]) == ["compiled"]
        monkeypatch.setattr(fcntl, "flock", lambda *given: tries.append(given[1]) or real(*given))
        assert outcomes_of(client, [kernels[1], *kernels]) == ["compiled"] + ["local_hit"] * 2
    # The second kernel has two entries, and the lock is tried once for each.
    assert (tries.count(fcntl.LOCK_EX | fcntl.LOCK_NB), len(warnings_of())) == (2, 1)


def test_a_stopped_holder_of_a_kernels_lock_is_waited_for_once(new_client, cold, waits):
    kernels = [cold(), cold()]
    keys = [new_client().compile(kernel, signature(), "sm_90").key for kernel in kernels]
    client, locks = (
        new_client(CUKILN_WAIT_SECONDS=1.5),
        Path(os.environ["CUKILN_CACHE_DIR"], "locks"),
    )
    locks.mkdir()
    with contextlib.ExitStack() as held:
        for name in {key[:3] for key in keys}:
            fcntl.flock(held.enter_context((locks / name).open("w")), fcntl.LOCK_EX)
        assert outcomes_of(client, kernels) == ["fallback"] * 2
    assert waits() == [True, False]


def test_a_worker_stops_while_the_queue_is_frozen(tmp_path):
    with Service(tmp_path, "--workers", "1", "--drain-seconds", "0") as service:
        [worker] = service.running("worker")
        with frozen(service.redis_process("queue")):
            time.sleep(1)  # until it is waiting for a reply
            worker.send_signal(signal.SIGTERM)
            wait_until(lambda: is_gone(worker), 30)


def test_results_pay_back_what_they_saved_and_no_more():
    def cached(seconds, cpu_seconds):
        return CachedResult(None, OutputEntry("", None, [], "", seconds, {}, None, cpu_seconds), {})

    budget = WaitBudget(12)
    budget.charge(time.monotonic() - 10)
    budget.charge(time.monotonic() - 10)  # another thread, which waited at the same time
    assert budget.left == pytest.approx(2, abs=0.5)
    budget.pay_back(cached(seconds=8, cpu_seconds=0.8))
    assert budget.left == pytest.approx(3, abs=0.5)
    budget.pay_back(cached(seconds=100, cpu_seconds=None))
    assert budget.left == 12


def test_a_steady_loss_on_small_kernels_uses_the_budget_up():
    result = CachedResult(None, OutputEntry("", None, [], "", 0.04, {}), {})

    def left_after(waited, kernels=1000):
        budget = WaitBudget(12)
        for _ in range(kernels):
            budget.lost += waited
            budget.pay_back(result)
        return budget.left

    assert (left_after(0.08), left_after(0.045)) == (0, 12)

"""Workers that are told to stop, or are killed, while a job runs."""

import concurrent.futures
import signal
import time

import pytest

from cukiln_compilers.all_compilers import queue_for
from cukiln_core.jobs import WORKERS_HASH, Lease, attempts_name, entry_name
from cukiln_core.requests import key_of
from tests.support.leases import deliveries, let_leases_lapse
from tests.support.service import is_gone, wait_until
from tests.worker.workers import open_farm

LEASE = Lease(4)


@pytest.fixture(scope="module")
def _farm(tmp_path_factory):
    with open_farm(tmp_path_factory.mktemp("farm"), LEASE) as farm:
        yield farm


def is_stored(farm, request):
    with farm.service.redis() as cache:
        return bool(cache.exists(entry_name(key_of(request))))


def test_sigterm_drains_and_what_is_cut_short_goes_to_another_worker(farm, fresh, background):
    with (
        farm.worker(drain_seconds=60) as draining,
        farm.worker(drain_seconds=1) as brief,
        farm.worker(drain_seconds=60) as interrupted,
    ):
        workers = [draining, brief, interrupted]
        for worker in workers:
            farm.await_worker(worker)
        with farm.switch("hold"):
            requests = [fresh("held") for _ in range(6)]  # one for each slot
            replies = [background(farm.post, request) for request in requests]
            wait_until(lambda: all(len(worker.assemblers()) >= 2 for worker in workers))
            cut_short = brief.assemblers() + interrupted.assemblers()
            draining.process.terminate()
            brief.process.terminate()
            interrupted.process.send_signal(signal.SIGINT)
            assert (brief.process.wait(10), interrupted.process.wait(10)) == (0, 0)
            wait_until(lambda: all(map(is_gone, cut_short)))
            assert draining.heartbeat(farm.queue) is None
            assert farm.queue.exists(*(attempts_name(key_of(r)) for r in requests)) == 2
        assert draining.process.wait(30) == 0
    assert sum(is_stored(farm, request) for request in requests) == 2
    with farm.worker():
        wait_until(lambda: all(is_stored(farm, request) for request in requests), 60)
        concurrent.futures.wait(replies, 30)
    assert not farm.queue.exists(*(attempts_name(key_of(r)) for r in requests))


def test_a_client_waits_for_the_last_worker_while_it_drains(farm, fresh, background):
    with farm.worker(drain_seconds=60) as worker:
        farm.await_worker(worker)
        with farm.switch("hold"):
            reply = background(farm.post, fresh("held"))
            wait_until(worker.assemblers)
            worker.process.terminate()
            time.sleep(LEASE.seconds + 4)
        assert reply.result(30)[0]["outcome"] == "compiled"


def test_ten_clients_are_served_when_their_worker_is_killed(farm, fresh, background):
    with farm.worker() as one, farm.worker() as other:
        farm.await_worker(one)
        farm.await_worker(other)
        request = fresh("held")
        with farm.service.expect_runs(frontend=0, assembler=1):
            with farm.switch("hold"):
                replies = [background(farm.post, request) for _ in range(10)]
                [victim] = wait_until(lambda: [w for w in (one, other) if w.assemblers()])
                orphans = victim.assemblers()
                victim.process.kill()
                wait_until((other if victim is one else one).assemblers)
                wait_until(lambda: all(map(is_gone, orphans)))
            assert len({reply.result(30)[1] for reply in replies} - {b""}) == 1
            assert all("outcome" in reply.result()[0] for reply in replies)


def test_a_compile_of_three_leases_runs_once_though_its_first_client_leaves(
    farm, fresh, background
):
    """The worker's free slot would take the job again if its lease lapsed."""
    with farm.worker() as worker:
        farm.await_worker(worker)
        request = fresh("held")
        with farm.service.expect_runs(frontend=0, assembler=1):
            with farm.switch("hold"):
                with farm.service.http.stream(
                    "POST", "/v1/compile/bytecode", json=request.to_json()
                ):
                    wait_until(worker.assemblers)
                reply = background(farm.post, request)
                time.sleep(3 * LEASE.redelivery_seconds)
                [delivery] = deliveries(farm.queue, queue_for(request))
                assert delivery["times_delivered"] == 1
            assert reply.result(30)[0]["outcome"] == "joined"


def test_a_job_that_kills_its_workers_is_given_up(farm, fresh, background, request):
    with farm.switch("hold"):
        for death in range(3):
            with farm.worker() as worker:
                if not death:
                    farm.await_worker(worker)
                    # So that the server goes on waiting, however slowly the next worker starts.
                    heartbeat = farm.queue.hvals(WORKERS_HASH)[0].partition(b" ")[2]
                    farm.queue.hset(WORKERS_HASH, "lasting", b"%d %s" % (2**40, heartbeat))
                    request.addfinalizer(lambda: farm.queue.hdel(WORKERS_HASH, "lasting"))
                    reply = background(farm.post, held := fresh("held"))
                wait_until(worker.assemblers, 60)
                worker.process.kill()
            let_leases_lapse(farm.queue, queue_for(held))
        with farm.worker() as worker:
            assert "given up after 3 attempts" in reply.result(60)[0]["failure"]["log"]
            assert "given up after 3 attempts" in farm.post(held)[0]["failure"]["log"]
            assert farm.queue.ttl(attempts_name(key_of(held))) > 0
            assert farm.post(fresh())[0]["outcome"] == "compiled"

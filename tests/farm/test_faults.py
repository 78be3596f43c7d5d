"""One farm, broken in one way after another while clients use it."""

import asyncio
import contextlib
import json
import re
import resource
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
import redis

from cukiln_compilers.all_compilers import queues_of
from cukiln_core.entries import CachedResult, decode_entry
from cukiln_core.jobs import JobEvent, entry_name, events_channel
from cukiln_core.requests import key_of
from cukiln_core.toolchains import Toolchain
from examples import EXAMPLES
from tests.support.farm import SERVERS, WORKERS, Farm, is_named
from tests.support.farm_load import (
    HUNG_SECONDS,
    OUTAGE_SECONDS,
    RECOVERY_SECONDS,
    committed,
    compiled,
)
from tests.support.kernels import export, signature
from tests.support.leases import let_leases_lapse
from tests.support.requests import last_line, source_request
from tests.support.service import is_gone, wait_until


@pytest.fixture(scope="module")
def shared_farm():
    with Farm() as farm:
        yield farm


def processes_of(farm):
    return {name: part.process.pid for name, part in farm.parts.items() if part.is_running}


def runs_for(farm, key):
    for server in SERVERS:
        farm.get(server, "/v1/stats")  # flushes the write buffer
    return farm.sql("SELECT count(*) FROM runs WHERE key = %s", key)[0][0]


def is_recorded(farm, key):
    return farm.sql("SELECT 1 FROM requests WHERE key = %s", key)


def toolchain_of(farm):
    return Toolchain.from_json(farm.get(SERVERS[0], "/v1/toolchains").json()["chosen"])


def request_for(farm, kernel, chosen_signature=None):
    return source_request(kernel, chosen_signature, toolchain_of(farm))


def post(farm, server, request):
    line, rest = last_line(farm.post(server, "/v1/compile/source", request.to_json()))
    assert "outcome" in line, line
    return line["outcome"], CachedResult.from_bytes(rest, key_of(request)).final


def slow_kernel(occupancy):
    example = EXAMPLES["flash_attention"]
    return example.kernel.replace_hints(occupancy=occupancy), example.signature()


def test_one_redis_evicts_the_other_never_and_both_need_a_password(farm):
    for which, policy in (("cache", "allkeys-lru"), ("queue", "noeviction")):
        with farm.redis(which) as store:
            assert store.info("memory")["maxmemory_policy"] == policy
            with pytest.raises(redis.AuthenticationError):
                store.auth("not the password")
    assert httpx.get(f"{farm.url(SERVERS[0])}/v1/stats", trust_env=False).status_code == 401


def test_servers_that_start_together_migrate_once(farm):
    farm.sql("CREATE DATABASE fresh")
    # The first to migrate is held up, so that the others are sure to arrive meanwhile.
    farm.sql(
        """
        CREATE SEQUENCE statements;
        CREATE FUNCTION dawdle() RETURNS event_trigger LANGUAGE plpgsql AS $$ BEGIN
            RAISE LOG 'migrated by %', pg_backend_pid();
            IF nextval('statements') = 1 THEN PERFORM pg_sleep(2); END IF;
        END $$;
        CREATE EVENT TRIGGER dawdling ON ddl_command_start EXECUTE FUNCTION dawdle();
        """,
        database="fresh",
    )
    # Without tokens, since making the first one would migrate.
    changes = {"CUKILN_DATABASE_URL": farm.database_url("fresh"), "CUKILN_REQUIRE_TOKENS": "0"}
    servers = [farm.new_server(f"together-{n}", **changes).start() for n in range(3)]
    try:
        for server in servers:
            server.await_health()
            httpx.get(
                f"http://127.0.0.1:{server.port}/v1/stats", trust_env=False
            ).raise_for_status()
    finally:
        for server in servers:
            server.kill()
    assert len(set(re.findall(r"migrated by (\d+)", farm["postgres"].log))) == 1
    revision = "SELECT * FROM alembic_version"
    assert farm.sql(revision, database="fresh") == farm.sql(revision)


def test_1000_requests_over_both_servers_make_one_assembler_run(farm):
    kernel, chosen = slow_kernel(occupancy=3)
    request = request_for(farm, kernel, chosen)
    body = json.dumps(request.to_json()).encode()
    head = (
        "POST /v1/compile/source HTTP/1.0\r\nHost: 127.0.0.1\r\nContent-Type: application/json\r\n"
        f"Authorization: Bearer {farm.token}\r\nContent-Length: {len(body)}\r\n\r\n"
    )

    async def ask(server, together):
        reader, writer = await asyncio.open_connection("127.0.0.1", farm[server].port)
        with contextlib.closing(writer):
            writer.write(head.encode() + body[:-1])
            await together.wait()
            writer.write(body[-1:])
            return await reader.read()

    async def ask_all():
        together = asyncio.Barrier(1000)
        async with asyncio.timeout(120):
            return await asyncio.gather(*(ask(SERVERS[n % 2], together) for n in range(1000)))

    allowed, ceiling = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(allowed, 2048), ceiling))
    outcomes, cached_results = Counter(), set()
    for reply in asyncio.run(ask_all()):
        line, cached_result = last_line(response_from(reply))
        outcomes[line.get("outcome", str(line))] += 1
        cached_results.add(cached_result)
    assert outcomes["compiled"] + outcomes["joined"] + outcomes["hit"] == 1000, outcomes
    assert outcomes["compiled"] and outcomes["joined"]
    (cached_result,) = (CachedResult.from_bytes(sent, key_of(request)) for sent in cached_results)
    assert cached_result.final.outputs["cubin"] == export(kernel, chosen)
    assert (runs_for(farm, key_of(request)), runs_for(farm, cached_result.final.key)) == (1, 1)


def response_from(reply):
    """The test speaks HTTP itself, so that it can hold back each request's last byte."""
    head, _, body = reply.partition(b"\r\n\r\n")
    if b"chunked" in head.lower():
        rest, body = body, b""
        while size := int(rest[: (start := rest.index(b"\n") + 1)], 16):
            body, rest = body + rest[start : start + size], rest[start + size + 2 :]
    return httpx.Response(int(head.split()[1]), content=body, request=httpx.Request("POST", "/"))


def test_a_killed_workers_job_goes_to_the_other(farm, under_load, expect_recovery):
    kernel, chosen = slow_kernel(occupancy=2)
    request = request_for(farm, kernel, chosen)
    with farm.redis("queue") as queue, queue.pubsub() as news, ThreadPoolExecutor(1) as pool:

        def hear(is_wanted):
            while message := news.get_message(timeout=HUNG_SECONDS):
                if is_wanted(event := JobEvent.from_bytes(message["data"])):
                    return event
            pytest.fail("the workers fell silent")

        news.subscribe(events_channel(0))
        assert news.get_message(timeout=HUNG_SECONDS)["type"] == "subscribe"
        waiting = pool.submit(post, farm, SERVERS[0], request)
        source = hear(lambda event: event.key == key_of(request) and event.has_ended)
        key = decode_entry(source.entry, source.key).next_key
        holder = hear(lambda event: event.key == key).worker
        (worker,) = (farm[name] for name in WORKERS if is_named(farm[name], holder))
        family = worker.family()
        worker.process.kill()  # it alone: its children must end by themselves
        worker.process.wait()
        for name in queues_of(toolchain_of(farm)):
            let_leases_lapse(queue, name, holder)
        _, entry = waiting.result(HUNG_SECONDS)
    wait_until(lambda: all(map(is_gone, family)))
    assert runs_for(farm, key) == 1
    assert farm.sql("SELECT worker FROM runs WHERE key = %s", key) != [(holder,)]
    expect_recovery()
    assert entry.main_output == export(kernel, chosen)


@pytest.mark.parametrize("name", ["server-1", "cache", "queue"])
def test_service_returns_after_a_part_is_killed(farm, name, under_load, expect_recovery):
    others = processes_of(farm)
    del others[name]
    farm[name].kill()
    time.sleep(OUTAGE_SECONDS)
    expect_recovery()
    assert others.items() < processes_of(farm).items()


def test_hits_and_compiles_go_on_while_sql_is_down_and_are_recorded_later(
    farm, connect, kernels, under_load, expect_recovery
):
    clients = [connect(server) for server in SERVERS]
    known = kernels.cold()
    compiled(clients[0], *known)
    counted = farm.get(SERVERS[0], "/v1/stats").json()["outcomes"]["local_hit"]
    before = committed(farm)

    farm["postgres"].kill()
    # Past several attempts to read the tokens again, which must stay good meanwhile.
    time.sleep(3 * OUTAGE_SECONDS)
    for client in clients:
        assert {compiled(client, *known).outcome for _ in range(5)} == {"hit"}
    results = [compiled(client, *kernels.cold()) for client in clients]
    assert {result.outcome for result in results} == {"compiled"}
    # No client of the load has local hits, so this count must come out exact.
    report = {"outcomes": {"local_hit": 7}, "reasons": {}}
    farm.post(SERVERS[0], "/v1/reports", report).raise_for_status()
    assert farm.get(SERVERS[0], "/v1/stats").status_code == 503

    expect_recovery()
    assert before <= committed(farm)
    for result in results:
        wait_until(lambda key=result.key: is_recorded(farm, key), RECOVERY_SECONDS)
        assert runs_for(farm, result.key) == 1
    assert farm.get(SERVERS[0], "/v1/stats").json()["outcomes"]["local_hit"] == counted + 7


@pytest.mark.parametrize("which", ["cache", "queue"])
def test_service_goes_on_after_a_redis_is_flushed(farm, which, under_load, expect_recovery):
    before = processes_of(farm)
    with farm.redis(which) as store:
        store.flushall()
    expect_recovery()
    assert processes_of(farm) == before


def test_a_damaged_or_evicted_cubin_is_built_again(farm, cold, under_load):
    spoilers = (
        lambda cache, name: cache.setrange(name, 300, "?!"),
        lambda cache, name: cache.set(name, cache.get(name)[:-1]),
        lambda cache, name: cache.copy(entry_name(another.key), name, replace=True),
        lambda cache, name: cache.delete(name),
    )
    _, another = post(farm, SERVERS[0], request_for(farm, cold()))
    for spoil in spoilers:
        right = export(kernel := cold())
        request = request_for(farm, kernel)
        _, first = post(farm, SERVERS[0], request)
        farm.stored_file(first.key).unlink()
        with farm.redis("cache") as cache:
            spoil(cache, entry_name(first.key))
        outcome, second = post(farm, SERVERS[1], request)
        assert (outcome, first.main_output, second.main_output) == ("compiled", right, right)
        assert (runs_for(farm, key_of(request)), runs_for(farm, first.key)) == (1, 2)


@contextlib.contextmanager
def full_disk(part):
    part.limit_files(0)
    try:
        yield
    finally:
        for _ in range(2):  # again for a child that was forked meanwhile
            part.limit_files(512 << 20)  # the most that a worker's confined children may have


def test_the_cache_takes_entries_while_its_disk_is_full(farm, connect, kernels, under_load):
    with full_disk(farm["cache"]), farm.redis("cache") as cache:

        def fails_to_save():
            with contextlib.suppress(redis.ResponseError):  # a save is running already
                cache.bgsave()
            return cache.info("persistence")["rdb_last_bgsave_status"] == "err"

        wait_until(fails_to_save)
        known = kernels.cold()
        outcomes = [compiled(connect(server), *known).outcome for server in SERVERS]
    assert outcomes == ["compiled", "hit"]


def test_compiles_are_recorded_once_sqls_full_disk_has_room(
    farm, connect, kernels, under_load, expect_recovery
):
    before = committed(farm)
    with full_disk(farm["postgres"]):
        wait_until(lambda: "File too large" in farm["postgres"].log)
        result = compiled(connect(SERVERS[0]), *kernels.cold())
        wait_until(lambda: not farm["postgres"].is_running)  # it gives up without its log
    expect_recovery()
    wait_until(lambda: is_recorded(farm, result.key), RECOVERY_SECONDS)
    assert before <= committed(farm)


def test_clients_compile_for_themselves_while_the_workers_disks_are_full(
    farm, connect, kernels, under_load, expect_recovery
):
    known, client = kernels.cold(), connect(SERVERS[0], strict=False)
    with full_disk(farm["worker-1"]), full_disk(farm["worker-2"]):
        asked = time.monotonic()
        assert compiled(client, *known).outcome == "fallback"
        assert time.monotonic() - asked < HUNG_SECONDS
    expect_recovery()
    assert compiled(connect(SERVERS[1]), *known).outcome == "compiled"


def test_both_servers_give_the_same_figures_from_postgres(farm, new_client, cold):
    def figures(server):
        text = farm.get(server, "/metrics").raise_for_status().text
        return [line for line in text.splitlines() if line.startswith("cukiln_request")]

    client = new_client(farm.url("server-1"), CUKILN_TOKEN=farm.token, CUKILN_JOB="figures")
    key = client.compile(cold(), signature(), "sm_90").key
    farm.get("server-1", "/v1/stats")  # flushes the write buffer
    farm.get("server-2", f"/v1/entries/{key}").raise_for_status()
    wait_until(lambda: figures("server-2") == figures("server-1") != [])
    for period in ("hour", "day", "month"):
        overview = farm.get("server-2", f"/v1/dashboard/overview?period={period}").json()
        # The overview has room for only the busiest jobs.
        own = farm.get("server-2", f"/v1/dashboard/overview?period={period}&job=figures").json()
        jobs = {row["value"]: row for row in own["breakdowns"]["job"]["rows"]}
        assert (jobs["figures"]["requests"], jobs["figures"]["hit_rate"]) == (1, 0)
        assert overview["totals"]["saved"] > 0
    for text in ("KERN", key[:9], "sm_90"):
        found = farm.get("server-2", f"/v1/dashboard/entries?text={text}").json()["rows"]
        assert key in [entry["key"] for entry in found]
    assert len(farm.get("server-2", f"/v1/dashboard/entries/{key}").json()["runs"]) == 2
    assert farm.get("server-2", "/v1/dashboard/failures").status_code == 200


def test_postgres_answers_the_operators_queries(farm, connect, kernels):
    key = compiled(connect(SERVERS[0]), *kernels.cold()).key
    [miss] = farm.get(SERVERS[0], f"/v1/misses?key={key}").json()["misses"]
    assert miss["reason"].startswith("the kernel changed") or miss["reason"] == "first seen"
    listed = farm.get(SERVERS[1], "/v1/requests?limit=10000").json()
    assert [each["uses"] for each in listed if each["key"] == key] == [1]
    replayed = farm.post(SERVERS[1], f"/v1/requests/{key}/replay", {"target": "sm_100"})
    assert last_line(replayed)[0]["outcome"] == "compiled"

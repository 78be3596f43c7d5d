"""One farm, broken in one way after another while clients use it."""

import asyncio
import contextlib
import itertools
import json
import re
import resource
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
import redis

import cukiln
from cukiln_compilers.registry import queues_of
from cukiln_core.entries import CachedResult, decode_entry
from cukiln_core.jobs import EVENTS_CHANNEL, JobEvent, entry_name
from cukiln_core.keys import key_of
from cukiln_core.toolchains import Toolchain
from examples import EXAMPLES
from tests.support.farm import SERVERS, WORKERS, Farm, is_named
from tests.support.kernels import export, filling, load, signature
from tests.support.leases import let_leases_lapse
from tests.support.requests import last_line, source_request
from tests.support.service import is_gone, wait_until

RECOVERY_SECONDS = 15
# Long enough for every other part to notice.
OUTAGE_SECONDS = 2
HUNG_SECONDS = 30


@pytest.fixture(scope="module")
def shared_farm():
    with Farm() as farm:
        yield farm


@pytest.fixture
def farm(shared_farm):
    """Whole at the start. At the end it has lost nothing from SQL, and has logged no secret."""
    farm = shared_farm
    farm.revive()
    before = committed(farm)
    yield farm
    farm.revive()
    assert before <= committed(farm)
    for part in farm.every_part:
        assert not [secret for secret in farm.secrets if secret in part.log], part.name


def committed(farm):
    rows = "SELECT key, cubin_sha256 FROM requests UNION ALL SELECT id, key FROM runs"
    return set(farm.sql(rows))


class Kernels:
    """Each with the cubin that stock cuda-tile makes of it."""

    def __init__(self, folder):
        self._paths = (folder / f"k{number}.py" for number in itertools.count())
        self._lock = threading.Lock()
        self.warm = [self.cold() for _ in range(3)]

    def cold(self):
        with self._lock:
            kernel = load(next(self._paths), filling()).kernel
        return kernel, export(kernel)


@pytest.fixture(scope="module")
def kernels(tmp_path_factory):
    return Kernels(tmp_path_factory.mktemp("farm"))


@pytest.fixture
def connect(farm, new_client):
    """With no room in its local cache, a client takes every request to the farm."""
    return lambda server, strict=True: new_client(
        farm.url(server), CUKILN_TOKEN=farm.token, CUKILN_STRICT=int(strict), CUKILN_CACHE_SIZE=0
    )


def compiled(client, kernel, right_cubin, chosen_signature=None):
    result = client.compile(kernel, chosen_signature or signature(), "sm_90")
    assert result.cubin == right_cubin
    return result


class Load:
    """On each server a strict client, which may be refused, and one that must get every cubin."""

    def __init__(self, connect, kernels):
        self._connect, self._kernels = connect, kernels
        self._done = threading.Event()
        self._mistakes = []
        self._served = Counter()
        self._threads = [
            threading.Thread(target=self._ask, args=(connect(server, strict), strict), daemon=True)
            for server in SERVERS
            for strict in (True, False)
        ]

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        self._await_every_client()
        return self

    def __exit__(self, failing, *_):
        try:
            if not failing:
                self._await_every_client()
        finally:
            self._done.set()
        for thread in self._threads:
            thread.join(HUNG_SECONDS)
            assert not thread.is_alive(), "a client hangs"
        if self._mistakes:
            raise self._mistakes[0]

    def _await_every_client(self):
        before = self._served.copy()
        wait_until(
            lambda: self._mistakes or all(self._served[t] > before[t] for t in self._threads),
            HUNG_SECONDS,
        )

    def _ask(self, client, strict):
        # Mostly hits, so that two cores are not spent on the load alone.
        for warm in itertools.cycle([*self._kernels.warm * 4, None]):
            if self._done.wait(0.1):
                return
            try:
                with contextlib.suppress(*[cukiln.CacheError] * strict):
                    compiled(client, *(warm or self._kernels.cold()))
                    self._served[threading.current_thread()] += 1
            except BaseException as mistake:
                self._mistakes.append(mistake)
                return


@pytest.fixture
def under_load(connect, kernels):
    with Load(connect, kernels):
        yield


@pytest.fixture
def expect_recovery(farm, connect, kernels):
    """Brings back what has ended. Soon both workers are listed and each server compiles."""
    probes = [(connect(server), *kernels.cold()) for server in SERVERS]

    def lists_both_workers(server):
        stats = farm.get(server, "/v1/stats")
        names = [worker["name"] for worker in stats.json()["workers"]] if stats.is_success else []
        return all(any(is_named(farm[w], name) for name in names) for w in WORKERS)

    def compiles(probe):
        with contextlib.suppress(cukiln.CacheError):
            return compiled(*probe)

    def expect():
        farm.revive()
        returned = time.monotonic()
        for server, probe in zip(SERVERS, probes, strict=True):
            wait_until(lambda server=server: lists_both_workers(server), RECOVERY_SECONDS)
            assert wait_until(lambda p=probe: compiles(p), RECOVERY_SECONDS).outcome != "fallback"
        assert time.monotonic() - returned < RECOVERY_SECONDS

    return expect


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
    return line["outcome"], CachedResult.from_bytes(rest, key_of(request)).cubin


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
    assert cached_result.cubin.cubin == export(kernel, chosen)
    assert (runs_for(farm, key_of(request)), runs_for(farm, cached_result.cubin.key)) == (1, 1)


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

        news.subscribe(EVENTS_CHANNEL)
        assert news.get_message(timeout=HUNG_SECONDS)["type"] == "subscribe"
        waiting = pool.submit(post, farm, SERVERS[0], request)
        source = hear(lambda event: event.key == key_of(request) and event.has_ended)
        key = decode_entry(source.entry, source.key).bytecode_key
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
    assert entry.cubin == export(kernel, chosen)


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


def test_a_damaged_or_evicted_cubin_is_built_again(farm, kernels, under_load):
    spoilers = (
        lambda cache, name: cache.setrange(name, 300, "?!"),
        lambda cache, name: cache.set(name, cache.get(name)[:-1]),
        lambda cache, name: cache.copy(entry_name(another.key), name, replace=True),
        lambda cache, name: cache.delete(name),
    )
    _, another = post(farm, SERVERS[0], request_for(farm, kernels.cold()[0]))
    for spoil in spoilers:
        kernel, right = kernels.cold()
        request = request_for(farm, kernel)
        _, first = post(farm, SERVERS[0], request)
        with farm.redis("cache") as cache:
            spoil(cache, entry_name(first.key))
        outcome, second = post(farm, SERVERS[1], request)
        assert (outcome, first.cubin, second.cubin) == ("compiled", right, right)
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
        assert {"value": "figures", "requests": 1, "hit_rate": 0} in overview["breakdowns"]["job"]
        assert overview["saved_seconds"] > 0
    for text in ("KERN", key[:9], "sm_90"):
        found = farm.get("server-2", f"/v1/dashboard/entries?text={text}").json()["entries"]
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

"""Machines share what one of them has compiled, and the server treats it as any other entry."""

import os
import time

import psutil
import pytest

from cukiln_compilers.cc import CcReason
from cukiln_core.limits import MIB
from tests.support import uploads
from tests.support.service import CUKILN, Service, wait_until
from tests.support.with_cc import SLOW, child_of, finish, result_of, stock, write

FILES = {"x.c": "#include <v.h>\nint x = V + $N;", "b/v.h": "#define V 1\n"}
COMPILE = "gcc -Ia -Ib -c x.c"


def outcome_of(machine):
    return wait_until(lambda: machine.compiles)[0]["outcome"]


def test_machines_that_start_together_compile_once(online, new_machine, project):
    machines = [new_machine() for _ in range(4)]
    folders = [project({"x.c": SLOW + "int x = $N;"}) for _ in machines]
    calls = [each.start("gcc -c $PWD/x.c", at) for each, at in zip(machines, folders, strict=True)]
    assert [finish(each).said for each in calls] == [(0, b"", b"")] * 4
    assert [*map(outcome_of, machines)].count("compiled") == 1
    assert "fallback" not in map(outcome_of, machines)
    assert len({(folder / "x.o").read_bytes() for folder in folders}) == 1


@pytest.mark.parametrize(("fate", "outcome"), [("resume", "joined"), ("kill", "compiled")])
def test_a_long_compile_is_awaited_past_the_budget_unless_its_machine_is_lost(
    service, new_machine, project, fate, outcome
):
    holder, waiter = (
        new_machine(CUKILN_URL=service.url, CUKILN_WAIT_SECONDS="2") for _ in range(2)
    )
    files = {"x.c": SLOW + "int x = $N;"}
    first = holder.start("gcc -c x.c", project(files))
    (compiler := child_of(first, "cc1")).suspend()
    second = waiter.start("gcc -c x.c", project(files))
    time.sleep(4)
    assert second.poll() is None and not psutil.Process(second.pid).children()
    if fate == "kill":
        holder.helpers[0].kill()
    compiler.resume()
    assert [finish(first).status, finish(second).status] == [0, 0]
    assert outcome_of(waiter) == outcome


def test_why_names_the_header_flag_or_compiler_and_only_true_hits_count(
    online, new_machine, project
):
    machine, folder, before = new_machine(), project(FILES), online.stats()["outcomes"]
    machine.call(COMPILE, folder)
    for edit, command, reason in (
        ({"b/v.h": "#define V 2\n"}, COMPILE, "b/v.h changed"),
        ({"a/v.h": "#define V 3\n"}, COMPILE, "a/v.h appeared"),
        ({}, f"{COMPILE} -DW=1", "flag -DW=1 added"),
        ({"x.c": f"int y = {time.time_ns()};"}, f"{COMPILE} -w -DW=1", "x.c changed"),
        ({}, f"{COMPILE} -w -DW=1".replace("gcc", "clang"), "compiler build "),
    ):
        write(folder, edit)
        key = machine.call(command, folder).key
        assert reason in result_of([*CUKILN, "why", key]).splitlines()[0]
    other = new_machine(CUKILN_PREFETCH="0")
    assert other.call(COMPILE, project(FILES | {"b/v.h": "#define V 2\n"})).outcome == "hit"
    machine.close()
    other.close()
    more = {"compiled": before["compiled"] + 6, "hit": before["hit"] + 1}
    assert online.stats()["outcomes"] == before | more


def test_a_new_machine_prefetches_what_the_program_used(online, new_machine, project):
    files = {f"{name}.c": f"int {name} = $N;" for name in "xy"}
    with new_machine() as first:
        folder = project(files)
        keys = [first.call(f"gcc -c {name}", folder).key for name in files]
    second = new_machine()
    assert second.call("gcc -c x.c", folder).outcome == "hit"
    time.sleep(1)  # nothing waits for a prefetch
    online.evict(keys[1])
    assert second.call("gcc -c y.c", folder).outcome == "hit"


def test_a_purge_reaches_the_server_and_the_local_cache(online, new_machine, project):
    folder = project(FILES)
    with new_machine() as first:
        key = first.call(COMPILE, folder).key
    result_of([*CUKILN, "purge", "--key", key])
    online.wait_until_clients_are_told_of_purges()
    cache = first.environment["CUKILN_CACHE_DIR"]
    # Under another name for the server, it asks now what it would ask within five minutes.
    later = new_machine(
        CUKILN_CACHE_DIR=cache, CUKILN_URL=online.url.replace("127.0.0.1", "localhost")
    )
    called = later.call(COMPILE, folder)
    assert (called.outcome, called.reason) == ("compiled", None)


@pytest.mark.parametrize("more", [{}, {"kernel": "x.c"}])
def test_a_purge_by_key_takes_the_pieces_whatever_else_it_asks(online, new_machine, project, more):
    with new_machine() as machine:
        key = machine.call("gcc -c x.c", project({"x.c": "int large[5 << 18] = {$N};"})).key
    purged = online.http.post("/v1/purges", json={"key": key} | more).raise_for_status().json()
    assert purged["stored"] == 3


def test_an_entry_is_listed_with_its_flags_and_its_writer(online, new_machine, project):
    key = new_machine().call(COMPILE, project(FILES)).key
    [(route, kernel, writer)] = online.sql(
        "SELECT route, kernel, writer FROM requests WHERE key = ?", key
    )
    assert (route, kernel) == ("cc", "x.c") and writer
    page = online.http.get(f"/v1/dashboard/entries/{key}").raise_for_status().json()
    assert page["facts"] == {"Options": "-Ia -Ib x.c -c"}


def test_verify_does_not_call_an_entry_identical_that_no_worker_can_build(
    online, new_machine, project
):
    with new_machine() as machine:
        key = machine.call(COMPILE, project(FILES)).key
    wait_until(lambda: online.sql("SELECT key FROM requests WHERE key = ?", key))
    assert online.http.post(f"/v1/requests/{key}/verify").status_code == 409
    sample = online.http.get("/v1/sample", params={"limit": 10_000}).raise_for_status().json()
    assert key not in [each["key"] for each in sample]


def test_a_token_that_only_reads_gets_hits_and_keeps_its_own(tmp_path, new_machine, project):
    def secret(name, *flags):
        return uploads.create_token(tmp_path, name, *flags)["Authorization"].split()[1]

    writes, reads = secret("ci", "--upload"), secret("user", "--role=read")
    with Service(tmp_path, "--workers", "0", "--require-tokens") as service:
        settings, folder = {"CUKILN_URL": service.url, "CUKILN_STRICT": "1"}, project(FILES)
        with new_machine(CUKILN_TOKEN=reads, **settings) as reader:
            assert reader.call(COMPILE, folder).reason == CcReason.NOT_UPLOADED
            assert reader.call(COMPILE, folder).outcome == "local_hit"
        for token, outcome in ((writes, "compiled"), (reads, "hit")):
            with new_machine(CUKILN_TOKEN=token, **settings) as machine:
                assert machine.call(COMPILE, folder).outcome == outcome


@pytest.mark.usefixtures("no_store")  # whose queue has a bound of its own, of 256 MiB
def test_an_object_of_100_mb_is_shared_in_bounded_memory(tmp_path, new_machine, project):
    def peak_of(process):
        with open(f"/proc/{process.pid}/status") as status:
            return next(int(line.split()[1]) << 10 for line in status if "VmHWM" in line)

    # Random bytes, so that no piece shrinks. The linker copies them from a library.
    folder = project({"x.c": "extern char data[]; char* x = data;"})
    write(
        folder, {"data.s": '.data\n.globl data\ndata: .incbin "data"\n.section .note.GNU-stack\n'}
    )
    (folder / "data").write_bytes(os.urandom(100 * MIB))
    assert (
        stock("gcc -c data.s", folder).status
        == stock("ar rcs libdata.a data.o", folder).status
        == 0
    )
    command, made = "gcc -shared -fPIC x.c -o x.so -L. -ldata", []
    with Service(tmp_path, "--workers", "0", "--memory-mb", "8") as service:
        at_rest = peak_of(service.process)
        for outcome in ("compiled", "hit"):
            with new_machine(CUKILN_URL=service.url, CUKILN_PREFETCH="0") as machine:
                called = machine.call(command, folder)
                assert (called.status, called.outcome) == (0, outcome)
                assert peak_of(*machine.helpers) < 100 * MIB, outcome
            made.append((folder / "x.so").read_bytes())
            (folder / "x.so").unlink()
        assert made[0] == made[1] and len(made[0]) > 100 * MIB
        assert peak_of(service.process) - at_rest < 100 * MIB

        [(piece,), *others] = service.sql("SELECT key FROM requests WHERE key != ?", called.key)
        service.evict(piece)
        with new_machine(CUKILN_URL=service.url, CUKILN_PREFETCH="0") as machine:
            assert machine.call(command, folder).outcome == "compiled"
        assert (folder / "x.so").read_bytes() == made[0]
        purged = service.http.post("/v1/purges", json={"key": called.key}).json()
        assert purged["stored"] == 2 + len(others)

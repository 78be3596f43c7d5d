"""What a job can do, tried on files, listeners and processes that the test itself made.

A client never sends an impure static expression, so these requests are edited by hand.
"""

import socket
import subprocess
import time
from pathlib import Path

import pytest

from cukiln_core.entries import CachedResult
from cukiln_core.replies import frame
from cukiln_core.requests import key_of
from tests.support.assemblers import wrapper
from tests.support.kernels import bytecode, filling, load, signature
from tests.support.requests import last_line, source_request, toolchain_of
from tests.support.service import Service, is_gone, of_the_living, wait_until


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("sandbox")


@pytest.fixture(scope="module")
def limited(folder):
    assembler = wrapper(
        folder / "tileiras",
        f"""
        [ -e '{folder}/endless' ] && {{ sleep 777 & sleep 778; }}
        [ -e '{folder}/curious' ] && {{ cat '{folder}/private' >&2; exit 3; }}""",
    )
    flags = ["--workers", "1", "--job-seconds", "3", "--job-memory-mb", "1500"]
    variables = {"CUTILE_TILEIRAS_PATH": assembler, "A_SECRET": "hunter2"}
    with Service(folder / "data", *flags, **variables) as service:
        assert service.stats()["workers"][0]["missing_confinement"] == []
        yield service


@pytest.fixture(scope="module")
def evaluate(limited, folder):
    """Evaluates an expression in a job. Gives the failure's log, which shows the value or error."""
    plain = source_request(load(folder / "k.py", filling("1")).kernel, None, toolchain_of(limited))

    def run(expression):
        text = f"def kernel(x):\n    ct.static_assert(False, 'value: ' + repr({expression}))\n"
        request = plain._replace(functions=[plain.functions[0] | {"text": text}])
        response = limited.http.post("/v1/compile/source", json=request.to_json())
        return last_line(response)[0]["failure"]["log"].partition("\n")[0]

    return run


OS = "__import__('os')"


def test_a_job_can_compute_and_use_its_own_folder(evaluate):
    assert evaluate("open('scratch', 'w').write('abc')").endswith("value: 3")
    assert evaluate(f"{OS}.listdir('.')").endswith("value: []")


@pytest.mark.parametrize(
    "attempt",
    ["open({!r}).read()", "open({!r}, 'w')", OS + ".unlink({!r})", OS + ".chmod({!r}, 0o777)"],
)
def test_a_job_cannot_touch_other_files(evaluate, tmp_path, attempt):
    (private := tmp_path / "private").write_text("mine")
    before = private.stat()
    assert "Errno" in evaluate(attempt.format(str(private)))
    assert private.stat() == before


def test_the_assembler_cannot_read_other_files(limited, folder, new_client, cold, monkeypatch):
    (folder / "private").write_text("mine")
    (folder / "curious").touch()
    request = source_request(cold(), None, toolchain_of(limited))
    response = limited.http.post("/v1/compile/source", json=request.to_json())
    (folder / "curious").unlink()
    assert "Permission denied" in last_line(response)[0]["failure"]["log"]


@pytest.mark.parametrize("family", ["AF_INET", "AF_UNIX"])
def test_a_job_cannot_connect(evaluate, tmp_path, family):
    with socket.socket(getattr(socket, family)) as listener:
        listener.bind(("127.0.0.1", 0) if family == "AF_INET" else str(tmp_path / "s"))
        listener.listen()
        listener.setblocking(False)
        made = f"__import__('socket').socket({int(listener.family)})"
        assert "Errno" in evaluate(f"{made}.connect({listener.getsockname()!r})")
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_a_job_cannot_signal_fork_or_lift_its_limits(evaluate):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as bystander:
        assert "Errno" in evaluate(f"{OS}.kill({bystander.pid}, 9)")
        assert bystander.poll() is None
    assert "Errno" in evaluate(f"{OS}.fork()")
    assert "Errno" in evaluate("__import__('resource').setrlimit(9, (-1, -1))")


def test_a_job_inherits_no_variable_connection_or_trace_of_another_job(evaluate):
    assert evaluate(
        f"[name for name in {OS}.environ if 'SECRET' in name or 'REDIS' in name]"
    ).endswith("[]")
    is_socket = f"{OS}.path.exists(fd) and {OS}.fstat(fd).st_mode >> 12 == 12"
    assert evaluate(f"[fd for fd in range(200) if {is_socket}]").endswith("[]")
    evaluate("setattr(__import__('math'), 'left_behind', 1)")
    assert evaluate("hasattr(__import__('math'), 'left_behind')").endswith("False")


def test_limits_end_a_job_and_free_its_slot(evaluate):
    assert "MemoryError" in evaluate("len(bytearray(2 << 30))")
    assert evaluate("__import__('time').sleep(60)") == "ended at the job time limit of 3 s"
    assert evaluate(f"{OS}._exit(0)") == "the child ended with status 0 and no result"
    assert evaluate("1 + 1").endswith("value: 2")


def test_an_endless_assembler_and_its_child_are_both_ended(limited, folder, new_client, cold):
    request = source_request(kernel := cold(), None, toolchain_of(limited))
    before = limited.stored_cubins()
    (folder / "endless").touch()
    with limited.http.stream("POST", "/v1/compile/source", json=request.to_json()) as response:
        wait_until(lambda: len(limited.running("sleep")) == 2)
        started = limited.running("sleep")
        assert b"job time limit of 3 s" in response.read()
    (folder / "endless").unlink()
    wait_until(lambda: all(map(is_gone, started)))
    assert limited.stored_cubins() == before
    client = new_client(limited.url, CUTILE_TILEIRAS_PATH=folder / "tileiras")
    assert client.compile(kernel, signature(), "sm_90").outcome == "compiled"


def test_a_killed_fork_server_is_replaced(limited, evaluate):
    [worker] = limited.running("worker")
    [fork_server] = worker.children()
    fork_server.kill()
    wait_until(lambda: is_gone(fork_server))
    assert evaluate("1 + 1").endswith("value: 2")


def test_a_job_cannot_touch_the_folder_of_another(limited, evaluate):
    theirs = Path(evaluate(f"{OS}.getcwd()").partition("value: ")[2].strip("'"))
    wait_until(lambda: not theirs.exists())
    theirs.mkdir()  # as it was while that job ran
    try:
        assert "Permission denied" in evaluate(f"open('{theirs}/out.cubin', 'w')")
        assert "Permission denied" in evaluate(f"{OS}.listdir('{theirs}')")
    finally:
        theirs.rmdir()


def test_a_forged_result_cannot_affect_another_key(limited, folder, cold):
    toolchain = toolchain_of(limited)
    victim, forger = (source_request(cold(), None, toolchain) for _ in range(2))
    said = {"symbols": ["x"], "warnings": [], "reached": []}
    forged = frame(said | dict.fromkeys(["key", "bytecode_key"], key_of(victim)), bytecode(cold()))
    results = f"[fd for fd in range(3, 200) if {OS}.path.isfile(fd)]"
    forging = f"[{OS}.write(fd, {forged!r}) for fd in {results}] + [{OS}._exit(0)]"
    text = f"def kernel(x):\n    ct.static_assert(False, repr({forging}))\n"
    forger = forger._replace(functions=[forger.functions[0] | {"text": text}])

    def symbols_of(request):
        answer = last_line(limited.http.post("/v1/compile/source", json=request.to_json()))[1]
        return CachedResult.from_bytes(answer, key_of(request)).intermediate.details["symbols"]

    assert symbols_of(forger) == ["x"]
    assert limited.http.get(f"/v1/entries/{key_of(victim)}").status_code == 404
    assert symbols_of(victim) != ["x"]


def spares_of(service):
    [worker] = service.running("worker")
    [fork_server] = worker.children()
    by_supervisor = of_the_living(fork_server.children(), lambda supervisor: supervisor.children())
    return [child for children in by_supervisor for child in children]


def pid_of_a_job(evaluate):
    return int(evaluate(f"{OS}.getpid()").partition("value: ")[2])


def next_spare(service, evaluate):
    """The one that is made after one more job."""
    evaluate("__import__('time').sleep(0.5)")  # meanwhile the other stages' spares are made
    earlier = {spare.pid for spare in spares_of(service)} | {pid_of_a_job(evaluate)}
    [spare] = wait_until(lambda: [each for each in spares_of(service) if each.pid not in earlier])
    return spare


def test_a_spare_childs_time_limit_starts_with_its_job(limited, evaluate):
    spare = next_spare(limited, evaluate)
    time.sleep(3.5)
    assert pid_of_a_job(evaluate) == spare.pid


def test_a_spare_child_that_died_costs_no_job(limited, evaluate):
    spare = next_spare(limited, evaluate)
    spare.kill()
    wait_until(lambda: not spare.is_running())
    assert evaluate("2 + 2").endswith("value: 4")


def test_a_child_that_a_signal_ends_is_reported_and_leaves_no_folder(limited, evaluate):
    spare = next_spare(limited, evaluate)
    folder = Path(wait_until(lambda: "cukiln-job-" in spare.cwd() and spare.cwd()))
    crash = "__import__('ctypes').string_at(0)"
    assert evaluate(crash) == "the child ended with status -11 and no result"
    wait_until(lambda: not folder.exists())

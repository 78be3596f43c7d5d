"""Whatever goes wrong in cuKiln's own code, the program goes on, and can find out why."""

import contextlib
import ctypes
import errno
import fcntl
import gc
import os
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import cukiln
from cukiln import CompileOptions
from tests.support import programs
from tests.support.kernels import export, filling, launch_compile, signature, stock
from tests.support.network import Relay
from tests.support.nvrtc import storing
from tests.support.service import wait_until


@pytest.fixture
def lenient(service, new_client):
    return new_client(service.url)


@pytest.fixture
def _bug_in_capture(monkeypatch):
    monkeypatch.setattr(
        "cukiln_compilers.cutile.adapter.library.is_plain_function", lambda _: 1 / 0
    )


@pytest.mark.usefixtures("_bug_in_capture")
def test_a_bug_costs_one_warning_and_a_counted_reason(service, lenient, cold, warnings_of):
    kernels, before = [cold(), cold()], service.stats()["reasons"].get("error in cuKiln", 0)
    results = [lenient.compile(kernel, signature(), "sm_90") for kernel in kernels]
    assert [result.cubin for result in results] == [export(kernel) for kernel in kernels]
    assert {(result.outcome, result.reason) for result in results} == {
        ("fallback", "error in cuKiln")
    }
    [warning] = warnings_of()
    assert "ZeroDivisionError" in warning
    lenient.close()
    assert service.stats()["reasons"]["error in cuKiln"] == before + 2


@pytest.mark.parametrize(
    "options",
    [
        CompileOptions().debug_info("full"),
        CompileOptions().debug_info("none").opt_level(1),
        CompileOptions().sanitize_memcheck(),
        CompileOptions().hints({"sm_90": cukiln.SMHints(occupancy=2)}),
    ],
    ids=["debug", "level", "memcheck", "hints"],
)
def test_the_stock_compiler_is_given_the_mode(request, real_paths, lenient, cold, options):
    served = lenient.compile(kernel := cold(), signature(), "sm_90", options)
    request.getfixturevalue("_bug_in_capture")
    by_stock = lenient.compile(kernel, signature(), "sm_90", options)
    assert (served.outcome, by_stock.outcome) == ("compiled", "fallback")
    assert (by_stock.cubin, by_stock.mode, by_stock.symbol) == (
        served.cubin,
        served.mode,
        served.symbol,
    )


@pytest.mark.usefixtures("_bug_in_capture")
def test_strict_mode_and_checked_kernels_do_not_go_to_stock(service, new_client, cold):
    with pytest.raises(ZeroDivisionError):
        new_client(service.url).compile(cukiln.checked(cold()), signature(), "sm_90")
    with pytest.raises(cukiln.CacheError, match="error in cuKiln: ZeroDivisionError"):
        new_client(service.url, CUKILN_STRICT=1).compile(cold(), signature(), "sm_90")


def test_the_debug_log_shows_lookups_tracebacks_and_slow_paths(online, write):
    unsendable = write(filling("V", "class Half(float): pass\nV = Half(0.5)"))
    impure = write(filling("ct.static_eval(hash(3))"))
    code = programs.compiling(unsendable.__file__) + programs.compiling(impure.__file__)
    code += "import cukiln_compilers.cutile.adapter.library as library\n"
    code += "library.is_plain_function = lambda _: 1 / 0\n"
    code += programs.compiling(write(filling()).__file__)
    ran = programs.finish(programs.start(code, CUKILN_STRICT=0, CUKILN_LOG_LEVEL="debug"))
    assert f"`V` at {unsendable.__file__}:6: an instance of Half" in ran.stderr
    assert f"static_eval at {impure.__file__}:5: hash(3)" in ran.stderr
    assert ran.stderr.count("not in the local cache") == ran.stderr.count("the server says") == 2
    assert "in _function\n" in ran.stderr.partition("Traceback")[2]
    quiet = programs.finish(programs.start(code, CUKILN_STRICT=0))
    assert (quiet.returncode, quiet.stderr.count("\n")) == (0, 1)


def test_a_removed_working_folder_changes_nothing(client, cold, tmp_path, monkeypatch):
    kernel = cold()
    monkeypatch.syspath_prepend("")
    (gone := tmp_path / "gone").mkdir()
    with contextlib.chdir(gone):
        gone.rmdir()
        results = [
            client.compile(kernel, signature(), "sm_90"),
            client.compile_nvrtc(storing(), cukiln.NvrtcOptions(extra=["-Iinclude"])),
        ]
    assert [result.outcome for result in results] == ["compiled", "compiled"]


def test_forbidden_sockets_are_tried_once(lenient, cold, monkeypatch, warnings_of):
    def forbid(*_, **__):
        raise RuntimeError("no network in this test")

    monkeypatch.setattr(socket, "getaddrinfo", forbid)
    for kernel in (cold(), cold()):
        assert lenient.compile(kernel, signature(), "sm_90").cubin == stock(kernel)
    [warning] = warnings_of()
    assert "no network in this test" in warning


def test_an_exception_from_another_thread_reaches_the_program(lenient, cold, monkeypatch):
    class Deadline(Exception):
        pass

    def be_interrupted(_):
        target = ctypes.c_ulong(threading.get_ident())
        ctypes.pythonapi.PyThreadState_SetAsyncExc(target, ctypes.py_object(Deadline))
        time.sleep(0)

    monkeypatch.setattr("cukiln_compilers.cutile.adapter.library.is_plain_function", be_interrupted)
    with pytest.raises(Deadline):
        lenient.compile(cold(), signature(), "sm_90")


def test_an_earlier_exception_of_the_program_is_not_raised_again(new_client, cold):
    def ring(*_):
        raise TimeoutError

    previous = signal.signal(signal.SIGUSR1, ring)
    try:
        signal.raise_signal(signal.SIGUSR1)
    except TimeoutError:
        client = new_client(CUKILN_CACHE_DIR=f"{__file__}/not a folder")
        assert client.compile(cold(), signature(), "sm_90").outcome == "fallback"
    finally:
        signal.signal(signal.SIGUSR1, previous)


def test_threads_may_parse_while_the_collector_runs_python(client, write):
    body = "".join(f"    v{n} = (x.shape[0] + {n}) * 2\n" for n in range(60))
    values = ("3", "ct.static_eval(hash(3))")
    kernels = [write(f"{filling(values[n % 2])}    # {n}\n{body}").kernel for n in range(24)]
    options = CompileOptions().debug_info("none")
    gc.callbacks.append(lambda *_: time.sleep(0))
    try:
        with ThreadPoolExecutor(4) as pool:
            results = [
                *pool.map(lambda k: client.compile(k, signature(), "sm_90", options), kernels)
            ]
    finally:
        gc.callbacks.pop()
    assert [result.route for result in results] == ["source", "bytecode"] * 12


def test_the_local_cache_works_without_locks(client, cold, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSYS, "no locks")

    monkeypatch.setattr(fcntl, "flock", refuse)
    client.compile(cold(), signature(), "sm_90")
    kernel, before = cold(), len(os.listdir("/proc/self/fd"))
    outcomes = [client.compile(kernel, signature(), "sm_90").outcome for _ in range(2)]
    assert outcomes == ["compiled", "local_hit"]
    assert len(os.listdir("/proc/self/fd")) <= before


def test_with_no_home_there_is_no_local_cache(online, cold, tmp_path, monkeypatch, warnings_of):
    for name in ("HOME", "XDG_CACHE_HOME", "CUKILN_CACHE_DIR"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
    monkeypatch.chdir(tmp_path)
    cukiln.install()
    for kernel in (cold(), cold()):
        launch_compile(kernel)
    [warning] = warnings_of()
    assert ("no home folder" in warning, os.listdir()) == (True, [])


def test_a_report_that_fails_is_sent_again(service, new_client, cold, monkeypatch, warnings_of):
    monkeypatch.setattr("multiprocessing.parent_process", lambda: True)  # a child reports sooner
    kernel, job = cold(), f"resent-{time.time()}"
    with Relay(service.port) as relay:
        new_client(relay.url).compile(kernel, signature(), "sm_90")
        monkeypatch.setenv("CUKILN_JOB", job)
        relay.fault = "gateway"
        with cukiln.Client(relay.url) as client:
            assert client.compile(kernel, signature(), "sm_90").outcome == "local_hit"
            wait_until(lambda: "/v1/reports" in relay.paths())
            relay.fault = None
            wait_until(lambda: service.http.get("/v1/requests", params={"job": job}).json())
        assert warnings_of() == []

        relay.fault = "gateway"
        with cukiln.Client(relay.url) as client:
            client.compile(kernel, signature(), "sm_90")
    [warning] = warnings_of()
    assert "usage was not reported" in warning

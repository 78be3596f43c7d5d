"""Each call that the client makes to the system or the parser goes wrong in turn."""

import ast
import builtins
import contextlib
import errno
import fcntl
import inspect
import io
import itertools
import linecache
import os
import random
import shutil
import signal
import socket
import subprocess
import sys
import threading
from collections import Counter

import pytest

import cukiln
from cukiln_compilers.cutile.adapter import entry_points
from cukiln_compilers.cutile.adapter.definitions import parse_definition, uses_in
from tests.support.kernels import bytecode, export, filling, launch_compile, load, new_number
from tests.support.network import unused_url
from tests.support.nvrtc import direct, storing
from tests.support.service import wait_until

CALLS = {
    os: "access getcwd listdir lstat mkdir open pread pwrite replace scandir stat unlink utime",
    builtins: "open",
    io: "open",
    fcntl: "flock",
    socket: "getaddrinfo",
    socket.socket: "__init__ connect recv send",
    subprocess.Popen: "__init__",
    ast: "parse",
    inspect: "findsource",
}
ERRORS = (
    lambda: OSError(errno.EIO, "injected"),
    lambda: OSError(errno.EMFILE, "injected"),
    lambda: TimeoutError("injected"),
    lambda: RuntimeError("injected"),
    lambda: SystemError("injected"),
    lambda: MemoryError("injected"),
)
# One line looks at each of the toolkit's 2,459 headers.
MAX_CALLS_FROM_ONE_LINE = 3


class Injector:
    """Calls `action` in place of the client's nth call."""

    def __init__(self, monkeypatch, is_direct_only=False):
        self._is_direct_only = is_direct_only
        self.arm(None, None)
        for owner, names in CALLS.items():
            for name in names.split():
                monkeypatch.setattr(owner, name, self._wrapped(getattr(owner, name)))

    def arm(self, nth, action):
        self._nth, self._action, self._count = nth, action, itertools.count()
        self._lines, self.place = Counter(), None
        self._earlier_threads = {*threading.enumerate()} - {threading.main_thread()}

    def _wrapped(self, real):
        def call(*arguments, **named):
            is_armed = self._action and threading.current_thread() not in self._earlier_threads
            if is_armed and (line := self._clients_line(sys._getframe(1))):
                self._lines[line, real] += 1
                if (
                    self._lines[line, real] <= MAX_CALLS_FROM_ONE_LINE
                    and next(self._count) == self._nth
                ):
                    self.place, action, self._action = (real.__name__, line), self._action, None
                    action()
            return real(*arguments, **named)

        return call

    def _clients_line(self, frame):
        """With the line that called it, so that each user of a shared function counts."""
        while frame and not self._is_direct_only and package_of(frame) in sys.stdlib_module_names:
            frame = frame.f_back
        if frame and package_of(frame).startswith("cukiln"):
            return tuple((each.f_code.co_name, each.f_lineno) for each in (frame, frame.f_back))
        return None


def package_of(frame):
    return frame.f_globals.get("__name__", "").partition(".")[0]


def open_descriptors():
    return set(os.listdir("/proc/self/fd"))


@pytest.fixture(params=["hit", "local hit", "bytecode route", "no server", "tile ir", "cuda c++"])
def program(request, real_paths, service, tmp_path, new_cache, monkeypatch):
    """Gives a function that runs a new program, and the cubin that it must get.

    Paths are real, so that the cubin is the same whether the cache or the stock compiler makes it.
    """
    way, path, warm = request.param, tmp_path / "k.py", new_cache()
    unsendable = " + ct.static_eval(hash(0))" if way == "bytecode route" else ""
    kernel = load(path, filling("one()" + unsendable, f"def one(): return {new_number()}")).kernel
    stock, tile_ir = export(kernel), bytecode(kernel)
    (tmp_path / "include").mkdir()
    (tmp_path / "include/value.h").write_text(f"#define VALUE {new_number()}")
    source = storing("VALUE", '#if __has_include("value.h")\n#include "value.h"\n#endif')
    flags = ["-arch=sm_90", f"-I{tmp_path}/include"]
    monkeypatch.setenv("CUKILN_URL", unused_url() if way == "no server" else service.url)

    def run(cache=None):
        if not cache:
            cache = shutil.copytree(warm, tmp_path / f"cache-{new_number()}")
        monkeypatch.setenv("CUKILN_CACHE_DIR", str(cache))
        for forget in (linecache.clearcache, parse_definition.cache_clear, uses_in.cache_clear):
            forget()
        if way in ("tile ir", "cuda c++"):
            with cukiln.Client() as client:
                if way == "tile ir":
                    return client.compile_tileir(tile_ir, "sm_90").cubin
                return client.compile_nvrtc(source, cukiln.NvrtcOptions(extra=flags)).cubin
        cukiln.install()
        try:
            return launch_compile(load(path).kernel)[0]
        finally:
            cukiln.uninstall()

    run(warm if way == "local hit" else None)
    if way == "tile ir":
        return run, export(kernel, debug_info="none")
    return run, direct(source, *flags)[1] if way == "cuda c++" else stock


def test_the_program_gets_stocks_cubin_and_nothing_leaks(program, monkeypatch, caplog):
    (run, stock), injector, seeded = program, Injector(monkeypatch), random.Random(12)
    before = open_descriptors()

    def fail():
        raise seeded.choice(ERRORS)()

    for nth in itertools.count():
        caplog.clear()
        injector.arm(nth, fail)
        assert run() == stock, injector.place
        if not (place := injector.place):
            break
        injector.arm(None, None)
        with contextlib.suppress(AssertionError):
            wait_until(lambda: open_descriptors() <= before, 5)
        assert open_descriptors() <= before, place
        assert sum("injected" in record.getMessage() for record in caplog.records) <= 1, place
    assert nth > 15


def test_what_a_signal_handler_raises_reaches_the_program(
    no_prefetch, program, monkeypatch, warnings_of
):
    """At the client's own calls. Python's library swallows some errors, as it does for stock.

    A prefetch's calls would send the signal while the program is anywhere, even in that library.
    """
    (run, _), injector = program, Injector(monkeypatch, is_direct_only=True)

    def ring(*_):
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)
        raise TimeoutError("the program's own")

    def interrupt():
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
        wait_until(lambda: signal.getsignal(signal.SIGUSR1) is not ring)

    for nth in itertools.count():
        signal.signal(signal.SIGUSR1, ring)
        injector.arm(nth, interrupt)
        try:
            run()
        except TimeoutError as error:
            assert str(error) == "the program's own"
        else:
            assert not injector.place
            break
    signal.signal(signal.SIGUSR1, signal.SIG_DFL)
    assert nth > 10
    assert not [warning for warning in warnings_of() if "program's own" in warning]


def test_an_interrupted_install_leaves_no_hook_behind(monkeypatch):
    from cuda.tile import _compile

    def interrupt():
        raise KeyboardInterrupt

    stock = _compile.compile_tile
    monkeypatch.setattr(entry_points, "start_watching", interrupt)
    with pytest.raises(KeyboardInterrupt):
        cukiln.install()
    cukiln.uninstall()
    assert _compile.compile_tile is stock

"""`cukiln serve` from start to stop."""

import re
import signal
import subprocess
import sys

import psutil
import pytest

from tests.support.kernels import signature
from tests.support.service import CUKILN, Service, is_gone, of_the_living, wait_until


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_nothing_outlives_it_and_a_restart_is_warm(tmp_path, new_client, cold, how):
    kernel = cold()
    with Service(tmp_path / "a folder with spaces, 100% é", "--workers", "1") as service:
        client = new_client(service.url, CUKILN_STRICT=1, CUKILN_CACHE_DIR="off")
        first, counted = client.compile(kernel, signature(), "sm_90"), service.runs()
        parts = service.descendants()
        assert len(parts) >= 4  # two Redis instances, the worker and its fork server
        status = service.stop(how)
        if how != signal.SIGKILL:
            assert status == 0
            assert "Traceback" not in service.output
        wait_until(lambda: all(map(is_gone, parts)))

        service.start()
        second = client.compile(kernel, signature(), "sm_90")
        assert (second.outcome, second.cubin, service.runs()) == ("hit", first.cubin, counted)


def test_it_listens_on_loopback_alone(service):
    everything = [psutil.Process(service.process.pid), *service.descendants()]
    by_process = of_the_living(everything, psutil.Process.net_connections)
    listening = [c.laddr for theirs in by_process for c in theirs if c.status == "LISTEN"]
    assert set(listening) == {("127.0.0.1", int(service.port))}
    assert "cukiln run -- python" in service.output


def test_dead_parts_are_started_again(tmp_path, new_client, cold):
    with Service(tmp_path, "--workers", "1") as service:
        of_the_living(service.descendants(), psutil.Process.kill)

        def is_served():
            return (
                new_client(service.url).compile(cold(), signature(), "sm_90").outcome == "compiled"
            )

        wait_until(is_served, 60)


def test_an_unreadable_snapshot_is_set_aside(tmp_path):
    (tmp_path / "entries.rdb").write_bytes(b"REDIS9999 from the future")
    with Service(tmp_path, "--workers", "0") as service:
        assert "starting with an empty cache" in service.output
    assert (tmp_path / "entries.unreadable").exists()


def test_a_worker_can_join_a_server_that_has_none(no_uploads, tmp_path, new_client, cold):
    with Service(tmp_path, "--workers", "0") as service:
        cache, queue = re.findall(r"unix://\S+", service.output)
        flags = ["--redis-cache-url", cache, "--redis-queue-url", queue, "--slots", "1"]
        with subprocess.Popen([*CUKILN, "worker", *flags]) as worker:
            try:
                wait_until(lambda: service.stats()["workers"])
                result = new_client(service.url).compile(cold(), signature(), "sm_90")
            finally:
                worker.terminate()
        assert (result.outcome, worker.returncode) == ("compiled", 0)
        assert service.stats()["workers"] == []


def refusal(*flags, **options):
    ran = subprocess.run([*CUKILN, "serve", *flags], capture_output=True, text=True, **options)
    assert ran.returncode != 0
    assert "Traceback" not in ran.stderr
    return ran.stderr


def test_what_stops_it_from_starting_is_named(service, tmp_path, monkeypatch):
    assert "Address already in use" in refusal("--port", service.port, "--data-dir", tmp_path)
    (tmp_path / "cukiln.sqlite").write_text("not a database, and long enough to be sure of it")
    assert "file is not a database" in refusal("--port", "0", "--data-dir", tmp_path)
    assert "cannot use" in refusal("--port", "0", "--data-dir", tmp_path / "cukiln.sqlite")
    monkeypatch.setenv("CUTILE_TILEIRAS_PATH", "/bin/false")
    assert "/bin/false does not work" in refusal("--port", "0", "--data-dir", tmp_path / "new")


def test_a_kernel_without_confinement_is_announced(tmp_path, new_client, cold):
    """The service itself runs under a filter that takes Landlock and seccomp away."""
    hide = """
import errno, os, sys, pyseccomp as s
rules = s.SyscallFilter(s.ALLOW)
for call in (444, "seccomp"):  # 444 is landlock_create_ruleset everywhere
    rules.add_rule(s.ERRNO(errno.ENOSYS), call)
rules.add_rule(s.ERRNO(errno.EINVAL), "prctl", s.Arg(0, s.EQ, 22))
rules.load()
os.execv(sys.argv[1], sys.argv[1:])
"""
    with Service(tmp_path, "--workers", "1", launcher=[sys.executable, "-c", hide]) as service:
        assert "landlock is not available here" in service.output
        assert service.stats()["workers"][0]["missing_confinement"] == ["landlock", "seccomp"]
        assert service.stats()["workers"][0]["toolchain"]["nvrtc"] is None
        assert new_client(service.url).compile(cold(), signature(), "sm_90").outcome == "compiled"

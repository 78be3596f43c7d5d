"""Workers on a kernel that lacks Landlock or seccomp, which a filter of the test's own mimics."""

import asyncio

from cukiln_compilers.all_compilers import queues_of
from cukiln_compilers.cutile.compiler import FRONTEND
from cukiln_worker.sandbox.confinement import Limits
from cukiln_worker.sandbox.probe import find_escapes
from cukiln_worker.sandbox.runner import Sandbox
from tests.support.kernels import signature
from tests.support.service import wait_until

LACKING = """
import errno, pyseccomp as s
rules = s.SyscallFilter(s.ALLOW)
rules.add_rule(s.ERRNO(errno.ENOSYS), "landlock_create_ruleset")
if {seccomp_too}:
    rules.add_rule(s.ERRNO(errno.ENOSYS), "seccomp")
    rules.add_rule(s.ERRNO(errno.ENOSYS), "prctl", s.Arg(0, s.EQ, 22))  # PR_SET_SECCOMP
rules.load()
"""


def test_a_confined_child_passes():
    sandbox = Sandbox(Limits(30, 8 << 30))
    try:
        assert (
            asyncio.run(find_escapes(sandbox, {"stage": "frontend", "toolkit": FRONTEND.find()}))
            == []
        )
    finally:
        sandbox.close()


def test_a_worker_that_fails_takes_only_assembler_jobs(farm, new_client, cold):
    with farm.worker(prelude=LACKING.format(seccomp_too=True), allow_unconfined=False) as worker:
        toolchain = farm.await_worker(worker)["toolchain"]
        assert (toolchain["frontend"], toolchain["nvrtc"]) == ("", None)
        assert [*queues_of(worker.heartbeat(farm.queue).toolchain).values()] == ["assembler"]
        for deed in ("read a file", "empty a file", "connect to a listener", "signal a process"):
            assert f"a job could {deed}" in worker.output
        wait_until(lambda: len(farm.service.stats()["workers"]) == 1)
        client = new_client(farm.service.url, CUTILE_TILEIRAS_PATH=farm.assembler)
        with farm.service.expect_runs(frontend=0, assembler=1):
            assert client.compile(cold(), signature(), "sm_90").outcome == "compiled"


def test_unless_that_is_allowed(farm):
    with farm.worker(prelude=LACKING.format(seccomp_too=False)) as worker:
        view = farm.await_worker(worker)
        assert view["toolchain"]["frontend"] and view["missing_confinement"] == ["landlock"]
        assert "(a job could read a file); running source anyway" in worker.output

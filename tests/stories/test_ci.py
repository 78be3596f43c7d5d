import json
import sys
import uuid

import pytest

import cukiln
from tests.support.assemblers import wrapper
from tests.support.kernels import filling, signature
from tests.support.runs import command
from tests.support.service import Service

EXPORT = "from tests.support.kernels import *; export(load({!r}).kernel)"


@pytest.fixture
def job():
    return f"nächtlich & 100% '{uuid.uuid4()}'"


def test_run_writes_its_summary_and_holds_a_hit_rate(online, write, tmp_path):
    files = "--json", tmp_path / "run.json", "--markdown", tmp_path / "run.md"
    program = "--", sys.executable, "-c", EXPORT.format(write(filling()).__file__)
    cold, warm = (command("run", *files, "--min-hit-rate", "90%", *program) for _ in "12")
    assert (cold.returncode, warm.returncode) == (3, 0)
    assert "the hit rate, 0.0%, is below 90%" in cold.stderr
    written = json.loads((tmp_path / "run.json").read_text())
    seconds = {name: written.pop(name) for name in ("waited", "saved")}
    assert 0 < seconds["waited"] < written.pop("seconds")
    assert written == {
        "compilers": [{"name": "cuTile", "outcomes": {"local_hit": 1}} | seconds],
        "advice": [],
        "failed": 0,
        "failures": [],
        "url": warm.stderr.split()[-1],
        "outcomes": {"local_hit": 1, "hit": 0, "joined": 0, "compiled": 0, "fallback": 0},
        "hit_rate": 1,
        "reasons": {},
        "misses": [],
    }
    table = (tmp_path / "run.md").read_text()
    assert table.index("| 0.0 s | 1 compiled |") < table.index("hit rate 100.0%")


@pytest.mark.parametrize(
    ("flags", "program", "status"),
    [
        (["--min-hit-rate", "50"], "exit 7", 7),
        (["--min-hit-rate", "50"], "true", 3),
        (["--min-hit-rate", "101"], "echo ran", 2),
        (["--json", "/"], "echo ran", 2),
    ],
)
def test_the_exit_status_of_run(flags, program, status):
    ran = command("run", *flags, "--", "sh", "-c", program)
    assert (ran.returncode, ran.stdout) == (status, "")


def test_a_prewarmed_target_and_mode_are_hits(online, new_client, cold, job):
    kernel = cold()
    new_client().compile(cold(), signature(), "sm_90")
    new_client(CUKILN_JOB=job).compile(kernel, signature(), "sm_90")
    before = online.stats()["outcomes"]
    flags = "--job", job, "--target", "sm_100", "--mode", "O1", "--mode", "debug"
    with online.expect_runs(frontend=2, assembler=2):
        first, second = command("prewarm", *flags), command("prewarm", *flags)
    assert (first.returncode, first.stderr) == (0, "")
    assert "compiled        2" in first.stdout
    assert "already cached  2" in second.stdout
    after = online.stats()["outcomes"]
    assert (after["compiled"], after["hit"]) == (before["compiled"], before["hit"])
    options = cukiln.CompileOptions()
    for mode in (options.opt_level(1).debug_info("none"), options.debug_info("full")):
        assert new_client().compile(kernel, signature(), "sm_100", mode).outcome == "hit"


def test_a_jobs_local_hits_are_replayed_too(online, new_client, new_cache, cold, job):
    kernel, folder = cold(), new_cache()
    for label in ("", job):
        with new_client(CUKILN_JOB=label, CUKILN_CACHE_DIR=folder) as client:
            result = client.compile(kernel, signature(), "sm_90")
    assert result.outcome == "local_hit"
    [listed] = online.http.get("/v1/requests", params={"job": job}).json()
    assert (listed["key"], listed["uses"]) == (result.key, 1)


def test_what_cannot_be_replayed_is_named(online, new_client, cold, job):
    no_lines = cukiln.CompileOptions().debug_info("none")
    new_client(CUKILN_JOB=job).compile(cold(), signature(), "sm_90", no_lines)
    for flags, status, said in [
        (["--job", job, "--mode", "debug"], 1, "skipped 'kernel': it was recorded without line"),
        (["--job", job, "--target", "sm_11"], 1, "unknown target sm_11"),
        (["--job", job, "--target", "hopper"], 2, "looks like sm_90"),
        (["--job", "never ran"], 2, "no request is recorded"),
    ]:
        ran = command("prewarm", *flags)
        assert (ran.returncode, said in ran.stderr) == (status, True), ran.stderr


def test_prewarming_for_a_new_toolchain(tmp_path, new_client, cold):
    kernel, assembler = cold(), wrapper(tmp_path / "tileiras", "true")
    with Service(tmp_path / "data", "--workers", "1") as service:
        new_client(service.url).compile(kernel, signature(), "sm_90")
    with Service(tmp_path / "data", "--workers", "1", CUTILE_TILEIRAS_PATH=assembler) as service:
        unfit = command("doctor", "--url", service.url, CUKILN_UPLOAD=0)
        assert (unfit.returncode, "none has this machine's tileiras" in unfit.stdout) == (1, True)
        assert command("prewarm", "--url", service.url, "--new-toolchain").returncode == 0
        client = new_client(service.url, CUTILE_TILEIRAS_PATH=assembler)
        assert client.compile(kernel, signature(), "sm_90").outcome == "hit"


def test_doctor_passes_a_sound_machine(online):
    ran = command("doctor")
    assert (ran.returncode, "FIX" in ran.stdout, "is confined" in ran.stdout) == (0, False, True)


def test_doctor_names_each_problem_and_its_fix(tmp_path):
    (tmp_path / "file").touch()
    ran = command(
        "doctor", CUKILN_CACHE_DIR=tmp_path / "file" / "cache", CUTILE_TILEIRAS_PATH="/bin/false"
    )
    assert ran.returncode == 1
    assert "set CUKILN_CACHE_DIR" in ran.stdout
    assert "run `cukiln serve`" in ran.stdout

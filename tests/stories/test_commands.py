"""That `why`, `purge`, `stats` and `doctor` take what users give them, and say what is so."""

import json
import os

import pytest

from tests.support.kernels import signature
from tests.support.projects import checkout, run
from tests.support.releases import older_cuda_tile, older_tileiras
from tests.support.runs import command
from tests.support.service import Service
from tests.support.uploads import create_token
from tests.support.with_cc import write as write_files


@pytest.fixture
def job():
    return os.environ["CUKILN_JOB"]


def test_the_key_that_why_prints_is_taken_by_why_and_purge(online, new_client, cold, job):
    key = new_client().compile(kernel := cold(), signature(), "sm_90").key
    line = command("why", "--job", job).stdout.splitlines()[0]
    assert key.startswith(shown := line.split()[2]) and len(shown) == 12
    assert command("why", shown).stdout.startswith(line)
    assert "of them stored  2" in command("purge", "--key", shown).stdout
    assert new_client().compile(kernel, signature(), "sm_90").outcome == "compiled"
    assert command("why", shown).stdout.splitlines()[0].endswith("kernel: purged")
    for wrong, said in {"0" * 12: "no recorded key begins with", "4f1c": "from 8 to 64"}.items():
        ran = command("purge", "--key", wrong)
        assert ran.returncode and said in ran.stderr


def test_why_gives_a_jobs_fallbacks_and_knows_a_mistyped_label(online, tmp_path, job):
    folder = write_files(tmp_path, {"x.c": f'char* job = "{job}";'})
    ran = command("run", "--", "gcc", "-c", folder / "x.c", "-o", folder / "x.o", CUKILN_UPLOAD=0)
    assert "unsetting CUKILN_UPLOAD would share them" in ran.stderr
    assert command("why", "--job", job).stdout.endswith(
        "fallback  x.c: compiled here, with no right to upload\n"
    )
    for words in (["why"], ["stats"], ["purge"]):
        ran = command(*words, "--job", f"{job}x")
        assert (ran.returncode, "no such job" in ran.stderr) == (1, True)


def test_stats_and_purge_take_one_job(online, new_client, cold, job):
    ours, theirs = cold(), cold()
    for label, kernel in ((job, ours), (job, ours), (f"{job}-other", theirs)):
        with new_client(CUKILN_JOB=label) as client:
            client.compile(kernel, signature(), "sm_90")
    stats = json.loads(command("stats", "--job", job, "--json").stdout)
    assert (stats["outcomes"]["compiled"], stats["hit_rate"]) == (1, 0.5)
    assert stats["saved_seconds"] > 0 < stats["compile_seconds"]
    assert "hit rate   50.0%" in command("stats", "--job", job).stdout
    assert "of them stored  2" in command("purge", "--job", job).stdout
    outcomes = [new_client().compile(each, signature(), "sm_90").outcome for each in (ours, theirs)]
    assert outcomes == ["compiled", "hit"]


def test_stats_and_metrics_have_every_compiler_and_each_uploader(online, tmp_path, job):
    folder = write_files(tmp_path, {"x.c": f'char* job = "{job}";'})
    before = online.stats()
    assert not command("run", "--", "gcc", "-c", folder / "x.c", "-o", folder / "x.o").returncode
    after, metrics = online.stats(), online.http.get("/metrics").text
    assert after["cc_runs"] - before["cc_runs"] == 1
    assert after["uploaders"]["owner"] - before["uploaders"].get("owner", 0) == 1
    assert f'cukiln_runs_total{{stage="cc"}} {after["cc_runs"]}.0' in metrics
    assert all(
        f'cukiln_uploads_total{{route="{route}"}}' in metrics for route in ("cc", "inductor")
    )
    assert all(name in command("stats").stdout for name in ("helion runs", "Uploads by writer"))


@pytest.mark.parametrize(
    ("other", "said"),
    [
        (older_tileiras, "another tileiras than this machine's"),
        (older_cuda_tile, ", and not 1.8.1"),
    ],
)
def test_doctor_objects_to_a_bundle_for_other_compilers(online, tmp_path, other, said):
    bundle = tmp_path / "bundle"
    assert not run(checkout(tmp_path), flags=["--export", bundle]).returncode
    given = {"CUKILN_URL": "off", "CUKILN_BUNDLES": bundle}
    assert command("doctor", **given).returncode == 0
    ran = command("doctor", PYTHONPATH=other(), **given)
    assert (ran.returncode, said in ran.stdout, "export it again" in ran.stdout) == (1, True, True)


def test_doctor_objects_to_a_bundle_for_a_c_compiler_that_is_not_here(tmp_path):
    folder, off = write_files(tmp_path, {"x.c": "int x;"}), {"CUKILN_URL": "off"}
    call = "gcc", "-c", folder / "x.c", "-o", folder / "x.o"
    assert not command("run", "--export", folder / "b", "--", *call, **off).returncode
    assert command("doctor", CUKILN_BUNDLES=folder / "b", **off).returncode == 0
    ran = command("doctor", CUKILN_BUNDLES=folder / "b", PATH=folder, CC="", CXX="", **off)
    assert "another nvcc, gcc or clang than those on PATH" in ran.stdout


def test_doctor_knows_which_labels_a_token_may_use(tmp_path):
    roles = {"fork": "--job-prefix=fork/", "reader": "--role=read"}
    tokens = {name: create_token(tmp_path, name, flag) for name, flag in roles.items()}
    with Service(tmp_path, "--workers=1", "--require-tokens") as service:

        def doctor(who, label):
            secret = tokens[who]["Authorization"].removeprefix("Bearer ")
            ran = command("doctor", CUKILN_URL=service.url, CUKILN_TOKEN=secret, CUKILN_JOB=label)
            return ran.returncode, "".join(n for n in ran.stdout.splitlines() if n[:3] == "FIX")

        assert doctor("fork", "fork/1") == doctor("reader", "") == (0, "")
        assert doctor("fork", "main") == (
            1,
            "FIX  job label     with this token, CUKILN_JOB must begin with fork/ (HTTP 403)",
        )
        assert "export and prewarm will miss them" in doctor("reader", "main")[1]

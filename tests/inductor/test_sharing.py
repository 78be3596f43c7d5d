"""Machines share traces and graphs, and the server treats them as any other entries."""

import os
import pickle
import re
import signal
import time
import zlib

import pytest

from cukiln_compilers.inductor import InductorReason as Why
from cukiln_compilers.inductor.request import InductorRequest
from cukiln_core.errors import Reason
from tests.support import network, releases, uploads, warm
from tests.support.service import CUKILN, Service, wait_until
from tests.support.with_cc import result_of

SINES = "say(torch.compile(lambda x: x.sin() * 2, fullgraph=True)(X), compiles())\n"
TRAINING = """
model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.GELU(), torch.nn.Linear(8, 2))
loss_of = torch.compile(lambda x: model(x).square().mean(), fullgraph=True)
for rows in (3, 5, 7):
    (loss := loss_of(torch.randn(rows, 4))).backward()
    say(loss, model[0].weight.grad)
with torch.no_grad():
    say(loss_of(torch.randn(9, 4)))
"""
HOLDING = "stop_while_compiling(os.environ['MARKER'])\n" + SINES


def entries_of(service, before=()):
    """Gives the key and the request of each trace and graph, by its kind."""
    rows = service.sql("SELECT key FROM requests WHERE route = 'inductor'")
    sent = {key: service.http.get(f"/v1/requests/{key}") for (key,) in rows if key not in before}
    return {each.json()["kind"]: key for key, each in sent.items()}


@pytest.fixture
def new_entries(service):
    before = {key for (key,) in service.sql("SELECT key FROM requests")}
    return lambda: wait_until(lambda: len(found := entries_of(service, before)) == 2 and found)


def test_a_new_machine_trains_and_infers_as_stock_does_without_inductor(torch, tmp_path):
    stock, program = torch.stock(TRAINING), TRAINING + "say(compiles())"
    # The second has yet to hash PyTorch.
    first, second = torch.run(program), torch.run(program, CUKILN_CACHE_DIR=tmp_path / "empty")
    assert (first.said, second.said) == ([*stock, 5], [*stock, 0])
    assert (first.outcomes, second.outcomes) == ({"compiled": 8}, {"hit": 8})
    assert "cuKiln: 5 graphs, 3 traces: 8 hit" in second.errors


def test_graphs_with_one_key_and_other_guards_stand_side_by_side(torch):
    program = """
        say(torch.compile(lambda x: x.sum(), dynamic=True)(torch.ones(N)), compiles())
    """
    sizes = 10, 100_000  # Inductor sums many numbers in another way, and guards that
    assert [torch.run(program, N=n).said for n in sizes] == [[[n, 1]] for n in sizes]
    assert [torch.run(program, N=n + 1).said for n in sizes] == [[[n + 1, 0]] for n in sizes]


def test_the_same_machine_needs_no_server(torch, new_cache):
    torch.run(SINES, CUKILN_CACHE_DIR=(cache := new_cache()))
    again = torch.run(SINES, CUKILN_CACHE_DIR=cache, CUKILN_URL="off")
    assert (again.said[0][1], again.outcomes) == (0, {"local_hit": 2})


def test_install_shares_graphs_only_if_the_variable_says_so(torch, service):
    program = "import cukiln\ncukiln.install()\n" + SINES

    def compiles(**variables):
        torch.forget_graphs()
        return torch.stock(program, CUKILN_URL=service.url, **variables)[0][1]

    assert [compiles(CUKILN_GRAPHS="share"), compiles(), compiles(CUKILN_GRAPHS="share")] == [
        1,
        1,
        0,
    ]


def test_without_the_flag_the_summary_says_what_it_would_save(torch):
    cold, again = (torch.run(SINES, ()) for _ in range(2))
    assert re.search(r"[\d.]+ s  --share-graphs would save a new machine", cold.errors)
    assert cold.summary["unshared_seconds"] > 0 and not cold.outcomes
    assert "--share-graphs" not in again.errors and again.said[0][1] == 0
    unshareable = "config.post_grad_custom_post_pass = lambda graph: None\n" + SINES
    assert "--share-graphs" not in torch.run(unshareable, ()).errors


@pytest.mark.parametrize(("fate", "compiles"), [("resume", 0), ("kill", 1), ("freeze", 1)])
def test_a_compile_is_awaited_unless_its_machine_is_lost(torch, tmp_path, fate, compiles):
    holder = torch.start(HOLDING, MARKER=(marker := tmp_path / "marker"))
    pid = int(wait_until(lambda: marker.exists() and marker.read_text(), 100))
    waiter = torch.start(SINES)
    time.sleep(3)
    assert waiter.process.poll() is None
    if fate == "resume":
        marker.unlink()
    else:
        os.kill(pid, signal.SIGKILL if fate == "kill" else signal.SIGSTOP)
    waited = waiter.finish()
    assert (waited.status, waited.said[0][1]) == (0, compiles)
    if fate == "freeze":
        marker.unlink()
        os.kill(pid, signal.SIGCONT)
    assert holder.finish().said == ([] if fate == "kill" else [[waited.said[0][0], 1]])


def test_a_holder_that_never_ends_costs_one_bounded_wait(torch, tmp_path):
    holder = torch.start(HOLDING, MARKER=(marker := tmp_path / "marker"))
    wait_until(marker.exists, 100)
    waited = torch.run(SINES, CUKILN_WAIT_SECONDS=0.1)
    assert waited.reasons == {Reason.HOLDER_SLOW: 1}
    marker.unlink()
    assert holder.finish().said == waited.said


@pytest.mark.parametrize("fault", ["stall", "refuse", "corrupt", "garbage"])
def test_a_broken_server_costs_one_warning(torch, service, fault):
    [[expected, _]] = torch.run(SINES).said
    with network.Relay(service.port) as relay:
        relay.fault = fault
        ran = torch.run(SINES, CUKILN_URL=relay.url, CUKILN_STRICT=0, CUKILN_WAIT_SECONDS=1)
    assert ran.said[0][0] == expected and len(re.findall("^cuKiln: .*; ", ran.errors, re.M)) == 1


def test_an_error_of_a_compile_is_stocks_and_is_not_stored(torch):
    program = """
        try:
            with config.patch({"cpp.inject_relu_bug_TESTING_ONLY": "compile_error"}):
                torch.compile(torch.relu)(X)
        except Exception as error:
            say(type(error).__name__, type(error.inner_exception).__name__, compiles())
    """
    stock = torch.stock(program)
    assert stock == [["InductorError", "CppCompileError", 1]]
    assert [torch.run(program).said for _ in range(2)] == [stock, stock]


def test_a_trace_whose_graph_is_purged_is_made_again(torch, service, new_entries):
    torch.run(SINES)
    result_of([*CUKILN, "purge", "--key", new_entries()["graph"], "--url", service.url])
    assert [torch.run(SINES).said[0][1] for _ in range(2)] == [1, 0]


def test_an_entry_that_cannot_be_loaded_is_passed_over_and_the_server_never_loads_one(
    torch, service, new_entries, tmp_path
):
    class Marking:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "loaded"),)

    expected = torch.run(SINES).said[0][0]
    for key in new_entries().values():
        sent = service.http.get(f"/v1/requests/{key}").json()
        entry = uploads.fetch(service, key).final
        service.http.post("/v1/purges", json={"key": key}).raise_for_status()
        outputs = entry.outputs | {"pickle": zlib.compress(pickle.dumps(Marking()))}
        built = uploads.Built(InductorRequest.from_json(sent), entry._replace(outputs=outputs))
        assert uploads.is_stored_by(service, built)
        service.http.get(f"/v1/dashboard/entries/{key}").raise_for_status()
        service.stored_file(key)
    assert not (tmp_path / "loaded").exists()
    assert [torch.run(SINES).said for _ in range(2)] == [[[expected, 1]], [[expected, 0]]]
    assert (tmp_path / "loaded").exists()


def test_a_token_that_only_reads_gets_hits_and_shares_nothing(torch, tmp_path):
    def secret(name, *flags):
        return uploads.create_token(tmp_path, name, *flags)["Authorization"].split()[1]

    writes, reads = secret("ci", "--upload"), secret("user", "--role=read")
    with Service(tmp_path, "--workers", "0", "--require-tokens") as service:
        tokens = reads, writes, reads
        runs = [torch.run(SINES, CUKILN_URL=service.url, CUKILN_TOKEN=each) for each in tokens]
    assert [each.outcomes for each in runs] == [{"fallback": 2}, {"compiled": 2}, {"hit": 2}]
    assert runs[0].reasons == {Why.NOT_UPLOADED: 2}


def test_strict_mode_fails_when_the_server_is_away(torch):
    ran = torch.run(SINES, status=1, CUKILN_URL=network.unused_url())
    assert "server away" in ran.errors and ran.summary["hit_rate"] == 0


def test_a_failure_has_its_class_on_the_server_though_nothing_is_shared(torch, service):
    code = "torch.compile(lambda x: x.sin(), backend=lambda *_: 1 / 0)(X)"
    address = torch.run(code, (), status=1).summary["url"].replace("#", "v1/dashboard")
    assert service.http.get(address).json()["compiles"][0]["log"] == "BackendCompilerFailed"


def test_a_warm_run_says_that_tracing_is_left(torch):
    ran = [torch.run(SINES) for _ in range(2)][-1]
    [advice], [row] = ran.summary["advice"], ran.summary["compilers"]
    assert "tracing" in advice["text"] and 0 < advice["seconds"] <= row["waited"]


def test_a_trace_that_waits_for_its_backward_pass_in_vain_is_counted(torch):
    ran = torch.run("torch.compile(torch.nn.Linear(4, 8))(torch.randn(3, 4))")
    assert (ran.outcomes, ran.reasons) == ({"compiled": 1, "fallback": 1}, {Why.NEVER_SAVED: 1})


def test_a_new_machine_prefetches_the_graphs_that_the_program_used(torch, service, tmp_path):
    program = SINES + "time.sleep(1)\n" + SINES.replace("sin", "cos")
    torch.run(program)
    service.stats()
    with network.Relay(service.port) as relay:
        ran = torch.run(program, CUKILN_URL=relay.url, CUKILN_CACHE_DIR=tmp_path / "empty")
    assert ran.outcomes == {"hit": 4}
    assert sum("/compile/" in path for path in relay.paths()) <= 2, relay.paths()


@pytest.mark.parametrize(("flags", "hits"), [(["--share-graphs"], 3), ([], 1)])
def test_a_bundle_is_whole_though_every_cache_was_warm(torch, tmp_path, new_cache, flags, hits):
    program = "config.cpp_cache_precompile_headers = False\n" + SINES
    given = {"CUKILN_CACHE_DIR": new_cache(), "CUKILN_FRONTENDS": "inductor,cc"}
    torch.run(program, flags, **given)
    torch.run(program, [*flags, "--export", bundle := tmp_path / "bundle"], **given)
    given |= {"CUKILN_CACHE_DIR": new_cache(), "CUKILN_URL": "off", "CUKILN_BUNDLES": bundle}
    ran = torch.run(program, flags, **given, TORCHINDUCTOR_CACHE_DIR=tmp_path / "empty")
    assert ran.outcomes == {"local_hit": hits}


def test_the_server_exports_a_jobs_graphs(torch, online, tmp_path):
    torch.run(SINES)
    online.stats()  # flushes the write buffer
    result_of([*CUKILN, "export", bundle := tmp_path / "bundle", "--job", os.environ["CUKILN_JOB"]])
    assert torch.run(SINES, CUKILN_URL="off", CUKILN_BUNDLES=bundle).outcomes == {"local_hit": 2}


def test_a_program_that_turns_remote_caches_off_keeps_pytorchs_local_one(torch):
    program = "config.fx_graph_remote_cache = False\n" + SINES
    assert torch.run(program).reasons == {Why.REMOTE_CACHE_OFF: 1}
    assert torch.stock(program)[0][1] == 0


def test_a_program_that_uses_pytorchs_redis_cache_keeps_it(torch, redis_url):
    first = torch.run(SINES, TORCHINDUCTOR_REDIS_URL=redis_url)
    assert (first.said[0][1], first.reasons) == (1, {Why.REMOTE_CACHE_ON: 1})
    torch.forget_graphs()
    assert torch.run(SINES, TORCHINDUCTOR_REDIS_URL=redis_url).said[0][1] == 0


def test_a_graph_does_not_carry_its_choice_of_a_remote_cache_to_others(torch):
    first = torch.run("config.autotune_remote_cache = True\n" + SINES)
    assert (first.reasons, "compiled" in first.outcomes) == ({Why.REMOTE_CACHE_ON: 1}, False)


def test_with_another_pytorch_it_stands_aside_and_says_so(torch, tmp_path):
    (package := tmp_path / "torch").mkdir()
    for each in (releases.pytorch() / "torch").iterdir():
        (package / each.name).symlink_to(each)
    text = (package / "version.py").read_text()
    (package / "version.py").unlink()
    (package / "version.py").write_text(text.replace(releases.PYTORCH, "2.99.0"))
    path = releases.path_with(tmp_path, releases.pytorch())
    ran = torch.run(SINES, is_forked=False, PYTHONPATH=path)
    assert (ran.said[0][1], ran.reasons) == (1, {Why.UNKNOWN_PYTORCH: 1})
    assert re.search(r"graphs are shared for PyTorch .*, not 2\.99", ran.errors)


def test_doctor_names_the_pytorch(online):
    environment = os.environ | {"PYTHONPATH": releases.path_with(releases.pytorch())}
    said = warm.run([*CUKILN, "doctor"], env=environment).stdout
    assert re.search(rf"PyTorch {releases.PYTORCH}.* this client shares its graphs", said)

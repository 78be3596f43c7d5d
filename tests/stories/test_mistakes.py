"""A kernel's mistakes raise what cuda-tile raises, and leave nothing behind."""

import os

import cuda.tile as ct
import pytest

import cukiln
from tests.support import programs
from tests.support.assemblers import wrapper
from tests.support.kernels import array, export, filling, signature, stock
from tests.support.service import Service, wait_until

MISTAKES = {
    "type": (filling("helper(x)", "def helper(x):\n    return x + 1"), ct.TileTypeError),
    "name": (filling("nowhere"), ct.TileSyntaxError),
    "syntax": (filling("[1][0]"), ct.TileSyntaxError),
    "static assertion": (filling("ct.static_assert(1 > 2, 'too small')"), ct.TileError),
    "attribute": (filling("math.tau2", "import math"), ct.TileTypeError),
}
# Valid for the frontend, and past what tileiras takes.
TOO_LARGE = filling("ct.sum(ct.arange(512, dtype=ct.int8))")


def raised_by(compile_it):
    with pytest.raises(Exception) as raised:
        compile_it()
    return raised.value


@pytest.mark.parametrize("mistake", MISTAKES)
@pytest.mark.quick
def test_a_frontend_error_is_stocks_with_the_users_path(online, new_client, write, mistake):
    source, expected = MISTAKES[mistake]
    module, client = write(source), new_client()
    before = online.stats()["cubins"]
    ours = raised_by(lambda: client.compile(module.kernel, signature(), "sm_90"))
    stocks = raised_by(lambda: export(module.kernel))
    assert (type(ours), str(ours)) == (type(stocks), str(stocks))
    assert isinstance(ours, expected)
    assert f'"{module.__file__}", line ' in str(ours)
    assert online.stats()["cubins"] == before


def test_a_signature_that_does_not_fit_raises_stocks_error(client, cold):
    kernel, wrong = cold(), signature(array(), array())
    ours = raised_by(lambda: client.compile(kernel, wrong, "sm_90"))
    assert repr(ours) == repr(raised_by(lambda: export(kernel, wrong)))


@pytest.mark.parametrize("has_assembler", [True, False])
def test_an_assembler_error_is_stocks_with_the_users_path(
    online, new_client, write, monkeypatch, has_assembler, warnings_of
):
    kernel = write(TOO_LARGE, "été/kernels.py").kernel
    stocks = raised_by(lambda: export(kernel))
    if not has_assembler:
        monkeypatch.setattr("cukiln_compilers.tileiras.compiler.find_toolkit", lambda: None)
    client = new_client()
    for _ in range(2):
        before = online.runs()[1]
        ours = raised_by(lambda: client.compile(kernel, signature(), "sm_90"))
        assert online.runs()[1] == before + 1
        assert type(ours) is ct.TileCompilerExecutionError
        assert vars(ours) == vars(stocks)
    assert warnings_of() == []


def test_a_place_in_the_assemblers_message_gets_its_real_path_back(new_client, write, tmp_path):
    """No kernel that we know of makes this tileiras print a place, so a wrapper does."""
    complaint = r"""printf '%s\n' 'loc("\C3\A9t\C3\A9.py":4:2): error: no' >&2; exit 5"""
    assembler, module = wrapper(tmp_path / "tileiras", complaint), write(filling(), "été.py")
    client = new_client(CUTILE_TILEIRAS_PATH=assembler)
    error = raised_by(lambda: client.compile(module.kernel, signature(), "sm_90"))
    assert (error.loc.filename, error.loc.line) == (module.__file__, 4)


@pytest.mark.quick
def test_an_unknown_target_raises_stocks_error(client, cold):
    kernel = cold()
    ours = raised_by(lambda: client.compile(kernel, signature(), "sm_99"))
    assert vars(ours) == vars(raised_by(lambda: export(kernel, gpu_code="sm_99")))


def test_crash_dumps_are_still_written(online, write, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = programs.compiling(write(TOO_LARGE).__file__)
    ran = programs.finish(programs.start(code, CUDA_TILE_ENABLE_CRASH_DUMP=1))
    assert "CompilerExecutionError" in ran.stderr
    assert len(list(tmp_path.glob("crash_dump_kernel_*.zip"))) == 1


@pytest.fixture(scope="module")
def faulty(tmp_path_factory):
    """A service whose assembler has the fault that a marker file names."""
    folder = tmp_path_factory.mktemp("faulty")
    assembler = wrapper(
        folder / "tileiras",
        f"""
        if [ -z "$CUKILN_URL" ]; then  # on the worker, whose children get no such variable
            [ -e '{folder}/nothing' ] && exit 0
            [ -e '{folder}/half' ] && "$real" "$@" && truncate -s 3000 "$3" && exit 0
            [ -e '{folder}/broken' ] && echo 'error: no ptxas' >&2 && exit 5
            [ -e '{folder}/slow' ] && sleep 7
        fi""",
    )
    with Service(folder / "data", "--workers", "1", CUTILE_TILEIRAS_PATH=assembler) as service:
        yield service, folder, assembler


@pytest.fixture
def with_fault(faulty, new_client):
    service, folder, assembler = faulty

    def begin(fault):
        (folder / fault).touch()
        return service, new_client(service.url, CUTILE_TILEIRAS_PATH=assembler), folder / fault

    yield begin
    for fault in ("nothing", "half", "broken", "slow"):
        (folder / fault).unlink(missing_ok=True)


@pytest.mark.parametrize("fault", ["nothing", "half", "broken"])
def test_a_broken_assembler_is_neither_stored_nor_believed(
    with_fault, new_client, cold, fault, warnings_of
):
    (service, client, marker), kernel = with_fault(fault), cold()
    before = service.stored_cubins()
    result = client.compile(kernel, signature(), "sm_90")
    assert (result.outcome, result.reason) == ("fallback", "worker failed")
    assert result.cubin == stock(kernel)
    assert sorted(service.stored_cubins()) == sorted(before)
    assert len(warnings_of()) == 1

    with pytest.raises(cukiln.CacheError, match="worker failed"):
        new_client(service.url, CUKILN_STRICT=1).compile(kernel, signature(), "sm_90")
    marker.unlink()
    healed = new_client(service.url).compile(kernel, signature(), "sm_90")
    assert (healed.outcome, healed.cubin) == ("compiled", result.cubin)


@pytest.mark.parametrize("fault", ["exit 0", '"$real" "$@"; truncate -s 3000 "$3"; exit 0'])
def test_a_broken_local_assembler_stores_nothing(new_client, cold, tmp_path, fault):
    (tmp_path / "on").touch()
    assembler = wrapper(tmp_path / "tileiras", f"if [ -e '{tmp_path}/on' ]; then {fault}; fi")
    client, kernel = new_client(CUTILE_TILEIRAS_PATH=assembler), cold()
    with pytest.raises(ct.TileCompilerExecutionError, match="no whole cubin"):
        client.compile(kernel, signature(), "sm_90")
    (tmp_path / "on").unlink()
    assert client.compile(kernel, signature(), "sm_90").outcome == "fallback"


def test_a_timeout_is_the_waiters_own_and_the_job_goes_on(with_fault, cold):
    (service, client, _), kernel = with_fault("slow"), cold()
    with ct.compiler_timeout(0.001):
        stocks = raised_by(lambda: export(kernel))
    with service.expect_runs(frontend=1, assembler=1):
        with ct.compiler_timeout(0.001):
            ours = raised_by(lambda: client.compile(kernel, signature(), "sm_90"))
        assert (type(ours), vars(ours)) == (ct.TileCompilerTimeoutError, vars(stocks))
        # Longer than the limit on silence, so only heartbeats keep this client waiting.
        assert client.compile(kernel, signature(), "sm_90").outcome == "joined"


def test_a_timeout_does_not_count_queueing(with_fault, cold):
    from concurrent.futures import ThreadPoolExecutor

    service, client, marker = with_fault("slow")
    with ThreadPoolExecutor(1) as pool:
        ahead = pool.submit(client.compile, cold(), signature(), "sm_90")
        wait_until(lambda: service.running("sleep"))
        marker.unlink()
        with ct.compiler_timeout(4):
            assert client.compile(cold(), signature(), "sm_90").outcome == "compiled"
        assert ahead.result().outcome == "compiled"


def test_a_long_queue_is_left_for_the_local_assembler(with_fault, new_client, cold, monkeypatch):
    from concurrent.futures import ThreadPoolExecutor

    service, client, _ = with_fault("slow")
    with ThreadPoolExecutor(1) as pool:
        strict = new_client(service.url, CUKILN_STRICT=1)  # which no budget stops
        ahead = pool.submit(strict.compile, cold(), signature(), "sm_90")
        wait_until(lambda: service.running("sleep"))
        known = {"CUKILN_CACHE_DIR": os.environ["CUKILN_CACHE_DIR"], "CUKILN_STRICT": 0}
        client = new_client(service.url, CUKILN_WAIT_SECONDS=3, **known)  # past a heartbeat
        result = client.compile(cold(), signature(), "sm_90")
        assert (result.outcome, result.reason) == ("fallback", "queue too long")
        assert ahead.result().outcome == "compiled"

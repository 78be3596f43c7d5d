"""After a run's first miss, idle slots compile the rest of what its program used."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import cukiln
from tests.support.assemblers import wrapper
from tests.support.kernels import HEADER, array, load, new_number, signature, stock
from tests.support.nvrtc import storing
from tests.support.service import Service, wait_until

SIZES = (16, 32, 64)


@pytest.fixture
def edited(tmp_path):
    """Gives one kernel, with a new helper each time."""
    name = f"kernel_{new_number()}"

    def edit():
        source = (
            f"{HEADER}def helper():\n    return {new_number()}\n@ct.kernel\n"
            f"def {name}(x, size: ct.Constant[int]):\n"
            "    ct.store(x, (0,), ct.full((size,), helper(), ct.float32))\n"
        )
        return getattr(load(tmp_path / "k.py", source), name)

    return edit


def compile_all(client, kernel, sizes=SIZES, target="sm_90", options=None):
    return [client.compile(kernel, signature(array(), size), target, options) for size in sizes]


def misses(service):
    return service.stats()["outcomes"]["compiled"], service.sql("SELECT count(*) FROM misses")[0][0]


@pytest.mark.parametrize(
    "change", [pytest.param("helper", marks=pytest.mark.quick), "mode", "target"]
)
def test_the_rest_is_compiled_with_the_same_change(online, new_client, edited, change):
    with new_client() as client:
        compile_all(client, kernel := edited())
    kernel = edited() if change == "helper" else kernel
    target, debug = (
        "sm_100" if change == "target" else "sm_90",
        "none" if change == "mode" else "line",
    )
    settings = {"target": target, "options": cukiln.CompileOptions().debug_info(debug)}
    before, runs = misses(online), online.runs()
    with new_client() as client:
        results = compile_all(client, kernel, SIZES[:1], **settings)
        wait_until(lambda: online.runs() == (runs[0] + 3, runs[1] + 3))
        results += compile_all(client, kernel, SIZES[1:], **settings)
    assert [result.outcome for result in results] == ["compiled", "hit", "hit"]
    assert [result.cubin for result in results] == [
        stock(kernel, signature(array(), size), debug, gpu_code=target) for size in SIZES
    ]
    assert misses(online) == (before[0] + 1, before[1] + 1)


def test_cuda_cpp_follows_an_edited_header(online, new_client):
    sources = [storing(f"VALUE + {new_number()}", '#include "value.h"') for _ in range(2)]
    options = cukiln.NvrtcOptions(arch="sm_90")

    def compile_with(client, source, value):
        return client.compile_nvrtc(source, options, {"value.h": f"#define VALUE {value}"}).outcome

    with new_client(CUKILN_JOB=new_number()) as client:
        assert [compile_with(client, source, 1) for source in sources] == ["compiled"] * 2
    runs = online.stats()["nvrtc_runs"]
    with new_client() as client:
        compile_with(client, sources[0], 2)
        wait_until(lambda: online.stats()["nvrtc_runs"] == runs + 2)
        assert compile_with(client, sources[1], 2) == "hit"


def test_a_wrong_guess_gives_up_its_slot_and_a_right_one_keeps_it(
    tmp_path, new_client, edited, cold, monkeypatch, warnings_of
):
    """The assembler is held up for sm_80 while the gate is shut."""
    gate = tmp_path / "gate"
    waiting = f"case \"$*\" in *sm_80*) until [ -e '{gate}' ]; do sleep 0.3; done;; esac"
    monkeypatch.setenv("CUTILE_TILEIRAS_PATH", wrapper(tmp_path / "tileiras", waiting))
    gate.touch()
    with Service(tmp_path / "data", "--workers=1") as service, ThreadPoolExecutor() as pool:
        monkeypatch.setenv("CUKILN_URL", service.url)
        monkeypatch.setenv("CUKILN_STRICT", "1")
        with new_client() as client:
            compile_all(client, kernel := edited(), [16])
            compile_all(client, kernel, [32], "sm_80")
        gate.unlink()
        try:
            compile_all(client := new_client(), kernel := edited(), [16])
            wait_until(lambda: service.running("sleep"))
            assert new_client().compile(cold(), signature(), "sm_90").outcome == "compiled"

            wait_until(lambda: service.running("sleep"))  # it starts again on the idle slot
            joined = pool.submit(compile_all, client, kernel, [32], "sm_80")
            [assembler] = wait_until(lambda: service.running(str(tmp_path / "tileiras")))
            with pytest.raises(TimeoutError):
                joined.result(2)
            queued = pool.submit(new_client().compile, cold(), signature(), "sm_90")
            with pytest.raises(TimeoutError):
                queued.result(3)
            assert assembler.is_running()
        finally:
            gate.touch()
        [result] = joined.result()
        assert (result.outcome, queued.result().outcome) == ("joined", "compiled")
        assert result.cubin == stock(kernel, signature(array(), 32), gpu_code="sm_80")
        assert (service.stats()["failed_runs"], warnings_of()) == (0, [])

"""The first release's client, server and worker, each beside today's other two."""

import contextlib
import hashlib
import subprocess

import pytest

from tests.stories.test_releases import await_workers, worker_of
from tests.support import programs
from tests.support.kernels import bytecode, export, filling
from tests.support.nvrtc import direct, storing
from tests.support.releases import first_release, path_with
from tests.support.service import CUKILN, Service


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    return {"old": first_release(tmp_path_factory.mktemp("first")), "new": path_with()}


def test_the_old_path_really_gives_the_first_release(paths):
    code = "import cukiln._attempt, cukiln_server.quick_hits, cukiln_worker.lane"
    assert programs.finish(programs.start(code, PYTHONPATH=paths["old"])).returncode == 0
    assert programs.finish(programs.start(code, PYTHONPATH=paths["new"])).returncode == 1


@pytest.mark.parametrize(
    ("server", "worker"), [("new", "new"), ("old", "old"), ("new", "old"), ("old", "new")]
)
def test_clients_of_both_releases_share_every_route(
    paths, server, worker, write, tmp_path, new_cache
):
    def run(release, *words):
        variables = programs.environment(PYTHONPATH=paths[release], CUKILN_URL=service.url)
        return subprocess.check_output([*CUKILN, *words], env=variables, text=True)

    with contextlib.ExitStack() as parts:
        service = Service(tmp_path / "data", "--workers", "0", PYTHONPATH=paths[server])
        parts.enter_context(service)
        await_workers(service, parts.enter_context(worker_of(service, paths[worker])))
        for first, second in (("old", "new"), ("new", "old")):
            module, other, cuda_cpp = write(filling()), write(filling()).kernel, storing()
            code = f"""
                client = cukiln.Client()
                report(client.compile(load({module.__file__!r}).kernel, signature(), "sm_90"))
                report(client.compile_tileir({bytecode(other)!r}, "sm_90"))
                report(client.compile_nvrtc({cuda_cpp!r}, cukiln.NvrtcOptions("sm_90")))
            """
            stock = export(module.kernel), direct(cuda_cpp, "-arch=sm_90")[1]
            local, cubins = new_cache(), set()
            for release, cache, outcome in (
                (first, local, "compiled"),
                (second, new_cache(), "hit"),
                (second, local, "local_hit"),
            ):
                variables = {
                    "CUKILN_URL": service.url,
                    "CUKILN_STRICT": 1,
                    "CUKILN_CACHE_DIR": cache,
                }
                results = programs.reports(
                    programs.start(code, PYTHONPATH=paths[release], **variables)
                )
                assert [result["outcome"] for result in results] == [outcome] * 3
                cubins.add(tuple(result["cubin"] for result in results))
            [(of_source, _, of_cuda_cpp)] = cubins
            assert [of_source, of_cuda_cpp] == [hashlib.sha256(each).hexdigest() for each in stock]

            assert "different  0" in run(first, "verify")
            run(first, "export", bundle := tmp_path / f"{first}.bundle")
            assert "Imported" in run(second, "import", bundle)

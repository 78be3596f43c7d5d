import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from cukiln_compilers.tileiras.install import find_toolkit
from cukiln_compilers.toolkit import Toolkit
from tests.support.assemblers import REAL, wrapper
from tests.support.kernels import signature

pytestmark = pytest.mark.quick


def test_the_assembler_is_the_one_that_cuda_tile_runs():
    from cuda.tile._compile import _find_compiler_bin

    assert os.path.samefile(REAL, _find_compiler_bin().path)
    assert {"tileiras", "ptxas"} <= {Path(path).name for path in find_toolkit().files}


def test_pips_packages_may_lie_in_different_folders(tmp_path, monkeypatch):
    for name, folder in (("cuda_tileiras", "a"), ("cuda_nvcc", "a"), ("nvvm", "b")):
        (package := tmp_path / folder / f"nvidia_{name}-13.1.2.dist-info").mkdir(parents=True)
        (package / "METADATA").write_text(f"Name: nvidia-{name}\nVersion: 13.1.2\n")
    (program := tmp_path / "a/nvidia/cu13/bin/tileiras").parent.mkdir(parents=True)
    program.symlink_to(REAL)
    monkeypatch.setattr(sys, "path", [str(tmp_path / "a"), str(tmp_path / "b"), *sys.path])
    assert find_toolkit().program == str(program)


def test_a_wrapper_is_identified_with_the_toolchain_behind_it(tmp_path, monkeypatch):
    behind = find_toolkit().files
    monkeypatch.setenv("CUTILE_TILEIRAS_PATH", wrapper(tmp_path / "wrapper", ":"))
    assert find_toolkit().files == [str(tmp_path / "wrapper"), *map(os.path.realpath, behind)]


def test_files_that_a_worker_has_hashed_are_not_hashed_again(
    online, new_client, cold, tmp_path, monkeypatch, no_uploads
):
    hashed, identity = [], Toolkit.identity
    monkeypatch.setattr(Toolkit, "identity", lambda *given: hashed.append(1) or identity(*given))
    kernel, client = cold(), new_client(CUKILN_CACHE_DIR=tmp_path / "empty", CUKILN_STRICT=0)
    assert (client.compile(kernel, signature(), "sm_90").outcome, hashed) == ("compiled", [])
    monkeypatch.setenv("CUTILE_TILEIRAS_PATH", str(wrapper(tmp_path / "tileiras", "true")))
    assert (client.compile(kernel, signature(), "sm_90").outcome, hashed) == ("fallback", [1])


def test_every_byte_and_the_end_of_each_file_count_toward_the_identity(tmp_path):
    files, piece = [tmp_path / "a", tmp_path / "b"], 16 << 20

    def identity(*contents):
        for file, content in zip(files, contents, strict=True):
            file.write_bytes(content)
        toolkit = Toolkit("", list(map(str, files)), None)
        with ThreadPoolExecutor(2) as pool:
            assert toolkit.identity(pool.map) == toolkit.identity()
        return toolkit.identity()

    places = (0, piece - 1, piece, piece + 9)
    edited = [(bytes(at) + b"!" + bytes(piece + 9 - at), b"") for at in places]
    moved = [(bytes(piece + 10), b""), (bytes(piece), bytes(10)), (b"", bytes(piece + 10))]
    assert len({identity(*contents) for contents in edited + moved}) == 7
    # It is in every stored key.
    assert (
        identity(b"a", b"b") == "569416cce54e483a4338ccaf87bed55cd1a87cc58c4e8fcd6b306a1ccf45638f"
    )

"""Real releases other than the installed ones, each in a folder to put first on Python's path."""

import contextlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from cukiln_compilers.tileiras.install import PACKAGES
from tests.support import programs

FIRST_RELEASE = "1cc5c25"
OLDER_CUDA_TILE = "1.8.1"
TRITON = os.environ.get("TEST_TRITON", "3.6.0")
OLDER_TILEIRAS, OLDEST_TILEIRAS = "13.4.92", "13.3.*"


def older_cuda_tile(version=OLDER_CUDA_TILE):
    return _installed(version, "cuda-tile")


def older_tileiras(version=OLDER_TILEIRAS):
    return _installed(version, *PACKAGES)


def older_tileiras_wheels():
    return _installed(OLDER_TILEIRAS, *PACKAGES, how=("download", "--dest"))


def triton(version=TRITON):
    return _installed(version, "triton")


def triton_wheels():
    return _installed(TRITON, "triton", how=("download", "--dest"))


def first_release(folder):
    """cuKiln's own, from this repository's history, with the uvicorn that it extends."""
    archive = subprocess.check_output(["git", "archive", FIRST_RELEASE], cwd=programs.ROOT)
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    packages = (folder / name for name in ("client", "core", "migrations", "server", "worker"))
    return path_with(*packages, _installed("0.58.0", "uvicorn"))


def path_with(*folders):
    """A PYTHONPATH on which these releases hide the installed ones."""
    return os.pathsep.join([*map(str, folders), programs.environment()["PYTHONPATH"]])


def _installed(version, *packages, how=("install", "--target")):
    cache = Path.home() / ".cache/cukiln-tests"
    folder = cache / f"{packages[0]}-{version.rstrip('.*')}-{sys.implementation.cache_tag}-{how[0]}"
    if not folder.exists():
        cache.mkdir(parents=True, exist_ok=True)
        # Staged, so that neither an interrupted run nor a parallel one can leave half a release.
        with tempfile.TemporaryDirectory(dir=cache) as staging:
            staged = Path(staging, "release")
            pip = [sys.executable, "-m", "pip", how[0], "--quiet", "--no-deps", how[1]]
            subprocess.run([*pip, staged, *(f"{name}=={version}" for name in packages)], check=True)
            with contextlib.suppress(OSError):  # another run got there first
                staged.rename(folder)
    assert folder.is_dir()
    return folder

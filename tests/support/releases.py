"""Real releases other than the installed ones, each in a folder to put first on Python's path."""

import fcntl
import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from cukiln_compilers.tileiras.install import PACKAGES
from tests.support import programs

FIRST_RELEASE = "1cc5c25"
OLDER_CUDA_TILE = "1.8.1"
TRITON = os.environ.get("TEST_TRITON", "3.6.0")
PYTORCH = os.environ.get("TEST_PYTORCH", "2.13.0")
HELION = "1.4.0"  # later ones need a later Python, or a later PyTorch than 2.11
OLDER_TILEIRAS, OLDEST_TILEIRAS = "13.4.92", "13.3.*"


def older_cuda_tile(version=OLDER_CUDA_TILE):
    return _installed(version, "cuda-tile")


def older_tileiras(version=OLDER_TILEIRAS):
    return _installed(version, *PACKAGES)


def older_tileiras_wheels():
    return _wheels(OLDER_TILEIRAS, *PACKAGES)


def triton(version=TRITON):
    return _installed(version, "triton")


def pytorch():
    return cached(
        f"torch-{PYTORCH}", lambda to: pip("install", "--target", to, f"torch=={PYTORCH}")
    )


def helion():
    return cached(
        f"helion-{HELION}", lambda to: pip("install", "--target", to, f"helion=={HELION}")
    )


def triton_wheels():
    return _wheels(TRITON, "triton")


def first_release(folder):
    """cuKiln's own, from this repository's history, with the uvicorn that it extends."""
    archive = subprocess.check_output(["git", "archive", FIRST_RELEASE], cwd=programs.ROOT)
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    packages = (folder / name for name in ("client", "core", "migrations", "server", "worker"))
    return path_with(*packages, _installed("0.58.0", "uvicorn"))


def path_with(*folders):
    """A PYTHONPATH on which these releases hide the installed ones."""
    return os.pathsep.join([*map(str, folders), programs.environment()["PYTHONPATH"]])


def pip(*words, **variables):
    command = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check", *words]
    subprocess.run(command, env=os.environ | variables, check=True)


def pip_with_our_backend(command, *words):
    """Runs a pip command that builds a project, without installing hatchling for it again."""
    backend = cached("hatchling", lambda folder: pip("install", "--target", folder, "hatchling"))
    pip(command, "--no-build-isolation", "--no-deps", "--no-index", *words, PYTHONPATH=backend)


def cached(name, fill):
    """Gives a folder that `fill` makes once on this machine. It must hold none of our own code."""
    cache = Path.home() / ".cache/cukiln-tests"
    cache.mkdir(parents=True, exist_ok=True)
    folder = cache / f"{name}-{sys.implementation.cache_tag}-install"
    with open(f"{folder}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            # Staged, so that an interrupted run cannot leave half a release.
            with tempfile.TemporaryDirectory(dir=cache) as staging:
                fill(staged := Path(staging, "release"))
                staged.rename(folder)
    return folder


def _installed(version, *packages):
    def install(folder):
        pip("install", "--no-deps", "--target", folder, *(f"{p}=={version}" for p in packages))

    return cached(f"{packages[0]}-{version.rstrip('.*')}", install)


def _wheels(version, *packages):
    """Gives a folder of the published wheels, uncompressed, since tests install them many times."""

    def download(folder):
        zipped = folder.with_name("zipped")
        pip("download", "--no-deps", "--dest", zipped, *(f"{p}=={version}" for p in packages))
        folder.mkdir()
        for wheel in zipped.iterdir():
            _copy_uncompressed(wheel, folder / wheel.name)

    return cached(f"wheels-of-{packages[0]}-{version}", download)


def _copy_uncompressed(wheel, target):
    with zipfile.ZipFile(wheel) as source, zipfile.ZipFile(target, "w") as copy:
        for member in source.infolist():
            plain = zipfile.ZipInfo(member.filename)
            plain.external_attr = member.external_attr
            with source.open(member) as reading, copy.open(plain, "w") as writing:
                shutil.copyfileobj(reading, writing)

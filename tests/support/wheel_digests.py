"""Writes the adapter's wheel_digests.txt, from a folder with every wheel of each supported release.

    python -m tests.support.wheel_digests FOLDER

Each release needs one wheel that this Python can import.
"""

import importlib
import platform
import sys
import tempfile
import textwrap
import zipfile
from pathlib import Path

from cukiln_compilers.cutile.adapter import contents, patches, versions
from tests.support import programs, releases

_HEAD = """\
# Digests of each file in NVIDIA's wheels, and of each module's contents once imported.
# `python -m tests.support.wheel_digests` writes this file.
"""


def of_modules():
    """By name, for the cuda-tile that this process has."""
    for path in map(Path, patches.wheel_files()):
        parts = path.relative_to(versions.FOLDER).with_suffix("").parts
        name = ".".join(["cuda.tile", *parts]).removesuffix(".__init__")
        if path.suffix == ".py" and not name.startswith(contents.NOT_REACHED):
            importlib.import_module(name)
    return {
        k: patches.digest_of_contents(k, contents.Contents(module))
        for k, module in patches.reached_modules().items()
    }


def _of_release(wheels):
    digests = set()
    for path in wheels:
        with zipfile.ZipFile(path) as archive:
            for name in archive.namelist():
                if name.startswith("cuda/tile/") and name.endswith((".py", ".so", "VERSION")):
                    digests.add(patches.digest_of(name[len("cuda/tile/") :], archive.read(name)))
    tag = f"cp{sys.version_info.major}{sys.version_info.minor}-"
    ours = next(
        each for each in wheels if each.match(f"*-{tag}manylinux*_{platform.machine()}.whl")
    )
    with tempfile.TemporaryDirectory() as folder, zipfile.ZipFile(ours) as archive:
        archive.extractall(folder)
        code = "from tests.support.wheel_digests import *; print(*of_modules().values())"
        said = programs.run_alone(code, PYTHONPATH=releases.path_with(folder))
    return sorted(digests | set(said.decode().split()))


def main(folder):
    text = _HEAD
    for release in versions.SUPPORTED:
        digests = _of_release([*Path(folder).glob(f"cuda_tile-{release}-*.whl")])
        text += f"\n[{release}]\n{textwrap.fill(' '.join(digests), 92)}\n"
    Path(patches.DIGESTS_FILE).write_text(text)


if __name__ == "__main__":
    main(sys.argv[1])

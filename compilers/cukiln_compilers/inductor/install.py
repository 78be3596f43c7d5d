"""Finds a PyTorch without importing it."""

import glob
import os
import re
from importlib.util import find_spec

from cukiln_compilers.files import absolute, status
from cukiln_compilers.toolkit import Toolkit

SUPPORTED = ("2.11", "2.13", "2.16")
PTXAS = "bin/ptxas"  # some wheels have one, which Inductor then gives to Triton
# PyTorch's own keys hash its Python modules. Tracing also runs these libraries.
_LIBRARIES = ("lib/libc10.so", "lib/libtorch_cpu.so", "lib/libtorch_python.so")


def find_package() -> str | None:
    spec = find_spec("torch")
    return os.path.dirname(spec.origin) if spec and spec.origin else None


def pytorch_at(package: str) -> Toolkit | None:
    """Gives the PyTorch in this folder, or None unless it is a supported release.

    Its `program` is the folder.
    """
    package = os.path.normpath(absolute(package))
    files = [os.path.join(package, name) for name in ("version.py", *_LIBRARIES)]
    if not all(map(status, files)) or ".".join(version_of(package).split(".")[:2]) not in SUPPORTED:
        return None
    others = [PTXAS] if status(os.path.join(package, PTXAS)) else []
    others += sorted(glob.glob("_inductor/kernel/**/*.jinja", root_dir=package, recursive=True))
    return Toolkit(package, files + [os.path.join(package, name) for name in others])


def version_of(package: str) -> str:
    if not status(path := os.path.join(package, "version.py")):
        return ""
    with open(path, encoding="utf-8") as file:
        found = re.search(r"^__version__ = ['\"](.*)['\"]", file.read(), re.M)
    return found[1] if found else ""

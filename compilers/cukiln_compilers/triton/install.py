"""Finds a Triton without importing it."""

import os
import re
from importlib.util import find_spec
from typing import NamedTuple

from cukiln_compilers.files import absolute, package_files, status
from cukiln_compilers.toolkit import Toolkit

SUPPORTED = ("3.6", "3.7", "3.8", "3.9")
LIBDEVICE = "backends/nvidia/lib/libdevice.10.bc"
ASSEMBLERS = ("backends/nvidia/bin/ptxas", "backends/nvidia/bin/ptxas-blackwell")
LIBRARY_SYMBOLS = rb"_ZN4mlir6triton\w+"
_LIBRARY = "_C/libtriton.so"


class Imported(NamedTuple):
    """This process's Triton, as its files were when it was imported."""

    toolkit: Toolkit
    fingerprint: str

    @property
    def unloaded_files(self) -> list[str]:
        """Gives the files that a compile reads anew.

        An edit to any other no longer reaches this process.
        """
        return [os.path.join(self.toolkit.program, name) for name in (*ASSEMBLERS, LIBDEVICE)]


def find_triton() -> Toolkit | None:
    spec = find_spec("triton")
    return triton_at(os.path.dirname(spec.origin)) if spec and spec.origin else None


def triton_at(package: str) -> Toolkit | None:
    """Gives the Triton in this folder, or None unless it is a whole wheel of a supported release.

    Its `program` is the folder.
    """
    package = os.path.normpath(absolute(package))
    binaries = [os.path.join(package, name) for name in (_LIBRARY, *ASSEMBLERS, LIBDEVICE)]
    if not (all(map(status, binaries)) and is_supported(version_of(package))):
        return None
    modules = sorted(path for path in package_files(package) if path.endswith(".py"))
    return Toolkit(package, binaries + modules)


def version_of(package: str) -> str:
    with open(os.path.join(package, "__init__.py"), encoding="utf-8") as file:
        found = re.search(r"^__version__ = ['\"](.*)['\"]", file.read(), re.M)
    return found[1] if found else ""


def is_supported(version: str) -> bool:
    return ".".join(version.split(".")[:2]) in SUPPORTED

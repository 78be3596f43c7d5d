"""Finds NVRTC and the toolkit's headers, which together are one compiler."""

import fnmatch
import os
from importlib.util import find_spec

from cukiln_compilers.files import absolute, import_path, is_folder
from cukiln_compilers.toolkit import WHEEL_ROOT, Toolkit

# Below the toolkit's header folder, in the order of search.
HEADER_FOLDERS = ("", "cccl")


def find_nvrtc() -> Toolkit | None:
    """Finds NVRTC in pip's packages, or else in CUDA_HOME or /usr/local/cuda.

    `cuda_home` is the toolkit's root.
    """
    roots = [os.path.join(folder, WHEEL_ROOT) for folder in import_path()]
    roots += filter(None, (os.environ.get("CUDA_HOME"), "/usr/local/cuda"))
    return next(filter(None, map(nvrtc_in, roots)), None)


def nvrtc_in(root: str) -> Toolkit | None:
    root = os.path.normpath(absolute(root))
    for folder in _matching(root, "lib*"):
        if (library := _matching(folder, "libnvrtc.so.13")) and _has_bindings():
            files = library + _matching(folder, "libnvrtc-builtins.so.13.*")[-1:]
            return Toolkit(files[0], files, root, header_folder=os.path.join(root, "include"))
    return None


def _has_bindings() -> bool:
    return bool(find_spec("cuda") and find_spec("cuda.bindings"))


def include_flags(toolkit: Toolkit) -> list[str]:
    folders = (os.path.normpath(f"{toolkit.header_folder}/{name}") for name in HEADER_FOLDERS)
    return [f"--include-path={folder}" for folder in folders if is_folder(folder)]


def _matching(folder: str, pattern: str) -> list[str]:
    names = os.listdir(folder) if is_folder(folder) else []
    return [os.path.join(folder, name) for name in sorted(fnmatch.filter(names, pattern))]

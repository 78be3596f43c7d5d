"""Finds NVRTC and the toolkit's headers, which together are one compiler."""

import glob
import os
import sys
from importlib.util import find_spec

from cukiln_worker.compilers.toolkit import Toolkit


def find_nvrtc() -> Toolkit | None:
    """From pip, else from CUDA_HOME or /usr/local/cuda. `cuda_home` is the toolkit's root."""
    if not find_spec("cuda.bindings"):
        return None
    roots = [os.path.join(folder, "nvidia/cu13") for folder in sys.path]
    for root in filter(None, (*roots, os.environ.get("CUDA_HOME"), "/usr/local/cuda")):
        root = os.path.abspath(root)
        for library in sorted(glob.glob("lib*/libnvrtc.so.13", root_dir=root)):
            pattern = os.path.join(os.path.dirname(library), "libnvrtc-builtins.so.13.*")
            names = [library, *sorted(glob.glob(pattern, root_dir=root))[-1:]]
            files = [os.path.join(root, name) for name in names]
            return Toolkit(files[0], files, root, header_folder=os.path.join(root, "include"))
    return None


def include_flags(toolkit: Toolkit) -> list[str]:
    folders = str(toolkit.header_folder), os.path.join(str(toolkit.header_folder), "cccl")
    return [f"--include-path={folder}" for folder in folders if os.path.isdir(folder)]

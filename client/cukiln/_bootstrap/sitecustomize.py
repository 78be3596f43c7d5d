"""`cukiln run` puts this folder on PYTHONPATH, so that every Python child starts here.

Any Python may run this file, so it keeps to syntax that old ones parse.
"""

import os
import sys
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import module_from_spec


class _ClientFinder:
    """Lends our packages, and nothing else, to a child whose environment lacks them."""

    @staticmethod
    def find_spec(name: str, path: object, target: object = None) -> "ModuleSpec | None":
        if name not in ("cukiln", "cukiln_core", "cukiln_worker"):
            return None
        return PathFinder.find_spec(name, os.environ.get("_CUKILN_ROOTS", "").split(os.pathsep))


def _install(_: object) -> None:
    import cukiln

    cukiln.install()


def _run_the_sitecustomize_that_this_one_hides() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != here]
    spec = PathFinder.find_spec("sitecustomize")
    if spec and spec.loader:
        sys.modules["sitecustomize"] = module = module_from_spec(spec)
        spec.loader.exec_module(module)


if sys.version_info >= (3, 11):  # noqa: UP036
    sys.meta_path.append(_ClientFinder())
    from cukiln._hooks.after_import import after_import

    after_import("cuda.tile", _install)
_run_the_sitecustomize_that_this_one_hides()

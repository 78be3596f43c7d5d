"""`cukiln run` puts this folder on PYTHONPATH, so that every Python child starts here.

Any Python may run this file, so it keeps to syntax that old ones parse.
"""

import functools
import os
import sys
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import module_from_spec

_LENT = ("cukiln", "cukiln_compilers", "cukiln_core", "h11")


class _ClientFinder:
    """Lends the packages that cuKiln needs, and no others, to a child that lacks them."""

    @staticmethod
    def find_spec(name: str, path: object, target: object = None) -> "ModuleSpec | None":
        if name not in _LENT:
            return None
        return PathFinder.find_spec(name, os.environ.get("_CUKILN_ROOTS", "").split(os.pathsep))


def _hook_on_import() -> None:
    from cukiln_compilers import HOOKED, Framework, after_import

    def install(framework: Framework) -> None:
        from cukiln._install import install_on_import

        install_on_import(framework)

    for framework in HOOKED:
        after_import(framework.hooks, functools.partial(install, framework))


def _run_the_sitecustomize_that_this_one_hides() -> None:
    # This folder stays on sys.path, from which Inductor makes its children's PYTHONPATH.
    others = [folder for folder in sys.path if not folder.endswith("/cukiln/_bootstrap")]
    spec = PathFinder.find_spec("sitecustomize", others)
    if spec and spec.loader:
        sys.modules["sitecustomize"] = module = module_from_spec(spec)
        spec.loader.exec_module(module)


if sys.version_info >= (3, 11):  # noqa: UP036
    sys.meta_path.append(_ClientFinder())
    _hook_on_import()
_run_the_sitecustomize_that_this_one_hides()

"""`cukiln run` puts this folder on PYTHONPATH, so that every Python child starts here.

Any Python may run this file, so it keeps to syntax that old ones parse.
"""

import functools
import os
import sys
import time
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import module_from_spec
from io import FileIO  # a program's tests may replace `open`

_LENT = ("cukiln", "cukiln_compilers", "cukiln_core", "h11")
# A run's summary says which of these were imported. `_cli/summary/advice.py` names each.
_WATCHED = ("cuda.tile.", "triton.", "torch.", "helion.", "jax.", "cupy.", "cutlass.cute.")


class _ClientFinder:
    """Lends the packages that cuKiln needs, and no others, to a child that lacks them."""

    @staticmethod
    def find_spec(name: str, path: object, target: object = None) -> "ModuleSpec | None":
        if name not in _LENT:
            return None
        return PathFinder.find_spec(name, os.environ.get("_CUKILN_ROOTS", "").split(os.pathsep))


class _ImportWatcher:
    """Waits for a package's submodule, since programs look for packages that they never import."""

    unseen = _WATCHED  # type: tuple[str, ...]

    @classmethod
    def find_spec(cls, name: str, path: object, target: object = None) -> None:
        if name.startswith(cls.unseen):
            package = next(filter(name.startswith, _WATCHED))
            cls.unseen = tuple(each for each in cls.unseen if each != package)
            _note(kind="import", package=package[:-1], python=list(sys.version_info[:2]))


def _note(**members: object) -> None:
    """Writes a line of the run's log. It does without `json`, which is slow to import."""
    try:
        with FileIO(os.environ["_CUKILN_RUN_LOG"], "ab") as log:
            log.write(repr(members).replace("'", '"').encode() + b"\n")
    except (KeyError, OSError):
        pass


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


if "_CUKILN_RUN_LOG" in os.environ:
    _note(kind="python", pid=os.getpid(), at=time.time())
    sys.meta_path.insert(0, _ImportWatcher())
if sys.version_info >= (3, 11):  # noqa: UP036
    sys.meta_path.append(_ClientFinder())
    _hook_on_import()
_run_the_sitecustomize_that_this_one_hides()

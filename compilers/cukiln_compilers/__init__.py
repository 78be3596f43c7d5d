"""The registry of frameworks, and the wait for a program to import one.

Each framework is one folder of this package, and one line in FRAMEWORKS. Every Python child of
`cukiln run` imports this, so it only names the folders' modules.
"""

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NamedTuple


class Framework(NamedTuple):
    folder: str  # its `compiler` module has COMPILER. This is also its name in CUKILN_FRONTENDS
    # Once a program imports the module named here, `attach` in the folder's `hook` is called.
    hooks: str = ""
    compiles_in_children: bool = False  # so `cukiln.install()` must reach those processes too
    # If this variable is "server", a program takes the server's compiler even if it has its own.
    choice_variable: str = ""
    # If so, its compilers are commands, and its `owner` module gives the variables that catch them.
    has_shims: bool = False

    def load(self, module: str) -> Any:
        return importlib.import_module(f"{__name__}.{self.folder}.{module}")


FRAMEWORKS = (
    Framework("cutile", hooks="cuda.tile"),
    Framework("tileiras", choice_variable="CUKILN_ASSEMBLER"),
    Framework("nvrtc"),
    Framework("triton", hooks="triton", compiles_in_children=True),
    Framework("inductor", hooks="torch._inductor", compiles_in_children=True),
    Framework("helion", hooks="helion"),
    # PyTorch imports this module first, so the helper gets ready during the rest of that import.
    Framework("cc", hooks="torch.version", has_shims=True),
)
HOOKED = tuple(framework for framework in FRAMEWORKS if framework.hooks)


def after_import(name: str, then: Callable[[], object]) -> Callable[[], None]:
    """Calls `then` once the module is imported. Gives a function that cancels that."""
    watcher = _Watcher(name, then)
    if sys.modules.get(name) is not None:  # a program may block an import with None
        importlib.import_module(name)  # which waits if another thread is still importing it
        then()
    else:
        sys.meta_path.insert(0, watcher)
    return watcher.stop


class _Watcher:
    def __init__(self, name: str, then: Callable[[], object]) -> None:
        self._name = name
        self._then = then
        self._is_searching = False

    def stop(self) -> None:
        # Rebound, not mutated: another thread may be part of the way through the list.
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if name != self._name or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec and (loader := spec.loader):
            execute = loader.exec_module

            def execute_then_call(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name and self in sys.meta_path:
                    self.stop()
                    self._then()

            vars(loader)["exec_module"] = execute_then_call
        return spec

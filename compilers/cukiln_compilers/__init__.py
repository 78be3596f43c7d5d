"""The registry of frameworks. Each is one folder of this package, and one line below.

Every Python child of `cukiln run` imports this, so it only names the folders' modules.
"""

import importlib
from typing import Any, NamedTuple


class Framework(NamedTuple):
    folder: str  # its `compiler` module has COMPILER. This is also its name in CUKILN_FRONTENDS
    # Once a program imports this module, `attach` in the folder's `hook` module is called.
    hooks: str = ""
    compiles_in_children: bool = False  # so `cukiln.install()` must reach those processes too
    # CUKILN_<STAGE>=server has a program take the server's compiler, even if it has its own.
    replaceable_stage: str = ""

    def load(self, module: str) -> Any:
        return importlib.import_module(f"{__name__}.{self.folder}.{module}")


FRAMEWORKS = (
    Framework("cutile", hooks="cuda.tile"),
    Framework("tileiras", replaceable_stage="assembler"),
    Framework("nvrtc"),
    Framework("triton", hooks="triton", compiles_in_children=True),
)
HOOKED = tuple(framework for framework in FRAMEWORKS if framework.hooks)

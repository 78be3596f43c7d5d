"""The environment of the worker's children, which is built up from nothing."""

import os

# All that Python needs to find itself.
_INHERITED_VARIABLES = ("LD_LIBRARY_PATH", "PYTHONHOME", "PYTHONPATH", "PYTHONUSERBASE", "TMPDIR")


def bare_environment(*also_inherited: str) -> dict[str, str]:
    names = (*_INHERITED_VARIABLES, *also_inherited)
    inherited = {name: os.environ[name] for name in names if name in os.environ}
    return inherited | {"PATH": os.defpath, "PYTHONHASHSEED": "0", "PYTHONUTF8": "1"}

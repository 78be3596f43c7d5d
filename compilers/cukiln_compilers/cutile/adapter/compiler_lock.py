"""cuda-tile's lock around a compile."""

import contextlib
import sys
from typing import Any

COMPILE_MODULE = "cuda.tile._compile"


def compiler_lock() -> contextlib.AbstractContextManager[Any]:
    """Until its module has been imported, no compile can be running, and there is no lock."""
    lock = getattr(sys.modules.get(COMPILE_MODULE), "_compiler_lock", None)
    return lock or contextlib.nullcontext()

"""Keeps a new machine from repeating a kernel's coordinate descent, or any compile of it."""

import contextlib
from typing import Any

from torch._inductor.runtime.compile_tasks import _set_triton_ptxas_path
from torch._inductor.runtime.triton_heuristics import CachingAutotuner

from cukiln_compilers.inductor.configs import DESCENT, KERNEL
from cukiln_compilers.replacing import wrap


def share_descents(undo: contextlib.ExitStack) -> None:
    wrap(CachingAutotuner, "coordinate_descent_tuning", _descend, undo)


def _descend(stock: Any, tuner: Any, launcher: Any, *given: Any, **named: Any) -> Any:
    kernel = tuner.inductor_meta.get(KERNEL, {})
    if kernel.get("found by") == DESCENT:
        # Triton's config loses this mark on its way back from one of Inductor's compile workers.
        launcher.config.found_by_coordesc = True
        return launcher
    if DESCENT in kernel.get("searches", ()):
        # Inductor will load the winner with its own ptxas. It has chosen that here too, unless its
        # workers happened to be ready for the very first kernel.
        _set_triton_ptxas_path()
    return stock(tuner, launcher, *given, **named)

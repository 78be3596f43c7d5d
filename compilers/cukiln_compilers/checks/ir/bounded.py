"""The bounded view. The frontend inlines this code, and the ladder knows its accesses by this file.

Editing it changes bytecode and debug info: raise CHECKS_VERSION.
"""

from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import cuda.tile as ct

LADDER_IS_RUNNING = ContextVar("ladder_is_running", default=False)


@dataclass(frozen=True)
class BoundedView:
    _view: Any

    def num_tiles(self, axis: int) -> Any:
        return self._view.num_tiles(axis)

    def tiles(self, axis: int) -> range:
        """The tile indices of one axis, which need no check on that axis of this view."""
        return range(self._view.num_tiles(axis))

    def load(self, index: Any, *, latency: int | None = None, allow_tma: bool | None = None) -> Any:
        return self._view.load(index, latency=latency, allow_tma=allow_tma)

    def store(
        self, index: Any, tile: Any, *, latency: int | None = None, allow_tma: bool | None = None
    ) -> None:
        self._view.store(index, tile, latency=latency, allow_tma=allow_tma)


def bounded(
    array: Any, tile_shape: Any, *, padding_mode: Any = ct.PaddingMode.UNDETERMINED
) -> BoundedView:
    """Inside a checked kernel, a tiled view whose accesses are proven, or do not compile."""
    ct.static_assert(LADDER_IS_RUNNING.get(), "cukiln.bounded needs @cukiln.checked on the kernel")
    return BoundedView(array.tiled_view(tile_shape, padding_mode=padding_mode))

import types

import cuda.tile as ct
from cuda.tile.tune import exhaustive_search


@ct.kernel
def tuned(x, size: ct.Constant[int]):
    ct.store(x, (0,), ct.full((size,), 7, x.dtype))


def best_size(x):
    space = [types.SimpleNamespace(size=size) for size in (32, 3, 16)]
    result = exhaustive_search(space, 0, lambda c: (c.size,), tuned, lambda c: (x, c.size))
    return result.best.config.size

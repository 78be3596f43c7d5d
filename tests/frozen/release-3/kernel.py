import enum

import cuda.tile as ct

SCALE = 2.5


class Shift(enum.IntEnum):
    ONE = 1


def scaled(tile, by=SCALE):
    return tile * by


@ct.kernel
def kernel(x):
    tile = scaled(ct.load(x, (ct.bid(0),), (16,)))
    if Shift.ONE == Shift.ONE:
        tile = tile + 1
    ct.store(x, (ct.bid(0),), tile)

"""Latency is kept as a histogram, since percentiles cannot be added up across servers."""

import bisect
import math
from collections.abc import Mapping
from itertools import accumulate

BOUNDS = (*(step * 10**power / 10_000 for power in range(7) for step in (1, 2, 5)), math.inf)


def bound_of(seconds: float) -> float:
    return BOUNDS[bisect.bisect_left(BOUNDS, seconds)]


def cumulative(buckets: Mapping[float, int]) -> list[int]:
    return list(accumulate(buckets.get(bound, 0) for bound in BOUNDS))


def percentile(buckets: Mapping[float, int], share: float) -> float:
    """Interpolates within a bucket, as Prometheus's histogram_quantile does."""
    below = cumulative(buckets)
    rank = share * below[-1]
    at = bisect.bisect_left(below, rank)
    low, before = (BOUNDS[at - 1], below[at - 1]) if at else (0, 0)
    if math.isinf(BOUNDS[at]):
        return low
    return low + (BOUNDS[at] - low) * (rank - before) / (below[at] - before)

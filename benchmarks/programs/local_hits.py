"""Median seconds to read one of the first COUNT made-up entries from a local cache: `COUNT`."""

import random
import statistics
import sys
import time

from benchmarks.made_up import key_number
from cukiln._boundary import Boundary
from cukiln._settings import read_settings


def main(count: int) -> None:
    cache, times = Boundary(read_settings()).session.cache, []
    for key in map(key_number, random.choices(range(count), k=2000)):
        cache.look_up(key)  # so that what the system's page cache holds does not decide it
        started = time.perf_counter()
        assert cache.look_up(key)
        times.append(time.perf_counter() - started)
    print(statistics.median(times))


if __name__ == "__main__":
    main(int(sys.argv[1]))

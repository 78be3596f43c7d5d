"""Clients that keep a farm busy, and check each cubin against stock's."""

import contextlib
import itertools
import linecache
import threading
from collections import Counter

import cukiln
from tests.support.farm import SERVERS
from tests.support.kernels import export, filling, load, signature
from tests.support.service import wait_until

RECOVERY_SECONDS = 15
# Long enough for every other part to notice.
OUTAGE_SECONDS = 2
HUNG_SECONDS = 30


class Kernels:
    """Each with the cubin that stock cuda-tile makes of it."""

    def __init__(self, folder):
        self._paths = (folder / f"k{number}.py" for number in itertools.count())
        self._lock = threading.Lock()
        self.warm = [self.cold() for _ in range(3)]

    def cold(self):
        with self._lock:
            kernel = load(path := next(self._paths), filling()).kernel
        return kernel, export(_under_its_remapped_name(path))


def _under_its_remapped_name(path):
    """Loads a twin for stock. Unlike `kernels.stock`, it patches nothing that other threads use."""
    source, module = path.read_text(), {"__name__": path.stem}
    linecache.cache[path.name] = len(source), None, source.splitlines(True), path.name
    exec(compile(source, path.name, "exec"), module)
    return module["kernel"]


def compiled(client, kernel, right_cubin, chosen_signature=None):
    result = client.compile(kernel, chosen_signature or signature(), "sm_90")
    assert result.cubin == right_cubin
    return result


class Load:
    """On each server a strict client, which may be refused, and one that must get every cubin."""

    def __init__(self, connect, kernels):
        self._connect, self._kernels = connect, kernels
        self._done = threading.Event()
        self._mistakes = []
        self._served = Counter()
        self._cold, self._lock = [], threading.Lock()
        self._threads = [
            threading.Thread(target=self._ask, args=(connect(server, strict), strict), daemon=True)
            for server in SERVERS
            for strict in (True, False)
        ]

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        self._await_every_client()
        return self

    def __exit__(self, failing, *_):
        try:
            if not failing:
                self._await_every_client()
        finally:
            self._done.set()
        for thread in self._threads:
            thread.join(HUNG_SECONDS)
            assert not thread.is_alive(), "a client hangs"
        if self._mistakes:
            raise self._mistakes[0]

    def _await_every_client(self):
        before = self._served.copy()
        wait_until(
            lambda: self._mistakes or all(self._served[t] > before[t] for t in self._threads),
            HUNG_SECONDS,
        )

    def _cold_kernel(self, number):
        """The clients meet the same new kernels, as the ranks of one job do."""
        with self._lock:
            if number == len(self._cold):
                self._cold.append(self._kernels.cold())
            return self._cold[number]

    def _ask(self, client, strict):
        # Mostly hits, so that two cores are not spent on the load alone.
        colds = map(self._cold_kernel, itertools.count())
        for warm in itertools.cycle([*self._kernels.warm, None, *self._kernels.warm]):
            if self._done.wait(0.2):
                return
            try:
                with contextlib.suppress(*[cukiln.CacheError] * strict):
                    compiled(client, *(warm or next(colds)))
                    self._served[threading.current_thread()] += 1
            except BaseException as mistake:
                self._mistakes.append(mistake)
                return


def committed(farm):
    rows = "SELECT key, cubin_sha256 FROM requests UNION ALL SELECT id, key FROM runs"
    return set(farm.sql(rows))

"""What a server remembers of the purges, to spot entries that an older Redis has brought back."""

import time
from collections import deque
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from cukiln_core.requests import Key

# Redis holds the epoch of its last purge here. A snapshot or a replica sets it back.
EPOCH_NAME = "cukiln:purge-epoch"
_KEPT_SECONDS = 86_400


class _Purge(NamedTuple):
    epoch: str
    keys: frozenset[Key]
    learnt_at: float


class KnownPurges:
    def __init__(self) -> None:
        self._purges: deque[_Purge] = deque()
        self.up_to_date_epoch = ""  # a Redis that holds this one has had every purge

    def add(self, epoch: str, keys: Iterable[Key]) -> None:
        now = time.monotonic()
        while self._purges and self._purges[0].learnt_at < now - _KEPT_SECONDS:
            self._purges.popleft()
        self._purges.append(_Purge(epoch, frozenset(keys), now))
        self.up_to_date_epoch = epoch

    def purged_after(self, epoch: str, keys: Sequence[Key]) -> set[Key]:
        """Gives those of the keys that were purged after this epoch.

        An epoch that is not known is taken to be older than all that are.
        """
        purged: set[Key] = set()
        if epoch != self.up_to_date_epoch:
            for purge in reversed(self._purges):
                if purge.epoch == epoch:
                    break
                purged |= purge.keys.intersection(keys)
        return purged

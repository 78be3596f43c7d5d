"""Counts a store's failures, and logs an outage once and not for every call."""

import contextlib
import logging
from collections.abc import Iterator

from cukiln_store.store import Store, StoreError, Wrapper

logger = logging.getLogger("cukiln.store")


class Metrics(Wrapper):
    def __init__(self, store: Store, loss: str = "entries can be neither read nor stored") -> None:
        super().__init__(store)
        self._loss = loss
        self.failures = 0  # since the last call that succeeded

    @contextlib.contextmanager
    def _around(self) -> Iterator[None]:
        try:
            yield
        except StoreError as error:
            if not self.failures:
                logger.warning("%s: %s", self._loss, error)
            self.failures += 1
            raise
        if self.failures:
            logger.warning("no longer so, after %d failed calls: %s", self.failures, self._loss)
            self.failures = 0

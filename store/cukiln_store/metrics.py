"""Counts a store's failures, and logs an outage once and not for every call."""

import contextlib
import logging
from collections.abc import Iterator

from cukiln_store.store import StoreError, Wrapper

logger = logging.getLogger("cukiln.store")


class Metrics(Wrapper):
    failures = 0  # since the last call that succeeded

    @contextlib.contextmanager
    def _around(self) -> Iterator[None]:
        try:
            yield
        except StoreError as error:
            if not self.failures:
                logger.warning("entries can be neither read nor stored: %s", error)
            self.failures += 1
            raise
        if self.failures:
            logger.warning("the store works again, after %d failed calls", self.failures)
            self.failures = 0

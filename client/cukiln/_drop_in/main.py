"""Starts the drop-in. A program runs it once for each kernel, so its processes share one budget."""

import contextlib
import os
import sys
import time
from typing import NoReturn

from cukiln._boundary import Boundary
from cukiln._settings import read_settings
from cukiln_compilers.framework import Compilation, Served
from cukiln_compilers.tileiras.drop_in import DropIn
from cukiln_core.errors import Error

# A process that starts later than this after the last wait is taken for another program's.
_KEPT_SECONDS = 60
_LEAST_KEPT_SECONDS = 0.25


def main() -> NoReturn:
    try:
        # Frontends parse our standard error, so a fault of the cache is only counted.
        # A process with one kernel has nothing to prefetch.
        boundary = _BoundaryWithStoredBudget(
            read_settings()._replace(warns=False, prefetches=False)
        )
        with contextlib.closing(boundary):
            status = DropIn(boundary, sys.argv[1:], before_exec=boundary.close).run()
        sys.stdout.flush()
        sys.stderr.flush()
    except (Error, OSError) as error:
        sys.exit(f"cukiln-tileiras: {error}")
    os._exit(status)  # Python's own teardown would add a tenth to a hit


class _BoundaryWithStoredBudget(Boundary):
    """Keeps the wait budget in the local cache."""

    def serve(self, compilation: Compilation) -> Served:
        budget, topic = self.session.budget, ("wait budget", self.settings.url)
        kept_at, lost, has_lost_a_race = self.session.cache.metadata(*topic) or (0, 0, False)
        if 0 <= time.time() - kept_at < _KEPT_SECONDS:
            budget.lost, budget.has_lost_a_race = lost, has_lost_a_race
        inherited = budget.lost
        try:
            return super().serve(compilation)
        finally:
            if budget.lost != inherited and max(budget.lost, inherited) >= _LEAST_KEPT_SECONDS:
                self.session.cache.set_metadata(
                    [time.time(), budget.lost, budget.has_lost_a_race], *topic
                )
            self.session.usage.is_optional |= not budget.left  # or each would wait to report

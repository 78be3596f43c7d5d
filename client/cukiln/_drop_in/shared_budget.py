"""A program starts the drop-in once for each kernel, so those processes share one wait budget."""

import contextlib
import time
from collections.abc import Iterator

from cukiln._compile.session import Session

# A process that starts later than this after the last wait is taken for another program's.
_KEPT_SECONDS = 60
_LEAST_KEPT_SECONDS = 0.25


@contextlib.contextmanager
def sharing_the_budget(session: Session) -> Iterator[None]:
    budget, topic = session.budget, ("wait budget", session.remote.url)
    kept_at, lost, has_lost_a_race = session.cache.metadata(*topic) or (0, 0, False)
    if 0 <= time.time() - kept_at < _KEPT_SECONDS:
        budget.lost, budget.has_lost_a_race = lost, has_lost_a_race
    inherited = budget.lost
    try:
        yield
    finally:
        if budget.lost != inherited and max(budget.lost, inherited) >= _LEAST_KEPT_SECONDS:
            session.cache.set_metadata([time.time(), budget.lost, budget.has_lost_a_race], *topic)
        session.usage.is_optional |= not budget.left  # or each process would wait to report

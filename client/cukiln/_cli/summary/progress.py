"""Tells a person at a terminal that the program is still waiting for its compilers."""

import os
import time
from collections import Counter

from cukiln._cli.summary.events import Events, compiler_title
from cukiln._cli.summary.formats import outcomes_in_words
from cukiln._cli.summary.seconds import waited_by_compiler
from cukiln._cli.tables import printable

# Both are of waiting, so a program that runs for days says nothing more once it is warm.
_FIRST_SECONDS, _LATER_SECONDS = 5, 15


class Progress:
    def __init__(self, events: Events) -> None:
        self._events = events
        self._due_at_seconds: float = _FIRST_SECONDS
        self._not_before = 0.0

    def next_line(self) -> str | None:
        """Gives a whole line, since one that redraws itself would erase the program's output."""
        events, now = self._events, time.time()
        if now < self._not_before:
            return None
        has_news = events.read()
        open_spans = [
            span._replace(waited=max(0, now - span.at))
            for span in events.open_spans.values()
            if os.path.exists(f"/proc/{span.pid}")  # one that was killed ends no span
        ]
        if not (has_news or open_spans):
            return None
        waited = sum(waited_by_compiler(events, open_spans).values())
        # It cannot be due any sooner, and to add up a long log each second would take a core.
        self._not_before = now + self._due_at_seconds - waited
        if waited < self._due_at_seconds:
            return None
        self._due_at_seconds = waited + _LATER_SECONDS
        parts = [f"cuKiln: waited {waited:.0f} s for compilers so far"]
        parts.append(outcomes_in_words(Counter(each.outcome for each in events.compiles)))
        if open_spans:
            latest = max(open_spans, key=lambda span: span.at)
            parts.append(f"now {latest.kernel or 'a compile'} ({compiler_title(latest.route)})")
        return printable("; ".join(filter(None, parts)))

"""What this program has used, so that its next run can be prefetched or compiled ahead."""

import contextlib
import hashlib
import os
import sys
from collections.abc import Iterator
from contextvars import ContextVar

from cukiln._settings import Settings
from cukiln_core.limits import MAX_LISTED
from cukiln_core.mode import CodegenMode, mode_name
from cukiln_core.replies import Outcome
from cukiln_core.requests import Key
from cukiln_core.values import Json, canonical_json

# After this many misses, another would hardly show what has changed.
_MAX_MISSES_FOLLOWED = 8

_is_listing = ContextVar("whether keys join the working set", default=True)


class WorkingSet:
    def __init__(self, settings: Settings) -> None:
        self._is_on = settings.prefetches
        self._shares_tuning = settings.tuning != "off"
        self.program: dict[str, str] = {}  # as the server knows it; empty until it is recognized
        self.entry_keys: dict[Key, None] = {}
        self.tuning_keys: dict[Key, None] = {}
        self._misses = 0
        self._followed_at = -1

    def __len__(self) -> int:
        return len(self.entry_keys) + len(self.tuning_keys)

    def recognize(self, kernel: str, target: str, mode: CodegenMode) -> None:
        """By the names of the program and its first kernel, which outlast a move or an edit."""
        if self._is_on and not self.program:
            name = hashlib.sha256(canonical_json([_name_of_main(), kernel])).hexdigest()
            # With shared tuning a run uses only the winners of its sweeps.
            variant = f"{target} {mode_name(mode)}" + (" tuned" if self._shares_tuning else "")
            self.program = {"program": name, "variant": variant}

    def add(self, key: Key | None, outcome: Outcome) -> None:
        self._misses += outcome == "compiled"
        if key and outcome != "fallback" and _is_listing.get():
            self._list(key, self.entry_keys)

    def add_tuning(self, key: Key) -> None:
        self._list(key, self.tuning_keys)

    def query_for_a_miss(self) -> Json:
        """Has the server compile ahead. Of the requests that are sent together, only one does."""
        position = len(self.entry_keys)
        if (
            not self.program
            or self._misses >= _MAX_MISSES_FOLLOWED
            or position == self._followed_at
        ):
            return {}
        self._followed_at = position
        return {"program": self.program["program"], "position": position}

    def to_json(self) -> Json:
        return self.program | {"entry_keys": [*self.entry_keys], "tuning_keys": [*self.tuning_keys]}

    def _list(self, key: Key, keys: dict[Key, None]) -> None:
        if self.program and len(keys) < MAX_LISTED:
            keys[key] = None


@contextlib.contextmanager
def unlisted() -> Iterator[None]:
    """For compiles that the next run will not need."""
    token = _is_listing.set(False)
    try:
        yield
    finally:
        _is_listing.reset(token)


def _name_of_main() -> str:
    main = sys.modules.get("__main__")
    module = getattr(getattr(main, "__spec__", None), "name", None)
    return str(module or os.path.basename(getattr(main, "__file__", None) or ""))

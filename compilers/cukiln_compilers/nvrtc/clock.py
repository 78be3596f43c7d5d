"""Tells whether CUDA C++ could read the date or the time."""

import re
from collections.abc import Sequence

_NAMES = ("__DATE__", "__TIME__", "__TIMESTAMP__")
_COMMENT = re.compile(r'("(?:\\.|[^"\\\n])*")|/\*.*?\*/|//[^\n]*', re.DOTALL)
_PART = re.compile(r"\b[_ADEIMPST]{1,12}\b")
# With more, the one-letter names of any template library would spell them.
_MAX_PARTS = 4


def may_read_the_clock(texts: Sequence[str]) -> bool:
    """Says whether the texts name a macro of the clock, or could paste its name together with `##`.

    A toolkit's macro may hold the `##`.
    """
    if any(name in text for text in texts for name in _NAMES):
        return True
    return _can_spell_a_name(texts) and _can_spell_a_name([_COMMENT.sub(r"\1 ", t) for t in texts])


def _can_spell_a_name(texts: Sequence[str]) -> bool:
    parts = {part for text in texts for part in _PART.findall(text)}
    return any(_can_spell(name, parts, _MAX_PARTS) for name in _NAMES)


def _can_spell(name: str, parts: set[str], most: int) -> bool:
    return name in parts or (
        most > 1
        and any(name.startswith(p) and _can_spell(name[len(p) :], parts, most - 1) for p in parts)
    )

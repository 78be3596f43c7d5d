"""A three-way merge of JSON, for guessing how a change will reach other requests."""

from cukiln_compilers.differences import same
from cukiln_core.values import Json


def merge(old: Json, new: Json, other: Json, only_shared: bool = False) -> Json:
    """Gives `other`, with each change from `old` to `new` wherever it has what `old` had.

    With `only_shared`, members that `new` adds or drops count only where all else was the same.
    """
    if not all(isinstance(each, dict) for each in (old, new, other)):
        return new if same(other, old) else other
    if only_shared and old.keys() != new.keys() and same(other, old):
        return new
    merged = dict(other)
    for name in old.keys() & new.keys() & other.keys():
        merged[name] = merge(old[name], new[name], other[name], only_shared)
    if only_shared:
        return merged
    added = {name: new[name] for name in new.keys() - old.keys()}
    return added | {name: merged[name] for name in merged.keys() - (old.keys() - new.keys())}

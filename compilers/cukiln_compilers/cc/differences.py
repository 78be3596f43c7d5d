"""Names the header, flag or tool that sets a request apart from an earlier one."""

from collections import Counter
from collections.abc import Iterator, Sequence

from cukiln_compilers.cc.request import CcRequest
from cukiln_compilers.cc.roots import shown
from cukiln_compilers.differences import Difference

_MAX_SHOWN = 120


def of_cc_requests(old: CcRequest, new: CcRequest) -> Iterator[Difference]:
    if old.source != new.source:
        yield Difference("source", f"{new.kernel} changed")
    yield from _of_arguments(old.arguments, new.arguments)
    for name in {**new.facts, **old.facts}:
        # Some facts follow from the flags, which say more.
        if old.facts.get(name) != new.facts.get(name) and old.arguments == new.arguments:
            yield Difference("toolchain", f"{name} changed")
    known = {tuple(change) for change in old.changes}
    for name, what, _ in (change for change in new.changes if tuple(change) not in known):
        yield Difference("source", f"{shown(name)} {what}")


def _of_arguments(old: Sequence[str], new: Sequence[str]) -> Iterator[Difference]:
    gone, added = (
        " ".join(map(shown, (Counter(first) - Counter(second)).elements()))[:_MAX_SHOWN]
        for first, second in ((old, new), (new, old))
    )
    if gone and added:
        yield Difference("options", f"flag {gone} → {added}")
    elif gone or added:
        yield Difference("options", f"flag {gone} removed" if gone else f"flag {added} added")
    elif old != new:
        yield Difference("options", "the order of the flags changed")

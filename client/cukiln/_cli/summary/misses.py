"""Puts a run's misses and failures into a few lines. These may quote the program's source."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from cukiln._cli.summary.advice import Finding
from cukiln._cli.summary.events import Compile, Events
from cukiln._cli.summary.seconds import is_within, on_the_clock
from cukiln._cli.tables import churn_lines, kernel_name
from cukiln_core.values import Json

_MAX_NAMED, _MAX_NAME = 2, 40


def every_miss(said: Json) -> list[str]:
    """Gives a line for each distinct miss. `said` is the server's account of the run's misses."""
    lines = Counter(f"{kernel_name(miss)} missed: {miss['reason']}" for miss in said["misses"])
    counted = [f"{line} ({n} times)" if n > 1 else line for line, n in lines.items()]
    return counted + churn_lines(said["churn"])


def main_misses(events: Events, said: Json) -> Iterator[Finding]:
    """Yields a finding for each reason of a miss, and for each constant that keeps changing.

    A kernel has the reason of its first miss, since a sweep's others differ from that.
    """
    first_reasons: dict[str, str] = {}
    names = {miss["key"]: kernel_name(miss) for miss in said["misses"]}
    for miss in said["misses"]:
        first_reasons.setdefault(kernel_name(miss), miss["reason"])
    by_reason = defaultdict[str, dict[str, list[Compile]]](lambda: defaultdict(list))
    for each in events.compiles:
        if each.key in names and each.outcome in ("compiled", "joined"):
            by_reason[first_reasons[names[each.key]]][names[each.key]].append(each)
    for reason, kernels in by_reason.items():
        yield _finding(kernels, f"missed: {reason}")
    for churn in said["churn"]:
        own = [each for each in events.compiles if each.kernel == churn["kernel"]]
        if not any(is_within(each, sweep) for each in own for sweep in events.sweeps.values()):
            yield Finding(None, *churn_lines([churn]))


def failures(events: Events) -> Iterator[Finding]:
    """Gives the latest last."""
    by_error = defaultdict[str, dict[str, list[Compile]]](lambda: defaultdict(list))
    for each in events.compiles:
        if each.outcome == "failed":
            by_error[each.error][each.kernel or "a kernel"].append(each)
            by_error[each.error] = by_error.pop(each.error)
    for error, kernels in by_error.items():
        yield _finding(kernels, f"failed: {error}")


def _finding(kernels: dict[str, list[Compile]], what: str) -> Finding:
    names = sorted(kernels, key=lambda name: -on_the_clock(kernels[name]))
    more = f" and {len(names) - _MAX_NAMED} more" if len(names) > _MAX_NAMED else ""
    compiles = [each for group in kernels.values() for each in group]
    times = f" ({len(compiles)} requests in all)" if len(compiles) > len(names) else ""
    shown = (n if len(n) <= _MAX_NAME else f"…{n[-_MAX_NAME:]}" for n in names[:_MAX_NAMED])
    text = f"{', '.join(shown)}{more} {what}{times}"
    return Finding(round(on_the_clock(compiles), 3), text)

"""What the page of one `cukiln run` shows. Every function blocks."""

from collections import defaultdict

import sqlalchemy as sa

from cukiln_core.replies import OUTCOMES, Failure
from cukiln_server.dashboard.lists import keep_recorded_keys
from cukiln_server.db import misses, program_runs, tables
from cukiln_server.db.tables import Row


def describe(
    connection: sa.Connection, run_id: str, with_reasons: bool, with_source: bool
) -> Row | None:
    if not (run := program_runs.find_run(connection, run_id)):
        return None
    if with_reasons:
        _add_reasons(connection, run, with_source)
    if with_source:
        _add_logs(connection, run)
    previous = _compared(program_runs.previous_run(connection, run), run)
    keep_recorded_keys(connection, run["compiles"], with_source)
    return run | {"previous": previous}


def _add_reasons(connection: sa.Connection, run: Row, with_source: bool) -> None:
    found = misses.of_run(connection, run)
    if with_source:
        misses.with_diffs(connection, [*found.values()])
    for each in run["compiles"]:
        if each["outcome"] in ("compiled", "joined") and (miss := found.get(each["key"])):
            each |= {"why": miss["reason"], "diff": miss.get("diff")}


def _add_logs(connection: sa.Connection, run: Row) -> None:
    """Gives each failed compile its log.

    A run holds no log of its own, so that a purge of the source has only one place to erase.
    """
    if not (failed := [each for each in run["compiles"] if each["outcome"] == "failed"]):
        return
    query = tables.failures.select().where(
        tables.failures.c.kernel.in_({f["kernel"] for f in failed})
    )
    logs = defaultdict(list)
    for row in reversed(program_runs.rows_during(connection, run, query)):
        logs[row["kernel"]].append(Failure(row["stage"], row["log"]))
    for each in sorted(failed, key=lambda each: each["at"]):
        if own := logs[each["kernel"]]:
            failure = own.pop()
            each |= {"log": failure.log, "headline": failure.headline}


def _compared(previous: Row | None, run: Row) -> Row | None:
    """Describes the previous run, and how this one differs.

    Its `changes` are None if either record is cut, since a kernel may only seem to be absent.
    """
    if not previous:
        return None
    is_whole = _is_whole(previous) and _is_whole(run)
    changes = _changes(previous["compiles"], run["compiles"]) if is_whole else None
    return {column.name: previous[column.name] for column in program_runs.FACTS} | {
        "changes": changes
    }


def _is_whole(run: Row) -> bool:
    return len(run["compiles"]) >= sum(run[outcome] for outcome in (*OUTCOMES, "failed"))


def _changes(before: list[Row], after: list[Row]) -> list[Row]:
    """Says what has changed for each kernel that two runs did not use alike."""
    old, new = _by_kernel(before), _by_kernel(after)
    changes = []
    for kernel in sorted(old.keys() | new.keys()):
        if kernel not in old or kernel not in new:
            changes.append(
                {"kernel": kernel, "change": "new" if kernel in new else "no longer used"}
            )
            continue
        was, now = old[kernel], new[kernel]
        if "failed" in was["outcome"] ^ now["outcome"]:
            change = "fails now" if "failed" in now["outcome"] else "no longer fails"
            changes.append({"kernel": kernel, "change": change})
            continue
        words = [
            f"{facet} {_listed(was[facet])} → {_listed(now[facet])}"
            for facet in ("target", "mode", "reason")
            if was[facet] != now[facet]
        ]
        added, dropped = len(now["key"] - was["key"]), len(was["key"] - now["key"])
        if (added or dropped) and not words:
            words.append(f"specializations: {added} new, {dropped} no longer used")
        changes += [{"kernel": kernel, "change": "; ".join(words)}] if words else []
    return changes


def _by_kernel(compiles: list[Row]) -> dict[str, dict[str, set[str]]]:
    found: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for each in compiles:
        for facet in ("key", "outcome", "target", "mode", "reason"):
            found[each["kernel"]][facet].update(filter(None, [each[facet]]))
    return found


def _listed(values: set[str]) -> str:
    return ", ".join(sorted(values)) or "none"

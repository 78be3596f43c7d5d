"""Explains a miss by what set its request apart from the nearest earlier one."""

import functools
from collections.abc import Collection, Iterator
from typing import Any

import sqlalchemy as sa

from cukiln_compilers.all_compilers import compiler_of
from cukiln_compilers.differences import Difference, of_assembly
from cukiln_core.requests import Request
from cukiln_server.db import program_runs, tables
from cukiln_server.db.requests import small_request_of
from cukiln_server.db.tables import under_prefix

_CANDIDATES = 50
_MAX_NAMED = 3
_FIRST_SEEN = Difference("first seen", "first seen")
_EVICTED, _PURGED = Difference("evicted", "evicted"), Difference("evicted", "purged")
_TOO_LARGE = Difference("several", "it is too large to be compared with the earlier requests")
_UNEXPLAINED = Difference("several", "it cannot be compared with the earlier requests")

_requests, _uses = tables.requests.c, tables.uses.c


class MissReasons:
    """Serves one batch of misses, once their requests have been written."""

    def __init__(self, connection: sa.Connection, purged: Collection[str]) -> None:
        """`purged` has the keys that were marked so before that."""
        self._connection, self._purged = connection, purged
        self._find_run = functools.cache(functools.partial(program_runs.find_run, connection))
        releases = connection.execute(tables.assemblers.select())
        self._releases = {row.identity: row.release for row in releases}

    def explain(
        self, key: str, asked_at: float, job: str, job_prefix: str | None, mode_set_by: str
    ) -> tuple[Difference, str | None] | None:
        """Gives the reason, and the key that it was compared with.

        Gives None for an unrecorded request.
        """
        own = self._connection.execute(tables.requests.select().where(_requests.key == key)).first()
        if not own:
            return None
        if own.created_at < asked_at:
            return _PURGED if key in self._purged else _EVICTED, None
        try:
            if not (request := small_request_of(own)):
                return _TOO_LARGE, None
            for keys in self._candidates(own, asked_at, job, job_prefix):
                if found := self._compare(request, keys):
                    nearest = min(found, key=lambda each: _distance(found[each]))
                    return _summarize(found[nearest], mode_set_by), nearest
        except (AttributeError, LookupError, TypeError, ValueError):
            return _UNEXPLAINED, None  # a request's values may have any shape
        return _FIRST_SEEN, None

    def _candidates(
        self, own: Any, asked_at: float, job: str, job_prefix: str | None
    ) -> Iterator[list[str]]:
        """Yields keys to compare with: of the job's previous run, of the job, and of all jobs.

        A request of a later group may be nearer, and say nothing of what this job has changed.
        """
        namesakes = sa.select(_requests.key).filter_by(kernel=own.kernel, route=own.route)
        namesakes = namesakes.where(_requests.created_at < asked_at).limit(_CANDIDATES)
        of_the_job = namesakes.join(tables.uses, _uses.key == _requests.key).where(_uses.job == job)
        of_the_job = of_the_job.order_by(_uses.last_used_at.desc(), _requests.created_at.desc())
        if job_prefix:
            is_own = _uses.key == _requests.key, under_prefix(_uses.job, job_prefix)
            namesakes = namesakes.where(sa.exists().where(*is_own))
        namesakes = namesakes.order_by(_requests.created_at.desc())

        run_id = program_runs.latest_with_kernel(self._connection, job, own.kernel, asked_at)
        if run := run_id and self._find_run(run_id):
            keys = [each["key"] for each in run["compiles"] if each["kernel"] == own.kernel]
            yield [*self._connection.scalars(namesakes.where(_requests.key.in_(keys)))]
        yield [*self._connection.scalars(of_the_job)]
        yield [*self._connection.scalars(namesakes)]

    def _compare(self, request: Request, keys: list[str]) -> dict[str, list[Difference]]:
        query = sa.select(*_requests["key", "route", "body"]).where(_requests.key.in_(keys))
        earlier = {row.key: small_request_of(row) for row in self._connection.execute(query)}
        found = {k: _differences(old, request, self._releases) for k in keys if (old := earlier[k])}
        # With no name, only equal code is the same kernel.
        return {k: v for k, v in found.items() if v and (request.kernel or "source" not in dict(v))}


def distance(old: Request, new: Request) -> int:
    return _distance(_differences(old, new, {}))


def _summarize(differences: list[Difference], mode_set_by: str) -> Difference:
    cause = f" (set by {mode_set_by.replace(',', ' and ')})" if mode_set_by else ""
    named = [text + cause if kind == "mode" else text for kind, text in differences[:_MAX_NAMED]]
    if len(differences) > _MAX_NAMED:
        named.append(f"and {len(differences) - _MAX_NAMED} more")
    return Difference(differences[0].kind if len(named) == 1 else "several", "; ".join(named))


def _differences(old: Request, new: Request, releases: dict[str, str]) -> list[Difference]:
    if not (compiler := compiler_of(new)).are_comparable(old, new):
        return []
    found = of_assembly(old.assembly, new.assembly, compiler.name_in_misses, releases)
    return list(dict.fromkeys([*found, *compiler.differences(old, new)]))


def _distance(found: list[Difference]) -> int:
    """Weighs the differences between two requests.

    Other code is further than another setting, and moved lines are nearest of all.
    """
    return sum({"lines": 1, "source": 5}.get(kind, 2) for kind, _ in found)

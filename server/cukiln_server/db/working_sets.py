"""The keys that runs of each program have used. No token's are ever read for another."""

import hashlib
import time
from collections.abc import Iterable
from typing import NamedTuple

import sqlalchemy as sa

from cukiln_core.requests import Key
from cukiln_server.db.tables import insert_for, unpacked, working_sets

# Several, since machines differ in their toolchain, and branches in their kernels.
_MAX_OF_A_PROGRAM = 4
_MAX_OF_A_JOB = 64
_MAX_OF_A_TOKEN = 1000
# A set is outdated once another of its program is this much newer.
_OUTDATED_SECONDS = 7 * 86_400

_sets = working_sets.c


class Owner(NamedTuple):
    token: str
    program: str
    job: str


class WorkingSet(NamedTuple):
    entry_keys: list[Key]
    tuning_keys: list[Key]


class Reported(NamedTuple):
    """A working set as a client reported it.

    Its keys are packed, since it waits in the write buffer.
    """

    owner: Owner
    variant: str
    entry_keys: bytes
    tuning_keys: bytes


def add_working_sets(connection: sa.Connection, reported: Iterable[Reported]) -> None:
    tokens = set()
    for each in sorted(reported):
        _add(connection, each)
        tokens.add(each.owner.token)
    for token in sorted(tokens):
        times = sa.select(_sets.used_at).where(is_theirs := _sets.token == token)
        oldest_kept = times.order_by(_sets.used_at.desc()).offset(_MAX_OF_A_TOKEN - 1).limit(1)
        is_older = _sets.used_at < oldest_kept.scalar_subquery()
        connection.execute(working_sets.delete().where(is_theirs, is_older))


def find_working_sets(
    connection: sa.Connection, owner: Owner, variant: str | None = None
) -> list[WorkingSet]:
    """Gives the job label's sets if it has any, and else the program's, the likeliest first."""
    is_program = _sets.program == owner.program
    query = sa.select(_sets.entry_keys, _sets.tuning_keys).where(
        _sets.token == owner.token, sa.true() if variant is None else _sets.variant == variant
    )
    of_job = query.where(_sets.job == owner.job).order_by(is_program.desc(), _sets.used_at.desc())
    rows = connection.execute(of_job.limit(_MAX_OF_A_JOB)).all() if owner.job else []
    of_program = query.where(is_program).order_by(_sets.used_at.desc())
    rows = rows or connection.execute(of_program.limit(_MAX_OF_A_PROGRAM)).all()
    return [WorkingSet(*map(unpacked, row)) for row in rows]


def _add(connection: sa.Connection, reported: Reported) -> None:
    """Stores a working set.

    A run reports its set as it grows, so one that only begins another is not kept.
    """
    owner, variant, *lists = reported
    where, now = owner._asdict() | {"variant": variant}, time.time()
    digest = hashlib.sha256(b"".join(lists)).hexdigest()
    query = working_sets.select().filter_by(**where).where(_sets.sha256 != digest)
    others = connection.execute(query.order_by(_sets.used_at.desc())).all()
    if any(_begins(lists, (row.entry_keys, row.tuning_keys)) for row in others):
        return
    distinct = [row for row in others if not _begins((row.entry_keys, row.tuning_keys), lists)]
    kept = [row for row in distinct if row.used_at > now - _OUTDATED_SECONDS]
    dropped = {row.sha256 for row in others} - {row.sha256 for row in kept[: _MAX_OF_A_PROGRAM - 1]}
    if dropped:
        connection.execute(
            working_sets.delete().filter_by(**where).where(_sets.sha256.in_(dropped))
        )
    insert = insert_for(connection)(working_sets).values(
        sha256=digest, entry_keys=lists[0], tuning_keys=lists[1], used_at=now, **where
    )
    connection.execute(
        insert.on_conflict_do_update(index_elements=working_sets.primary_key, set_={"used_at": now})
    )


def _begins(shorter: Iterable[bytes], longer: Iterable[bytes]) -> bool:
    return all(map(bytes.startswith, longer, shorter))

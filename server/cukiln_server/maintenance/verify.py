"""Builds a request's stored entries again, names what differs, and repairs damaged copies."""

import asyncio
import itertools
import secrets
from collections.abc import AsyncIterator, Mapping
from typing import NamedTuple

from cukiln_compilers.all_compilers import compiler_of
from cukiln_core.entries import Entry, OutputEntry
from cukiln_core.errors import DamagedEntry
from cukiln_core.limits import HEARTBEAT_SECONDS
from cukiln_core.replies import REPAIRED, Failure, frame
from cukiln_core.requests import Key, Request, key_of
from cukiln_core.values import canonical_json
from cukiln_core.writers import is_uploader
from cukiln_server.db.stored_entries import sizes_of
from cukiln_server.scheduler.jobs import Jobs, JobState, Priority
from cukiln_server.storage.entry_cache import EntryCache
from cukiln_store.shared_cache import Stored, decoded
from cukiln_store.store import StoreError


class Copies(NamedTuple):
    whole: list[Stored]
    damaged: list[str]  # the tiers that should have one, and have none that can be read


async def find_copies(cache: EntryCache, key: Key) -> Copies:
    """Raises StoreError, since a tier that cannot be read has not been verified."""
    copies = Copies([], [])
    for name, tier in cache.shared_tiers.items():
        # Before the read, so that an entry that is just being written is not taken for damaged.
        if cache.durable and tier is cache.durable:
            is_expected = bool(await cache.durable.query(sizes_of, [key]))
        else:
            [is_expected] = await tier.touch([key])
        [encoded] = await tier.get_many([key])
        try:
            copies.whole.append(await decoded(encoded or b"", key))
        except DamagedEntry:
            if is_expected:
                copies.damaged.append(name)
    return copies


async def verify(
    jobs: Jobs, cache: EntryCache, request: Request, can_build: bool
) -> AsyncIterator[bytes]:
    """Yields the lines of a compile's reply, and then a JSON list of the findings."""
    task = asyncio.create_task(_findings(jobs if can_build else None, cache, request))
    try:
        while not (await asyncio.wait([task], timeout=HEARTBEAT_SECONDS))[0]:
            yield frame({"state": "running"})
        verdict = canonical_json(task.result())
        yield frame({"outcome": "compiled", "size": len(verdict)}, verdict)
    except Failure as failure:
        yield frame({"failure": failure.to_json()})
    except StoreError as error:
        failed = Failure("unavailable", f"it cannot be read or repaired: {error}")
        yield frame({"failure": failed.to_json()})
    finally:
        task.cancel()


async def _findings(jobs: Jobs | None, cache: EntryCache, first: Request) -> list[str]:
    """Lists what differs and what was repaired, over both stages.

    With no `jobs` nothing is compared, and only another tier's copy can repair one.
    """
    findings: list[str] = []
    request: Request | None = first
    while request:
        copies = await find_copies(cache, key := key_of(request))
        if not compiler_of(request).has_workers:
            built = next(iter(copies.whole), None)  # so its copies are compared with each other
        else:
            built = await _build(jobs, request) if jobs else None
        differences = _differences(request, built, copies.whole) if built else []
        # Not the new build if there is a copy, since some compilers never repeat themselves.
        if not (sound := copies.whole[0] if copies.whole else built):
            raise Failure("unavailable", "it is damaged, and no worker can build it again")
        findings += differences
        if copies.damaged and not differences:
            findings += await _repair(cache, key, sound)
        request = compiler_of(request).next_request(request, sound.entry)
    return [*dict.fromkeys(findings)]


async def _build(jobs: Jobs, request: Request) -> Stored:
    # Under a key of its own, so that no launch joins it and no stored entry answers it.
    job = Key(secrets.token_hex(32))
    return await jobs.run(request, job, JobState(Priority.PREWARM, is_trial=True))


def _differences(request: Request, built: Stored, copies: list[Stored]) -> list[str]:
    new, stored = _parts(built.entry), [_parts(each.entry) for each in copies]
    ignored = compiler_of(request).unrepeatable_parts(request)
    writers = sorted({str(each.entry.writer) for each in copies if is_uploader(each.entry.writer)})
    whose = f" (uploaded by {' and '.join(writers)})" if writers else ""
    return [
        name + whose
        for name in dict.fromkeys(itertools.chain(new, *stored))
        if name not in ignored and any(each.get(name) != new.get(name) for each in stored)
    ]


def _parts(entry: Entry) -> Mapping[str, object]:
    """Gives all but the times, the log and the writer, under the names that a finding uses."""
    if isinstance(entry, OutputEntry):
        return entry.outputs
    return {"bytecode": entry.content, "bytecode_key": entry.next_key, **entry.details}


async def _repair(cache: EntryCache, key: Key, sound: Stored) -> list[str]:
    # It looks again, so as not to bring back what was purged during the build.
    damaged = (await find_copies(cache, key)).damaged
    for name in damaged:
        await cache.shared_tiers[name].put(key, sound.encoded)
    return [f"{REPAIRED}its copy in {name} was damaged or gone" for name in damaged]

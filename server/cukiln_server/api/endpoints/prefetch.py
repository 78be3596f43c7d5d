"""Sends a program what its earlier runs used. core/cukiln_core/replies.py has the format."""

from collections.abc import AsyncIterator, Iterable
from itertools import chain, islice

import fastapi
import sqlalchemy as sa
from fastapi import APIRouter, Response

from cukiln_core.entries import next_key
from cukiln_core.limits import HELD_DIGITS, MAX_LISTED, MAX_PREFETCH_BYTES, MIB
from cukiln_core.replies import frame
from cukiln_core.requests import Key
from cukiln_core.values import Json, canonical_json
from cukiln_server.api.bodies import documented, read_body
from cukiln_server.api.components import GIVES_BYTES, components_of, streamed
from cukiln_server.api.hits import owner_of
from cukiln_server.db.tuning import find_records
from cukiln_server.db.working_sets import Owner, find_working_sets
from cukiln_server.schemas import PrefetchBody
from cukiln_store.shared_cache import read_results
from cukiln_store.store import Store

# Few enough that hits are answered in between, and that a client soon has the first.
_KEYS_AT_ONCE = 32
_MAX_TUNING_BYTES = 4 * MIB

router = APIRouter()


@router.post("/v1/prefetch", openapi_extra=documented(PrefetchBody), **GIVES_BYTES)
async def prefetch(http: fastapi.Request) -> Response:
    """What this token's earlier runs of a program or a CUKILN_JOB used. Nothing is counted."""
    body, components = await read_body(http, PrefetchBody), components_of(http)
    keys, first_line = await components.write_buffer.read(
        _choose, owner_of(http, body.program), body.variant, body.held
    )
    return streamed(_stream(components.cache, keys, first_line))


def _choose(
    connection: sa.Connection, owner: Owner, variant: str, held: str
) -> tuple[list[Key], bytes]:
    """Gives the keys of the entries to send, and the line of tuning records."""
    sets = find_working_sets(connection, owner, variant)
    starts = {held[at : at + HELD_DIGITS] for at in range(0, len(held), HELD_DIGITS)}

    def lacking(lists: Iterable[list[Key]]) -> list[Key]:
        distinct = dict.fromkeys(chain.from_iterable(lists))
        return [*islice((key for key in distinct if key[:HELD_DIGITS] not in starts), MAX_LISTED)]

    records: dict[Key, Json] = {}
    room = _MAX_TUNING_BYTES
    for key, record in find_records(connection, lacking(s.tuning_keys for s in sets)).items():
        if (room := room - len(canonical_json({key: record}))) >= 0:
            records[key] = record
    return lacking(each.entry_keys for each in sets), frame({"tuning": records})


async def _stream(cache: Store, keys: list[Key], first_line: bytes) -> AsyncIterator[bytes]:
    yield first_line
    room, second_stages = MAX_PREFETCH_BYTES - len(first_line), set[Key]()
    for at in range(0, len(keys), _KEYS_AT_ONCE):
        sizes, results = [], []
        wanted = [key for key in keys[at : at + _KEYS_AT_ONCE] if key not in second_stages]
        for key, result in (await read_results(cache, wanted)).items():
            # A working set may list both stages of one kernel.
            if key not in second_stages and (room := room - len(result)) >= 0:
                second_stages.add(next_key(key, {key: result}) or key)
                sizes.append((key, len(result)))
                results.append(result)
        yield frame({"results": sizes})
        for result in results:  # joining them would cost more than all the rest
            yield result
        if room < 0:
            break
    yield frame({"has_more": room < 0})

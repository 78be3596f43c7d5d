"""Checks that an upload is a request and a well-formed entry for it, and stamps its writer.

Nothing in it is run or loaded, so no check can show that the code is the request's. As a program,
`ROUTE WRITER`, it checks one with a large request on standard input, as validation.py does.
"""

import sys
from typing import Any

from cukiln_compilers.all_compilers import BY_ROUTE, compiler_of
from cukiln_compilers.compiler import Compiler
from cukiln_core.entries import (
    Entry,
    IntermediateEntry,
    OutputEntry,
    decode_entry,
    header_size,
    with_header_of,
)
from cukiln_core.errors import ConfigurationError, DamagedEntry
from cukiln_core.limits import (
    MAX_OUTPUT_BYTES,
    MAX_REQUEST_BYTES,
    MAX_UPLOADED_HEADER_BYTES,
    MAX_UPLOADED_SECONDS,
    MIB,
)
from cukiln_core.requests import Key, Request, is_shared, key_of
from cukiln_core.values import canonical_json, has_surrogates
from cukiln_server.api import validation
from cukiln_store.shared_cache import Stored


def stamped(request: Request, key: Key, sent: bytes, writer: str) -> Stored:
    """Gives the entry as it is to be stored. Raises ConfigurationError, with one line."""
    _require(is_shared(request), "a request with a nonce is never stored")
    try:
        too_long = f"the entry's header is over {MAX_UPLOADED_HEADER_BYTES // MIB} MiB"
        _require(header_size(sent) <= MAX_UPLOADED_HEADER_BYTES, too_long)
        entry = _checked(request, decode_entry(sent, key))._replace(writer=writer)
        return Stored(entry, with_header_of(entry, sent))
    except DamagedEntry as damage:
        raise ConfigurationError(str(damage)[:200]) from None


def _checked(request: Request, entry: Entry) -> Entry:
    compiler = compiler_of(request)
    is_first_stage = isinstance(entry, IntermediateEntry)
    _require(is_first_stage == bool(compiler.next_stage), "the entry is of the wrong kind")
    _require(
        canonical_json(entry.assembly.to_json()) == canonical_json(request.assembly.to_json()),
        "the entry's compiler, target or mode is not the request's",
    )
    _require_seconds(entry.seconds)
    if isinstance(entry, IntermediateEntry):
        compiler.check_upload(request, entry)
        _check_next_stage(request, entry)
        return entry
    _check_last_stage(request, entry)
    compiler.check_upload(request, entry)
    return entry._replace(load_check=None)


def _check_last_stage(request: Any, entry: OutputEntry) -> None:
    _require(entry.flags == [*request.flags], "the entry's flags are not the request's")
    _require(isinstance(entry.log, str) and not has_surrogates(entry.log), "the log is not text")
    if entry.cpu_seconds is not None:
        _require_seconds(entry.cpu_seconds)
    _require(bool(entry.outputs), "the entry has no output")
    _require(
        sum(map(len, entry.outputs.values())) <= MAX_OUTPUT_BYTES,
        f"the outputs are over the limit of {MAX_OUTPUT_BYTES // MIB} MiB",
    )


def _check_next_stage(request: Request, entry: IntermediateEntry) -> None:
    """Checks the request that a frontend's entry leads to.

    A worker may be given that request, so it must be one that a client could have sent.
    """
    too_large = f"the next stage's request is over the limit of {MAX_REQUEST_BYTES // MIB} MiB"
    _require(len(entry.content) <= MAX_REQUEST_BYTES, too_large)
    try:
        following = compiler_of(request).next_request(request, entry)
        assert following
        sent = canonical_json(following.to_json())
    except (LookupError, RecursionError, TypeError, ValueError):
        raise ConfigurationError("the entry makes no request for the next stage") from None
    _require(len(sent) <= MAX_REQUEST_BYTES, too_large)
    validation.validated(compiler_of(following).request_model(), sent)
    _require(entry.next_key == key_of(following), "the next key is not that of the next request")


def _require_seconds(seconds: Any) -> None:
    is_a_time = type(seconds) in (int, float) and 0 <= seconds <= MAX_UPLOADED_SECONDS
    _require(is_a_time, f"the entry's times must be from 0 to {MAX_UPLOADED_SECONDS} seconds")


def _require(holds: bool, problem: str) -> None:
    if not holds:
        raise ConfigurationError(problem)


def _answer(compiler: Compiler[Any], writer: str) -> bytes:
    """Checks the upload on standard input. Gives the described request and the stamped entry."""
    members = validation.validated(
        compiler.request_model(), sys.stdin.buffer.readline()
    ).model_dump()
    request = compiler.request_type.from_json(members)
    entry = stamped(request, key_of(request), sys.stdin.buffer.read(), writer)
    return validation.described(request, members, entry.encoded)


if __name__ == "__main__":
    validation.answer_as_a_child(_answer, BY_ROUTE[sys.argv[1]], sys.argv[2])

"""Puts what a compile made into an entry, and an entry's outputs where the compiler would."""

import hashlib
import json
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping

from cukiln_compilers.cc import CcReason
from cukiln_compilers.cc.caller import ProcessResult
from cukiln_compilers.cc.contents import require_ordinary_file
from cukiln_compilers.cc.dependency_files import rule_of_clang, rule_of_gcc, rule_of_nvcc
from cukiln_compilers.cc.inputs import Inputs
from cukiln_compilers.cc.request import OUTPUTS, CcRequest
from cukiln_compilers.cc.roots import shown
from cukiln_compilers.cc.running import Tracked
from cukiln_compilers.cc.tracking import PRECOMPILED_TOPIC
from cukiln_compilers.cc.unit import Unit, selector_of
from cukiln_compilers.files import write_whole
from cukiln_compilers.framework import Made, Query, Selection
from cukiln_core.errors import CannotCache
from cukiln_core.limits import MIB
from cukiln_core.values import canonical_json

# A larger output is stored in pieces of this size, so nobody holds all of it in memory.
_PIECE_BYTES = 4 * MIB
_MAX_MESSAGE_BYTES = 8 * MIB
_MAX_LOG_BYTES = 16_000  # of the messages, for the dashboard


class PieceMissing(Exception):
    """A piece of a large output has been evicted or purged."""


class _Piece(Query):
    def __init__(self, unit: Unit, digest: str) -> None:
        self.selector, self.label = selector_of(unit.driver.toolkit), unit.label
        self._request = unit.request.for_piece(digest)

    def request(self, selection: Selection) -> CcRequest:
        return self._request


def pack(
    unit: Unit, ran: ProcessResult, tracked: Tracked, began_at: float, release: Callable[[], None]
) -> Made:
    """Calls `release` as soon as the build may do what it likes with the output."""
    if len(ran.stdout) + len(ran.stderr) > _MAX_MESSAGE_BYTES:
        raise CannotCache(CcReason.UNUSUAL_FILE, "its messages are too long")
    path, digests = unit.call.absolute(unit.command.output), []
    size, seconds = require_ordinary_file(path).st_size, time.monotonic() - began_at
    _note_if_precompiled(unit, tracked.inputs)
    with open(path, "rb") as output, tempfile.SpooledTemporaryFile(_PIECE_BYTES) as copy:
        shutil.copyfileobj(output, copy)
        release()
        copy.seek(0)
        whole = copy.read() if size <= _PIECE_BYTES else b""
        while piece := copy.read(_PIECE_BYTES):
            digests.append(hashlib.sha256(piece).hexdigest())
            unit.cache.pieces.add(_Piece(unit, digests[-1]), piece, seconds * len(piece) / size)
    stdout, stderr = map(unit.roots.portable_text, (ran.stdout, ran.stderr))
    lists = tracked.inputs.to_bytes(), canonical_json(tracked.dependencies)
    outputs = whole, *lists, stdout, stderr, " ".join(digests).encode()
    log = shown((stdout + stderr)[:_MAX_LOG_BYTES].replace(b"\0", b"").decode(errors="replace"))
    return Made(dict(zip(OUTPUTS, outputs, strict=True)), log)


def unpack(unit: Unit, inputs: Inputs, outputs: Mapping[str, bytes]) -> ProcessResult:
    """Raises PieceMissing, and then leaves the files as they were."""
    command, absolute = unit.command, unit.call.absolute
    write_whole(
        absolute(command.output), _pieces_of(unit, outputs), 0o777 if command.links else 0o666
    )
    _note_if_precompiled(unit, inputs)
    if command.dependency_file:
        names = [*map(unit.roots.local, json.loads(outputs["dependencies"]))]
        rule_of_host = rule_of_clang if unit.driver.is_clang else rule_of_gcc
        rule_of = rule_of_nvcc if command.is_nvcc else rule_of_host
        rule = rule_of(command.dependency_targets, names, command.has_phony_targets)
        write_whole(absolute(command.dependency_file), os.fsencode(rule))
    return ProcessResult(
        0, *(unit.roots.local_text(outputs[name]) for name in ("stdout", "stderr"))
    )


def _pieces_of(unit: Unit, outputs: Mapping[str, bytes]) -> Iterator[bytes]:
    yield outputs["output"]
    for digest in outputs["pieces"].decode().split():
        piece = unit.cache.pieces.find(_Piece(unit, digest))
        if not piece or hashlib.sha256(piece).hexdigest() != digest:
            raise PieceMissing(digest)
        yield piece


def _note_if_precompiled(unit: Unit, inputs: Inputs) -> None:
    if unit.command.is_header:
        path = unit.call.absolute(unit.command.output)
        digest = unit.digest_of(path, os.stat(path))
        unit.cache.memo.set_metadata({"names": inputs.tested_in_macros}, PRECOMPILED_TOPIC, digest)

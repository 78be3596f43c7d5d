"""Content keys: SHA-256 over a list of named parts, each prefixed with its length.

Every field of a request is a part unless it is listed as harmless, so a new field counts
without anyone having to remember it.
"""

import hashlib
from typing import NewType

from cukiln_core.requests import FinalRequest, Request, SourceRequest
from cukiln_core.values import canonical_json

SourceKey = NewType("SourceKey", str)
BytecodeKey = NewType("BytecodeKey", str)  # CUDA C++ has one stage, and so this kind of key too
Key = SourceKey | BytecodeKey

# Stored requests and older clients must keep their keys. So another version has to travel in the
# request, and a new field must stay out of the key while it has its default.
KEY_VERSION = 1
HARMLESS_FIELDS = frozenset({"kernel"})


def key_parts(request: Request) -> list[tuple[str, bytes]]:
    sent = {"key_version": KEY_VERSION, "route": request.route, **request.to_json()}
    return [(name, canonical_json(sent[name])) for name in sorted(sent.keys() - HARMLESS_FIELDS)]


def source_key(request: SourceRequest) -> SourceKey:
    return SourceKey(_hash(request))


def bytecode_key(request: FinalRequest) -> BytecodeKey:
    return BytecodeKey(_hash(request))


def key_of(request: Request) -> Key:
    return source_key(request) if isinstance(request, SourceRequest) else bytecode_key(request)


def _hash(request: Request) -> str:
    digest = hashlib.sha256()
    for name, content in key_parts(request):
        for piece in (name.encode(), content):
            digest.update(len(piece).to_bytes(8, "big"))
            digest.update(piece)
    return digest.hexdigest()

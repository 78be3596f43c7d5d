"""Content keys: SHA-256 over a list of named parts, each prefixed with its length.

Every field of a request is a part unless it is listed as harmless, so a new field counts
without anyone having to remember it.
"""

import hashlib
from typing import NewType

from cukiln_core.requests import FinalRequest, Request
from cukiln_core.values import canonical_json

Key = NewType("Key", str)
SourceKey = NewType("SourceKey", Key)
BytecodeKey = NewType("BytecodeKey", Key)  # that of any request which gives machine code

# Stored requests must keep their keys. So another version has to travel in the request, and a new
# field must stay out of the key while it has its default.
KEY_VERSION = 1
HARMLESS_FIELDS = frozenset({"kernel"})


def key_parts(request: Request) -> list[tuple[str, bytes]]:
    sent = {"key_version": KEY_VERSION, "route": request.route, **request.to_json()}
    return [(name, canonical_json(sent[name])) for name in sorted(sent.keys() - HARMLESS_FIELDS)]


def bytecode_key(request: FinalRequest) -> BytecodeKey:
    return BytecodeKey(key_of(request))


def key_of(request: Request) -> Key:
    digest = hashlib.sha256()
    for name, content in key_parts(request):
        for piece in (name.encode(), content):
            digest.update(len(piece).to_bytes(8, "big"))
            digest.update(piece)
    return Key(digest.hexdigest())


def digest_of_key(key: str) -> str:
    """Names a key to those who have it, and tells it to nobody else."""
    return hashlib.sha256(key.encode()).hexdigest()

"""Keeps what a worker has read from a compiler's files, so that a restart need not read them."""

import contextlib
import hashlib
import json
from importlib.metadata import version
from pathlib import Path

from cukiln_compilers.compiler import Installation
from cukiln_core.values import canonical_json
from cukiln_worker.build import Builder


def inspect_once(builder: Builder, folder: Path) -> Installation:
    """Inspects the compiler, unless `folder` has this release's result for the very same files."""
    file = folder / builder.compiler.stage
    with contextlib.suppress(OSError):
        checksum, _, kept = file.read_bytes().partition(b"\n")
        if checksum == _checksum(builder, kept):
            identity, details, options, published = json.loads(kept)
            contents = {topic: text.encode("latin-1") for topic, text in published.items()}
            return Installation(identity, details, options, contents)
    found = builder.compiler.inspect(builder.toolkit)
    if not builder.is_stale():
        texts = {topic: content.decode("latin-1") for topic, content in found.published.items()}
        kept = canonical_json([found.identity, found.details, found.options, texts])
        with contextlib.suppress(OSError):  # the disk may be read-only or full
            _write(file, _checksum(builder, kept) + b"\n" + kept)
    return found


def _checksum(builder: Builder, kept: bytes) -> bytes:
    """Hashes a result with the files' stamps and our release, so an old one reads as damaged."""
    origin = f"{version('cukiln')} {builder.fingerprint}\n".encode()
    return hashlib.sha256(origin + kept).hexdigest().encode()


def _write(file: Path, content: bytes) -> None:
    """Writes a file in a private folder.

    A write that is cut short or overlaps another leaves a file that fails its checksum.
    """
    for folder in (file.parent.parent, file.parent):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    file.write_bytes(content)

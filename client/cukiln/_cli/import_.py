"""Load a bundle into this machine's local cache, or have a server compile its kernels."""

import argparse
import contextlib
import hashlib
import shutil
import tempfile
import threading
from typing import TYPE_CHECKING, Any

from cukiln._bundles.format import MAGIC, Bundle, DamagedBundle, Item, decode_bundle
from cukiln._bundles.imported import keep
from cukiln._cli.arguments import add_server_url, api_at
from cukiln._cli.batches import Verdict, verdict_of, work_through
from cukiln._cli.bundling import tuning_rows
from cukiln._cli.tables import section
from cukiln._disk import Disk
from cukiln._settings import read_settings
from cukiln_compilers.all_compilers import compiler_of
from cukiln_core.entries import CachedResult
from cukiln_core.errors import ConfigurationError, Error
from cukiln_core.requests import key_of

if TYPE_CHECKING:
    from cukiln._transport.api import Api


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", help="a bundle from `cukiln export`")
    parser.add_argument("--sha256", metavar="HEX", help="refuse a file with any other SHA-256")
    parser.add_argument(
        "--server", action="store_true", help="import into the server; --url implies this"
    )
    add_server_url(parser)


def execute(arguments: argparse.Namespace) -> int:
    with contextlib.ExitStack() as files:
        bundle = _read(arguments.file, arguments.sha256, files)
        if arguments.server or arguments.url:
            return _into_server(api_at(arguments.url), bundle)
        return _into_local_cache(bundle)


def _read(path: str, pinned: str | None, files: contextlib.ExitStack) -> Bundle:
    try:
        file: Any = files.enter_context(open(path, "rb"))  # noqa: SIM115
        is_bundle = (start := file.read(len(MAGIC))) == MAGIC  # the wrong file may be huge
        if not file.seekable():
            pipe, file = file, files.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
            file.write(start)
            if is_bundle:
                shutil.copyfileobj(pipe, file)
        if is_bundle and pinned is not None:
            file.seek(0)
            found = hashlib.file_digest(file, "sha256").hexdigest()
            if found != pinned.strip().lower():
                raise DamagedBundle(f"its SHA-256 is {found}")
        return decode_bundle(file)
    except OSError as error:
        raise ConfigurationError(f"cannot read {path}: {error.strerror}") from error
    except DamagedBundle as damage:
        raise Error(f"{path} is refused: {damage}") from damage


def _into_local_cache(bundle: Bundle) -> int:
    settings = read_settings()
    if not (folder := settings.cache_dir):
        why = settings.cache_dir_problem or "CUKILN_CACHE_DIR is off"
        raise ConfigurationError(f"there is no local cache to import into: {why}")
    try:
        keep(Disk(folder, 0), bundle)
    except OSError as error:
        raise Error(f"cannot write to {folder}: {error.strerror}") from error
    print(
        section(
            "Imported", [("kernels", len(bundle.items)), *tuning_rows(bundle), ("into", folder)]
        )
    )
    return 0


def _into_server(api: "Api", bundle: Bundle) -> int:
    if not all(item.request for item in bundle.items):
        raise ConfigurationError("a server needs requests, and this was exported with none")

    reading = threading.Lock()

    def compile_again(item: Item) -> Verdict:
        request = item.request
        assert request
        if not (compiler := compiler_of(request)).has_workers:  # but they may run the next stage
            if not compiler.next_stage:
                return "left out", compiler.client_only_error().detail
            with reading:
                first = CachedResult.from_bytes(bundle.encoded_result(item), item.key).intermediate
            request = first and compiler.next_request(request, first)
        if not request:
            return "skipped", "its first stage is missing"
        return verdict_of(api.prewarm(request, key_of(request)).outcome)

    counts = work_through(bundle.items, compile_again, lambda item: item.key[:12])
    for key, record in bundle.tuning.items():
        api.tuning_record(key, {"record": record.to_json()})
    print(section("Imported", [*counts.items(), *tuning_rows(bundle)]))
    return 1 if counts["failed"] or counts["skipped"] else 0

"""Write the cubins of a job, or the most used, to one bundle for `cukiln import`."""

import argparse
import hashlib
import sys
import tempfile
import threading
from collections.abc import Iterator
from typing import IO, TYPE_CHECKING

from cukiln._cache.bundles import Bundle, Item, encode_bundle
from cukiln._cli.arguments import add_server_url, api_at
from cukiln._cli.batches import Verdict, add_selection, selected, work_through
from cukiln._cli.output_files import is_standard_output, write_output
from cukiln._cli.tables import section
from cukiln_compilers.registry import REQUEST_CLASSES
from cukiln_core.errors import CacheError, Error
from cukiln_core.keys import Key
from cukiln_core.reasons import Reason
from cukiln_core.requests import Request
from cukiln_core.toolchains import Toolchain
from cukiln_core.values import Json

if TYPE_CHECKING:
    from cukiln._transport.api import Api


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", help="the bundle to write")
    add_server_url(parser)
    add_selection(parser)
    parser.add_argument(
        "--no-requests", action="store_true", help="leave out the requests, which hold source"
    )
    parser.add_argument(
        "--partial", action="store_true", help="write the bundle even if some kernels are missing"
    )


def execute(arguments: argparse.Namespace) -> int:
    with tempfile.TemporaryFile(prefix="cukiln-export-") as results:
        bundle, digest, sizes = _collect(arguments, results), hashlib.sha256(), []

        def pieces() -> Iterator[bytes]:
            for piece in encode_bundle(bundle):
                digest.update(piece)
                sizes.append(len(piece))
                yield piece

        write_output(arguments.file, pieces())
    rows = {"kernels": len(bundle.items), "bytes": sum(sizes), "sha256": digest.hexdigest()}
    stream = sys.stderr if is_standard_output(arguments.file) else sys.stdout
    print(section("Exported", rows.items()), file=stream)
    return 0


def _collect(arguments: argparse.Namespace, results: IO[bytes]) -> Bundle:
    api, appending = api_at(arguments.url), threading.Lock()
    work, bundle = selected(api, arguments), Bundle([], [], results)
    fetched: dict[Key, tuple[Item, list[Toolchain]]] = {}

    def fetch(recorded: Json) -> Verdict:
        request, toolchains = _recorded(api, key := recorded["key"])
        # As prewarming, so that an evicted entry is built again and no hit is counted.
        cached = api.prewarm(request, key).cached.to_bytes()
        with appending:
            item = Item(
                key, None if arguments.no_requests else request, results.tell(), len(cached)
            )
            results.write(cached)
        fetched[key] = item, toolchains
        return "fetched", ""

    work_through(work, fetch, lambda recorded: repr(recorded["kernel"]))
    for item, toolchains in (fetched[key] for key in sorted(fetched)):
        bundle.items.append(item)
        bundle.toolchains.extend(new for new in toolchains if new not in bundle.toolchains)
    if (missing := len(work) - len(bundle.items)) and not (arguments.partial and bundle.items):
        hint = "; see --partial" if bundle.items else ""
        raise Error(f"{missing} of {len(work)} are missing, so nothing was written{hint}")
    if len({toolchain.assembler for toolchain in bundle.toolchains}) > 1:
        print("several assemblers: a node with no tileiras uses only the newest", file=sys.stderr)
    return bundle


def _recorded(api: "Api", key: Key) -> tuple[Request, list[Toolchain]]:
    said = api.call(f"/v1/requests/{key}/export")
    toolchains = [Toolchain.from_json(each) for each in said["toolchains"]]
    if not toolchains:
        raise CacheError(Reason.NO_WORKER, "start a worker that has its toolchain")
    return REQUEST_CLASSES[said["route"]].from_json(said["request"]), toolchains

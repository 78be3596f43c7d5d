"""Write the cubins of a job, or the most used, to one bundle for `cukiln import`."""

import argparse
import hashlib
import sys
from typing import TYPE_CHECKING

from cukiln._cli.arguments import add_server_url, api_of
from cukiln._cli.batches import Verdict, add_selection, selected, work_through
from cukiln._cli.tables import section
from cukiln._disk import write_whole
from cukiln_core.bundles import Bundle, Item, encode_bundle
from cukiln_core.errors import CacheError, ConfigurationError, Error
from cukiln_core.keys import Key
from cukiln_core.reasons import Reason
from cukiln_core.requests import REQUEST_CLASSES
from cukiln_core.toolchains import Toolchain
from cukiln_core.values import Json, from_members

if TYPE_CHECKING:
    from cukiln._api import Api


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
    api = api_of(arguments)
    work, bundle = selected(api, arguments), Bundle([], [])
    fetched: dict[Key, tuple[Item, list[Toolchain]]] = {}

    def fetch(recorded: Json) -> Verdict:
        fetched[recorded["key"]] = _fetch(api, recorded["key"])
        return "fetched", ""

    work_through(work, fetch, lambda recorded: repr(recorded["kernel"]))
    for item, toolchains in (fetched[key] for key in sorted(fetched)):
        bundle.items.append(item._replace(request=None) if arguments.no_requests else item)
        bundle.toolchains.extend(new for new in toolchains if new not in bundle.toolchains)
    if (missing := len(work) - len(bundle.items)) and not (arguments.partial and bundle.items):
        hint = "; see --partial" * bool(bundle.items)
        raise Error(f"{missing} of {len(work)} are missing, so nothing was written{hint}")
    if len({toolchain.assembler for toolchain in bundle.toolchains}) > 1:
        print("several assemblers: a node with no tileiras uses only the newest", file=sys.stderr)
    _write(arguments.file, encoded := encode_bundle(bundle))
    rows = {"kernels": len(bundle.items), "bytes": len(encoded)}
    print(section("Exported", [*rows.items(), ("sha256", hashlib.sha256(encoded).hexdigest())]))
    return 0


def _fetch(api: "Api", key: Key) -> tuple[Item, list[Toolchain]]:
    said = api.call(f"/v1/requests/{key}/export")
    toolchains = [from_members(Toolchain, each) for each in said["toolchains"]]
    if not toolchains:
        raise CacheError(Reason.NO_WORKER, "start a worker that has its toolchain")
    request = REQUEST_CLASSES[said["route"]].from_json(said["request"])
    # As prewarming, so that an evicted entry is built again and no hit is counted.
    return Item(key, api.prewarm(request, key)[0].to_bytes(), request), toolchains


def _write(path: str, content: bytes) -> None:
    try:
        write_whole(path, content)
    except OSError as error:
        raise ConfigurationError(f"cannot write {path}: {error.strerror}") from error

"""Write a job's kernels, or the most used ones, to a bundle: a file that needs no server."""

import argparse
import itertools
import sys
import tempfile
import threading
from typing import IO, TYPE_CHECKING
from urllib.parse import urlencode

from cukiln._bundles.format import Bundle, Item
from cukiln._cli.arguments import add_server_url, api_at
from cukiln._cli.batches import Verdict, add_selection, add_targets, selected, work_through
from cukiln._cli.bundling import bundle_of, write_bundle
from cukiln._cli.output_files import is_standard_output
from cukiln._cli.tables import kernel_name
from cukiln_compilers.all_compilers import REQUEST_CLASSES, compiler_of
from cukiln_core.errors import CacheError, ConfigurationError, Error, Reason
from cukiln_core.requests import Key, Request, key_of
from cukiln_core.toolchains import Toolchain
from cukiln_core.values import Json

if TYPE_CHECKING:
    from cukiln._transport.api import Api


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", help="the bundle to write")
    add_server_url(parser)
    add_selection(parser)
    add_targets(parser, "also each kernel for this GPU, such as sm_100; may be repeated")
    parser.add_argument("--no-requests", action="store_true", help="leave out the kernels' source")
    parser.add_argument(
        "--partial", action="store_true", help="write the bundle even if some kernels are missing"
    )


def execute(arguments: argparse.Namespace) -> int:
    with tempfile.TemporaryFile(prefix="cukiln-export-") as results:
        report = write_bundle(arguments.file, _collect(arguments, results))
    print(report, file=sys.stderr if is_standard_output(arguments.file) else sys.stdout)
    return 0


def _collect(arguments: argparse.Namespace, results: IO[bytes]) -> Bundle:
    api, appending = api_at(arguments.url), threading.Lock()
    chosen = selected(api, arguments)
    work = [*itertools.product(chosen, [None, *dict.fromkeys(arguments.target)])]
    used_on = {(each["kernel"], each["target"]) for each in chosen}
    fetched: dict[Key, tuple[Item, list[Toolchain]]] = {}

    with_includes: set[str] = set()  # the compilers whose headers a client must know

    def fetch(wanted: tuple[Json, str | None]) -> Verdict:
        (request, toolchains), target = _recorded(api, wanted[0]["key"]), wanted[1]
        try:
            # What is for no GPU, such as a launcher's object file, serves with any.
            if target and request.assembly.target not in (target, ""):
                request = compiler_of(request).with_target(request, target)
        except ConfigurationError as why:
            if (wanted[0]["kernel"], target) in used_on:  # a program has compiled it for that GPU
                return "not needed", ""
            return "left out", f"for {target}, since {why}"
        # As prewarming, so that an evicted entry is built again and no hit is counted.
        key = key_of(request)
        hit = api.recorded_result(key) if key == wanted[0]["key"] else api.prewarm(request, key)
        cached = hit.cached.to_bytes()
        with appending:
            if compiler_of(request).needs_toolkit_includes(request):
                with_includes.add(request.assembly.compiler)
            if key not in fetched:
                kept = None if arguments.no_requests else request
                fetched[key] = Item(key, kept, results.tell(), len(cached)), toolchains
                results.write(cached)
        return "fetched", ""

    counts = work_through(work, fetch, lambda wanted: repr(kernel_name(wanted[0])))
    missing = counts["failed"] + counts["skipped"] + counts["left out"]
    if missing and not (arguments.partial and fetched):
        hint = "; see --partial" if fetched else ""
        raise Error(f"{missing} of {len(work)} are missing, so nothing was written{hint}")
    kernels = {recorded["kernel"] for recorded in chosen}
    bundle = bundle_of(fetched.values(), results, _tuning(api, arguments.job, kernels))
    return bundle._replace(toolkit_includes=_toolkit_includes(api, with_includes))


def _toolkit_includes(api: "Api", compilers: set[str]) -> Json:
    """Fetches each compiler's index of its own headers.

    Only workers publish these. A machine that has the compiler itself does without them.
    """
    includes = {}
    for identity in compilers:
        try:
            includes[identity] = api.call(f"/v1/toolkit-includes/{identity}")
        except CacheError as error:
            if error.reason is not Reason.REFUSED:
                raise
    return includes


def _tuning(api: "Api", job: str | None, kernels: set[str]) -> Json:
    records = api.call("/v1/tuning" + ("" if job is None else f"?{urlencode({'job': job})}"))
    return {key: record for key, record in records.items() if record["kernel"] in kernels}


def _recorded(api: "Api", key: Key) -> tuple[Request, list[Toolchain]]:
    said = api.call(f"/v1/requests/{key}/export")
    toolchains = [Toolchain.from_json(each) for each in said["toolchains"]]
    if not toolchains:
        raise CacheError(Reason.NO_WORKER, "start a worker that has its toolchain")
    return REQUEST_CLASSES[said["route"]].from_json(said["request"]), toolchains

"""Puts a bundle together, for `cukiln export` and `cukiln run --export`."""

import hashlib
import json
import tempfile
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import IO

from cukiln._bundles.format import Bundle, Item, encode_bundle, validated_tuning
from cukiln._cli.output_files import write_output
from cukiln._cli.tables import section
from cukiln_compilers.all_compilers import REQUEST_CLASSES
from cukiln_core.entries import next_key
from cukiln_core.errors import Error
from cukiln_core.requests import Key
from cukiln_core.toolchains import Toolchain
from cukiln_core.values import Json


def bundle_of(
    items: Iterable[tuple[Item, list[Toolchain]]], results: IO[bytes], tuning: Json
) -> Bundle:
    bundle = Bundle([], [], results, validated_tuning(tuning))
    for item, toolchains in sorted(items, key=lambda each: each[0].key):
        bundle.items.append(item)
        bundle.toolchains.extend(new for new in toolchains if new not in bundle.toolchains)
    return bundle


def write_bundle(path: str, bundle: Bundle) -> str:
    """Gives a report of it."""
    digest, sizes = hashlib.sha256(), []

    def pieces() -> Iterator[bytes]:
        for piece in encode_bundle(bundle):
            digest.update(piece)
            sizes.append(len(piece))
            yield piece

    write_output(path, pieces())
    contents = [("kernels", len(bundle.items)), *tuning_rows(bundle)]
    return section("Exported", [*contents, ("bytes", sum(sizes)), ("sha256", digest.hexdigest())])


def tuning_rows(bundle: Bundle) -> list[tuple[str, int]]:
    return [("tuning records", len(bundle.tuning))] if bundle.tuning else []


def export_recording(folder: Path, used: Collection[str | None], path: str) -> str:
    """Writes a bundle of what a run's processes have recorded, and gives a report of it.

    `used` has the key of each of their compiles.
    """
    items, second_stages = {}, set()
    with tempfile.TemporaryFile(prefix="cukiln-export-") as results:
        for file in folder.glob("?" * 64):
            line, _, cached = file.read_bytes().partition(b"\n")
            about, key = json.loads(line), Key(file.name)
            request = REQUEST_CLASSES[about["route"]].from_json(about["request"])
            item = Item(key, request, results.tell(), len(cached))
            items[key] = item, [Toolchain.from_json(about["toolchain"])]
            second_stages.add(next_key(key, {key: cached}))
            results.write(cached)
        if not items:
            raise Error(f"no kernel could be bundled, so {path} was not written")
        kept = (each for key, each in items.items() if key not in second_stages)
        tuning = {file.stem: json.loads(file.read_bytes()) for file in folder.glob("*.tuning")}
        includes = {file.stem: json.loads(file.read_bytes()) for file in folder.glob("*.includes")}
        bundle = bundle_of(kept, results, tuning)._replace(toolkit_includes=includes)
        report = write_bundle(path, bundle)
    if unshared := sum(key not in items and key not in second_stages - {None} for key in used):
        report += f"\n{unshared} more cannot be cached, and will need a compiler where they run"
    return report

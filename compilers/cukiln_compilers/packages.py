"""Which published packages an installed compiler came from."""

import os
import re
from collections.abc import Collection, Sequence
from pathlib import Path

from cukiln_compilers.toolkit import Toolkit
from cukiln_core.wheel_tags import TAG_PATTERN


def packages_of(toolkit: Toolkit, allowed: Collection[str]) -> dict[str, str] | None:
    """Gives each package's version by name, or None unless those allowed hold all its files."""
    if not (records := _metadata_files(toolkit, allowed, "RECORD")):
        return None
    site = records[0].parents[1]
    files = {
        os.path.relpath(os.path.realpath(path), site)
        for path in (*toolkit.files, *toolkit.headers())
    }
    packages = {}
    for record in records:
        name, version = record.parent.stem.split("-", 1)
        listed = {line.partition(",")[0] for line in record.read_text().splitlines()}
        if files & listed:
            packages[name.replace("_", "-")] = version
            files -= listed
    return None if files else packages


def wheel_tags_of(toolkit: Toolkit, allowed: Sequence[str]) -> list[str]:
    """Gives the wheel tags of the compiler's own package, which is the first.

    Empty if they are unknown.
    """
    files = _metadata_files(toolkit, allowed[:1], "WHEEL")
    texts = (file.read_text(errors="replace") for file in files)
    tags = {tag for text in texts for tag in re.findall(r"^Tag: *(\S+)", text, re.M)}
    return sorted(tag for tag in tags if re.fullmatch(TAG_PATTERN, tag))


def _metadata_files(toolkit: Toolkit, packages: Collection[str], name: str) -> list[Path]:
    """Looks in the nearest folder above the compiler that has any of the packages."""
    patterns = [f"{package.replace('-', '_')}-*.dist-info/{name}" for package in packages]
    for site in Path(toolkit.program).resolve().parents:
        if found := [file for pattern in patterns for file in site.glob(pattern)]:
            return found
    return []

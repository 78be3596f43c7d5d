"""Which published packages an installed compiler came from."""

import os
from collections.abc import Collection
from pathlib import Path

from cukiln_compilers.toolkit import WHEEL_ROOT, Toolkit


def packages_of(toolkit: Toolkit, allowed: Collection[str]) -> dict[str, str] | None:
    """Each one's version by its name. None unless the allowed ones account for all of its files."""
    site, is_from_a_wheel, _ = os.path.realpath(toolkit.program).rpartition(f"/{WHEEL_ROOT}/")
    if not is_from_a_wheel:
        return None
    files = {
        os.path.relpath(os.path.realpath(path), site)
        for path in (*toolkit.files, *toolkit.headers())
    }
    packages = {}
    for record in Path(site).glob("nvidia_*.dist-info/RECORD"):
        name, version = record.parent.stem.split("-", 1)
        listed = {line.partition(",")[0] for line in record.read_text().splitlines()}
        if (name := name.replace("_", "-")) in allowed and files & listed:
            packages[name] = version
            files -= listed
    return None if files else packages

"""Which published packages an installed compiler came from."""

import os
from collections.abc import Collection
from pathlib import Path

from cukiln_compilers.toolkit import Toolkit


def packages_of(toolkit: Toolkit, allowed: Collection[str]) -> dict[str, str] | None:
    """Each one's version by its name. None unless the allowed ones account for all of its files."""
    names = [f"{name.replace('-', '_')}-*.dist-info/RECORD" for name in allowed]
    for site in Path(toolkit.program).resolve().parents:
        if records := [record for name in names for record in site.glob(name)]:
            break
    else:
        return None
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

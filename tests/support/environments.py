"""A virtual environment with cuda-tile and no toolkit, made of links to this one's files."""

import importlib.metadata
import venv
from pathlib import Path


def environment_with(folder, *packages):
    venv.create(folder, symlinks=True)
    [site_packages] = folder.glob("lib/*/site-packages")
    for name in ("cuda-tile", "typing-extensions"):
        for file in importlib.metadata.files(name):
            if ".." not in file.parts and file.locate().exists():
                (site_packages / file).parent.mkdir(parents=True, exist_ok=True)
                (site_packages / file).symlink_to(file.locate())
    for package in (*packages, "h11") if "cukiln" in packages else packages:
        (site_packages / package).symlink_to(Path(importlib.import_module(package).__path__[0]))
    return str(folder / "bin/python")

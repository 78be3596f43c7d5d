"""Looks inside the folder of a local cache."""

from pathlib import Path

from cukiln_core.entries import ENTRY_MAGIC


def entry_files(folder):
    files = Path(folder).glob("files/*/*")
    return [file for file in files if file.read_bytes().startswith(ENTRY_MAGIC)]


def without_entries(folder):
    """Keeps what it knows of the compilers."""
    for file in entry_files(folder):
        file.unlink()
    return folder

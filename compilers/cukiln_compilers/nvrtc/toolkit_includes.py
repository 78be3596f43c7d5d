"""What the toolkit's own headers include. NVRTC looks for those names in the user's folders first.

The index is JSON, since a client with no toolkit gets it from the server. For each header, by its
path below the header folder, it has one line for each include: a name that is searched for, or a
slash and the path of a header that is found without a search.
"""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from cukiln_compilers.nvrtc.directives import read_directives
from cukiln_compilers.nvrtc.install import HEADER_FOLDERS
from cukiln_compilers.toolkit import Toolkit

Index = dict[str, str]


def index_toolkit(toolkit: Toolkit) -> Index:
    headers = {os.path.relpath(path, toolkit.header_folder): path for path in toolkit.headers()}
    index = {}
    for header, path in headers.items():
        found = read_directives(Path(path).read_bytes().decode("latin-1"))
        lines = set()
        for name, is_quoted in found.includes:
            beside = os.path.normpath(os.path.join(os.path.dirname(header), name))
            lines.add(f"/{beside}" if is_quoted and beside in headers else name)
        if found.computed_includes:
            # Thrust's macros pick among its own headers.
            library = _name_of(header).partition("/")[0]
            lines.add(f"/{library}/*")
            if f"{library}/*" not in index:
                names = (name for name in map(_name_of, headers) if name.startswith(f"{library}/"))
                index[f"{library}/*"] = "\n".join(names)
        index[header] = "\n".join(sorted(lines))
    return index


def names_searched_for(index: Index, included: Iterable[str], visited: set[str]) -> Iterator[str]:
    """Yields the names that the toolkit's headers search for, from `included` on.

    Headers that are already `visited` are skipped.
    """
    waiting = [header for name in included for header in _candidates(name)]
    while waiting:
        if (header := waiting.pop()) in index and header not in visited:
            visited.add(header)
            for line in index[header].splitlines():
                if line.startswith("/"):
                    waiting.append(line[1:])
                else:
                    yield line
                    waiting += _candidates(line)


def _candidates(name: str) -> list[str]:
    return [os.path.normpath(os.path.join(folder, name)) for folder in HEADER_FOLDERS]


def _name_of(header: str) -> str:
    return header.removeprefix(f"{HEADER_FOLDERS[-1]}/")

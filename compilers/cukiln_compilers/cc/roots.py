"""Names paths by where they lie in the folders that a call names, so that those may move.

The outermost of these folders are the call's roots, and a portable path such as `<2>/cute/x.hpp`
begins with the number of one. gcc gives a system header its real path if that is shorter, so
`<5 real>` stands for the real path of the call's sixth folder. Any other path stays as it is.
"""

import functools
import glob
import os
import re
from collections.abc import Sequence

from cukiln_compilers.files import status

_PORTABLE = re.compile(r"<\d+( real)?>")
_SITE_PACKAGES = re.compile(r".*/(site|dist)-packages(?=/|$)")
_PYTHONS_HEADERS = re.compile(r"/include/python3\.\d+\w*(/|$)")
_OF_THE_SYSTEM = re.compile(r"/(usr(/local)?)?$|/(usr/(local/)?)?(include|lib|lib32|lib64)(/|$)")


class Roots:
    def __init__(self, folders: Sequence[str], installed_folders: Sequence[str]) -> None:
        """`installed_folders` are absolute, and hold headers that are not the project's own."""
        named = [trimmed(folder) for folder in folders if folder.startswith("/")]
        roots = dict.fromkeys(filter(None, (_root_of(folder, named) for folder in named)))
        self._paths = {f"<{number}>": root for number, root in enumerate(roots)}
        self._named = [*named, *installed_folders]
        self._installed = tuple(os.path.realpath(folder) + "/" for folder in installed_folders)
        self._path_of = functools.cache(self._find_path)
        self._is_in_a_wheel = functools.cache(self._find_a_wheel)
        self.is_installed = functools.cache(self._is_installed)

    @functools.cached_property
    def spellings(self) -> dict[str, str]:
        """Gives each path by which a compiler may name a root, the longest first."""
        found = dict(self._paths)
        for number, real in enumerate(map(os.path.realpath, self._named)):
            is_covered = any(_is_in(real, each) for each in found.values())
            if not (is_covered or (_OF_THE_SYSTEM.match(real) and not _SITE_PACKAGES.match(real))):
                found[f"<{number} real>"] = real
        return dict(sorted(found.items(), key=lambda each: -len(each[1])))

    def portable(self, path: str) -> str:
        for name, root in self.spellings.items():
            if path.startswith(root) and _is_in(path, root):
                return name + path[len(root) :]
        return path

    def local(self, portable: str) -> str:
        if not portable.startswith("<"):
            return portable
        name, slash, rest = portable.partition("/")
        return self._path_of(name) + slash + rest

    def portable_text(self, text: bytes) -> bytes:
        for name, path in self.spellings.items():
            # A path may follow an escape sequence for a color.
            whole = rb"((?<![\w./-])|(?<=\x1b\[K)|(?<=\dm))%b(?=/)" % re.escape(os.fsencode(path))
            text = re.sub(whole, b"\0%b\0" % name.encode(), text) if text else text
        return text

    def local_text(self, text: bytes) -> bytes:
        name = rb"\0(%b)\0" % _PORTABLE.pattern.encode()
        return re.sub(name, lambda found: os.fsencode(self._path_of(found[1].decode())), text)

    def _find_path(self, name: str) -> str:
        if name.endswith(" real>"):
            return os.path.realpath(self._named[int(name[1:].split()[0])])
        return self._paths.get(name, name)

    def _is_installed(self, folder: str) -> bool:
        """Says whether an absolute folder holds installed headers, and not the project's."""
        real = os.path.realpath(folder)
        by_name = _SITE_PACKAGES.match(folder) or _PYTHONS_HEADERS.search(folder)
        is_a_compilers = f"{real}/".startswith(self._installed)
        return bool(by_name or is_a_compilers or self._is_in_a_wheel(real))

    def _find_a_wheel(self, folder: str) -> bool:
        """Says whether a folder is inside an installed package.

        `pip install --target` puts a package, with its metadata beside it, in any folder.
        """
        above, name = os.path.split(folder)
        is_package = name and status(f"{folder}/__init__.py")
        if is_package and glob.glob(f"*{glob.escape(name)}*.dist-info", root_dir=above):
            return True
        return bool(name) and self._is_in_a_wheel(above)


def shown(portable: str) -> str:
    """Gives a portable path without its root, whose number would tell a person nothing."""
    return re.sub(_PORTABLE.pattern + "/", "", portable)


def trimmed(folder: str) -> str:
    return "" if folder in (".", "./") else folder.rstrip("/") or folder[:1]


def _root_of(folder: str, named: Sequence[str]) -> str | None:
    """Gives the root that a folder belongs to, or None for one of the system's.

    An environment is a root of its own, whether or not it lies in the checkout.
    """
    if found := _SITE_PACKAGES.match(folder):
        return found[0]
    if _is_of_the_system(folder):
        return None
    if _PYTHONS_HEADERS.search(folder):
        return folder
    return min(
        (each for each in named if _is_in(folder, each) and not _is_of_the_system(each)), key=len
    )


def _is_of_the_system(folder: str) -> bool:
    return bool(_OF_THE_SYSTEM.match(os.path.normpath(folder).replace("//", "/")))


def _is_in(path: str, folder: str) -> bool:
    return path.startswith(folder) and path[len(folder) : len(folder) + 1] in ("", "/")

"""Looks at a project's own files before the compile, by following their literal includes."""

import os
import stat
from collections.abc import Iterable, Iterator

from cukiln_compilers.cc.contents import directives_in, require_ordinary_file
from cukiln_compilers.cc.unit import Unit
from cukiln_compilers.files import status


class ProjectFiles:
    def __init__(self, unit: Unit) -> None:
        self._unit = unit
        self._versions: dict[str, tuple[int, str]] = {}
        self.uses_its_path = unit.macros.uses_its_path
        waiting = [unit.command.source, *self._found_for(unit.forced_includes, "")]
        while waiting:
            path = unit.call.absolute(waiting.pop())
            if (real := os.path.realpath(path)) not in self._versions:
                found = require_ordinary_file(path)
                self._versions[real] = found.st_ctime_ns, unit.digest_of(path, found)
                directives = directives_in(path, found)
                self.uses_its_path |= directives.uses_its_path and unit.is_the_projects(path)
                names = [name[1:-1] for name in directives.included]
                waiting += self._found_for(names, os.path.dirname(path))

    @property
    def folders(self) -> set[str]:
        return {*map(os.path.dirname, self._versions)}

    def is_as_it_was(self, path: str, found: os.stat_result) -> bool:
        """Says whether a project's file is as it was before the compile.

        A generated file is often so new that its time cannot show this. `path` is absolute.
        """
        changed_at, digest = self._versions.get(os.path.realpath(path), (None, ""))
        return changed_at == found.st_ctime_ns and digest == self._unit.digest_of(path, found)

    def _found_for(self, names: Iterable[str], own_folder: str) -> Iterator[str]:
        unit = self._unit
        for folder in map(unit.call.absolute, (own_folder, *unit.command.include_folders)):
            if not unit.roots.is_installed(folder):
                for path in (os.path.join(folder, name) for name in names):
                    found = status(path)
                    if found and stat.S_ISREG(found.st_mode) and unit.is_the_projects(path):
                        yield path

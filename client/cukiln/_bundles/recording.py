"""Keeps what a program is served, for `cukiln run --export` to make a bundle of."""

import contextlib
import os

from cukiln_compilers.all_compilers import compiler_of
from cukiln_compilers.files import write_whole
from cukiln_compilers.framework import Compilation, OwnCompiler, Query, Selection
from cukiln_core.entries import CachedResult, IntermediateEntry, encode_entry
from cukiln_core.replies import Failure, frame
from cukiln_core.requests import Key, Request, is_shared
from cukiln_core.toolchains import Toolchain
from cukiln_core.values import Json, canonical_json


class Recorder:
    """Writes a file for each result: a line of JSON, and then its entries."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._described: dict[tuple[str | None, str], Toolchain] = {}

    def with_toolchain(self, compilation: Compilation, selection: Selection) -> Selection:
        """Lets a source request be made with no server, so that the bundle spares the frontend."""
        if not selection.selector.frontend:
            return selection
        return selection._replace(server=self._toolchain_of(compilation, selection))

    def add(
        self,
        query: Query,
        selection: Selection,
        source: Request | None,
        request: Request,
        cached: CachedResult,
    ) -> None:
        """Records one result.

        `cached` answers `request`, which is `source` itself or the stage after it.
        """
        if source and not cached.intermediate and selection.own:
            cached = _with_frontend_entry(source, cached, selection.own)
        if is_shared(request := source if source and cached.intermediate else request):
            toolchain = self._toolchain_of(query, selection).to_json()
            about = {"route": request.route, "request": request.to_json(), "toolchain": toolchain}
            write_whole(os.path.join(self._folder, cached.key), frame(about, cached.to_bytes()))

    def add_tuning(self, key: Key, record: Json) -> None:
        write_whole(os.path.join(self._folder, f"{key}.tuning"), canonical_json(record))

    def add_toolkit_includes(self, identity: str, index: Json) -> None:
        write_whole(os.path.join(self._folder, f"{identity}.includes"), canonical_json(index))

    def _toolchain_of(self, query: Query, selection: Selection) -> Toolchain:
        """Gives the server's, or else the one that a worker on this machine would offer."""
        if isinstance(selection.server, Toolchain):
            return selection.server
        assert selection.own
        if (which := (selection.selector.frontend, selection.identity)) not in self._described:
            self._described[which] = query.own_toolchain(selection.own)
        return self._described[which]


def _with_frontend_entry(source: Request, cached: CachedResult, own: OwnCompiler) -> CachedResult:
    """Adds the entry that a worker would have made, if that leads to this very result."""
    frontend = compiler_of(source)
    with contextlib.suppress(Failure):
        entry = frontend.entry(source, frontend.run(own.toolkit, source, None), 0)
        if isinstance(entry, IntermediateEntry) and entry.next_key == cached.key:
            encoded = {entry.key: encode_entry(entry), **cached.encoded}
            return CachedResult(entry, cached.final, encoded)
    return cached

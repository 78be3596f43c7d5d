"""Keeps what a program is served, for `cukiln run --export` to make a bundle of."""

import os

from cukiln._cache.disk import write_whole
from cukiln._compile.selection import Selection
from cukiln._compile.toolchains import Toolchains
from cukiln_core.entries import CachedResult
from cukiln_core.replies import frame
from cukiln_core.requests import Key, Request, is_shared
from cukiln_core.toolchains import Toolchain
from cukiln_core.values import Json, canonical_json


class Recorder:
    """Writes a file for each result: a line of JSON, and then its entries."""

    def __init__(self, folder: str, toolchains: Toolchains) -> None:
        self._folder = folder
        self._toolchains = toolchains
        self._described: dict[str, Toolchain] = {}

    def toolchain_of(self, selection: Selection) -> Toolchain:
        """The server's, or else the one that a worker on this machine would offer."""
        selector, own, server, _ = selection
        if isinstance(server, Toolchain):
            return server
        assert own
        if selector.frontend:
            return self._toolchains.of_this_machine(selector.frontend, own)
        if own.identity not in self._described:
            details = selector.compiler.inspect(own.toolkit).details
            self._described[own.identity] = Toolchain(selector.required(own), **details)
        return self._described[own.identity]

    def add(self, request: Request, selection: Selection, cached: CachedResult) -> None:
        if is_shared(request):
            toolchain = self.toolchain_of(selection).to_json()
            about = {"route": request.route, "request": request.to_json(), "toolchain": toolchain}
            write_whole(os.path.join(self._folder, cached.key), frame(about, cached.to_bytes()))

    def add_tuning(self, key: Key, record: Json) -> None:
        write_whole(os.path.join(self._folder, f"{key}.tuning"), canonical_json(record))

    def add_toolkit_includes(self, identity: str, index: Json) -> None:
        write_whole(os.path.join(self._folder, f"{identity}.includes"), canonical_json(index))

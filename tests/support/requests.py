"""Requests as JSON, for tests that speak to the server directly."""

import json

from cukiln_compilers.cutile.adapter.calls import KernelCall
from cukiln_compilers.cutile.adapter.capture import capture
from cukiln_compilers.cutile.adapter.snapshot import Snapshots
from cukiln_compilers.cutile.adapter.versions import frontend_version, python_version
from cukiln_compilers.paths import FileNames
from cukiln_core.mode import Optimized
from cukiln_core.requests import Assembly
from cukiln_core.setting_formats import PathMap
from cukiln_core.toolchains import Toolchain
from tests.support.kernels import signature

ANY_TOOLCHAIN = Toolchain(
    {"frontend": frontend_version(), "assembler": "a" * 64}, python_version(), "", "13.5", ["sm_90"]
)
WITH_LINES = Optimized(3, True)


def toolchain_of(service):
    return Toolchain.from_json(service.http.get("/v1/toolchains").json()["chosen"])


def source_request(kernel, chosen_signature=None, toolchain=ANY_TOOLCHAIN, mode=WITH_LINES):
    call = KernelCall.of_kernel(kernel, chosen_signature or signature(), "sm_90")
    assembly = Assembly(toolchain.assembler, "sm_90", mode, False)
    return capture(call, assembly, toolchain, FileNames(PathMap(enabled=False)), Snapshots())[0]


def last_line(response):
    """The line that ends a compile reply, and the bytes that follow it."""
    rest = response.raise_for_status().content
    while True:
        line, _, rest = rest.partition(b"\n")
        if "state" not in json.loads(line):
            return json.loads(line), rest

"""NVRTC as a Compiler."""

import contextlib

from cukiln_compilers.compiler import (
    Allowance,
    Change,
    Compiler,
    Installation,
    Output,
    check_cubin_entry,
    cubin_entry,
    with_assembly,
)
from cukiln_compilers.nvrtc import NvrtcReason
from cukiln_compilers.nvrtc.install import find_nvrtc, nvrtc_in
from cukiln_compilers.nvrtc.request import NvrtcRequest
from cukiln_compilers.toolkit import Toolkit
from cukiln_compilers.variables import NOT_KEYED
from cukiln_core.entries import Entry, OutputEntry
from cukiln_core.errors import ConfigurationError
from cukiln_core.mode import CodegenMode, Optimized, mode_name
from cukiln_core.values import Json, canonical_json


def _is_only_ptx(request: NvrtcRequest) -> bool:
    return not request.assembly.target.startswith("sm_")


class Nvrtc(Compiler[NvrtcRequest]):
    stage, route, program = "nvrtc", "nvrtc", "NVRTC"
    request_type = NvrtcRequest
    schema = f"{__package__}.schema:NvrtcBody"
    long_fields = (
        ("files", "source", "an included file"),
        ("headers", "source", "a header"),
        ("include_folders", "options", "the include folders"),
        ("name_expressions", "options", "the name expressions"),
        ("source", "source", "the source"),
    )
    packages = (
        *(f"nvidia-cuda-{name}" for name in ("nvrtc", "runtime", "crt", "cccl", "nvcc")),
        *("nvidia-nvjitlink", "nvidia-nvvm"),  # each has a header
    )
    search_variables = ("CUDA_HOME",)
    unkeyed_variables = NOT_KEYED["nvrtc"]
    library_symbols = rb"nvrtc[A-Z]\w+"
    reasons = NvrtcReason
    takes_timeout = False
    needs_landlock = True  # nothing else would keep an #include from reading the worker's files
    is_quick_to_fingerprint = False  # it has thousands of headers
    is_inspected_by_reading = True

    def find(self) -> Toolkit | None:
        return find_nvrtc()

    def find_in(self, root: str) -> Toolkit | None:
        return nvrtc_in(root)

    def inspect(self, toolkit: Toolkit) -> Installation:
        identity, includes = toolkit.identity(), canonical_json(self.toolkit_includes(toolkit))
        return Installation(identity, published={f"toolkit-includes:{identity}": includes})

    def toolkit_includes(self, toolkit: Toolkit) -> Json:
        from cukiln_compilers.nvrtc.toolkit_includes import index_toolkit

        return index_toolkit(toolkit)

    def needs_toolkit_includes(self, request: NvrtcRequest) -> bool:
        return bool(request.include_folders)

    def preload(self) -> None:
        import cukiln_compilers.nvrtc.program  # noqa: F401

        with contextlib.suppress(ImportError):
            import cuda.bindings.nvrtc  # noqa: F401 - the library itself is loaded only in a child

    def prepare(self, toolkit: Toolkit) -> Allowance:
        from cukiln_compilers.nvrtc.program import load

        # An include can name any path, so all is loaded now, and only headers stay readable.
        load(toolkit)
        return Allowance([str(toolkit.header_folder)], starts_programs=True, reads_system=False)

    def run(self, toolkit: Toolkit, request: NvrtcRequest, options: Json) -> Output:
        from cukiln_compilers.nvrtc.program import compile_request

        return Output(*compile_request(toolkit, request))

    def entry(self, request: NvrtcRequest, output: Output, seconds: float) -> OutputEntry:
        return cubin_entry(self.stage, request, output, seconds, may_be_empty=_is_only_ptx(request))

    def check_upload(self, request: NvrtcRequest, entry: Entry) -> None:
        check_cubin_entry(entry, may_be_empty=_is_only_ptx(request))

    def control_request(self, request: NvrtcRequest) -> NvrtcRequest:
        source = "__global__ void control() {}"
        return NvrtcRequest(request.assembly, source, None, [], {}, [], [], {}, "")

    def with_mode(self, request: NvrtcRequest, mode: CodegenMode) -> NvrtcRequest:
        if isinstance(mode, Optimized) and mode.level != 3:
            raise ConfigurationError(f"NVRTC has no mode {mode_name(mode)}")
        return with_assembly(request, mode=mode)

    def kernel_names(self, request: NvrtcRequest) -> list[str]:
        return [request.kernel, *request.kernels]

    def facts(self, request: NvrtcRequest) -> dict[str, str]:
        others = [name for name in request.kernels if name != request.kernel]
        parts = {"Also holds": others, "Names": request.name_expressions, "Options": request.extra}
        return {heading: ", ".join(each) for heading, each in parts.items() if each}

    def sources(self, request: NvrtcRequest) -> dict[str, str]:
        return {"kernel.cu": request.source} | request.headers | request.files

    def with_change(self, request: NvrtcRequest, change: Change) -> NvrtcRequest:
        from cukiln_compilers.merging import merge

        if change.old.route != self.route:
            return super().with_change(request, change)
        old, new = change.old.to_json(), change.new.to_json()
        if not change.is_in_place:  # then only what other sources include can have changed
            new = old | {name: new[name] for name in ("files", "headers")}
        return NvrtcRequest.from_json(merge(old, new, request.to_json(), only_shared=True))


COMPILER = NVRTC = Nvrtc()

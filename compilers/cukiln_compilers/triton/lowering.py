"""Runs the back end's stages on a request's text, with the Triton that has been imported."""

import inspect
import sys
import tempfile
from collections.abc import Mapping
from typing import Any

from triton._C.libtriton import ir
from triton.backends.compiler import GPUTarget, Language
from triton.backends.nvidia.compiler import CUDABackend, CUDAOptions, get_ptxas

from cukiln_compilers.framework import IsCancelled
from cukiln_compilers.processes import Assembled, Cancelled
from cukiln_compilers.triton.locations import with_pinned_files
from cukiln_compilers.triton.patches import find_patches
from cukiln_compilers.triton.request import TritonRequest
from cukiln_core.toolchains import version_numbers
from cukiln_core.values import canonical_json

WARP_SIZE = 32


def looks_at_files(capability: int) -> bool:
    """Says whether ptxas writes each source file's time and size into the cubin."""
    return version_numbers(get_ptxas(capability).version) < [13, 4]


def require_unpatched() -> None:
    """Exits with the name of any patch, since a worker's Python may run one as it starts."""
    backend = CUDABackend(GPUTarget("cuda", 90, WARP_SIZE))
    if patch := next(find_patches(backend, CUDABackend.add_stages), None):
        sys.exit(f"{patch} is patched")


class Lowering:
    """Runs a request's stages in turn. Each method raises what Triton raises."""

    def __init__(
        self,
        request: TritonRequest,
        libraries: Mapping[str, str] | None = None,
        context: Any = None,
    ) -> None:
        """A client gives its `extern_libs`, and the MLIR context in which its frontend has run."""
        backend, self._stages = _stages_for(request, libraries)
        if context is None:
            context = ir.context()
            ir.load_dialects(context)
            backend.load_dialects(context)
        with tempfile.NamedTemporaryFile("w", encoding="utf-8", suffix=".mlir") as file:
            file.write(request.ir)
            file.flush()
            self._made = ir.parse_mlir_module(file.name, context)
        self._made.context = self._context = context
        self._request, self._metadata = request, dict[str, Any]()
        self._texts: dict[str, str] = {}

    def to_ptx(self, is_cancelled: IsCancelled | None) -> None:
        """Runs every stage before the cubin.

        After Cancelled, another call goes on where this one stopped.
        """
        for name in self._request.stages:
            if is_cancelled and is_cancelled():
                raise Cancelled
            if name != "cubin" and name not in self._texts:
                self._made = self._stages[name](self._made, self._metadata)
                self._texts[name] = str(self._made)

    def finish(self, is_cancelled: IsCancelled | None = None) -> Assembled:
        """Runs the remaining stages. The extras hold each stage's text, and the metadata."""
        self.to_ptx(is_cancelled)
        cubin = assemble(self._request, self._made) if "cubin" in self._request.stages else b""
        extras = {"stages": self._texts, "metadata": self._metadata}
        return Assembled(cubin, "", canonical_json(extras))


def assemble(request: TritonRequest, ptx: str) -> bytes:
    """Runs the last stage alone, which adds nothing to the metadata."""
    backend, stages = _stages_for(request, None)
    is_pinned = looks_at_files(backend.target.arch)
    return bytes(stages["cubin"](with_pinned_files(ptx, request.files) if is_pinned else ptx, {}))


def _stages_for(
    request: TritonRequest, libraries: Mapping[str, str] | None
) -> tuple[Any, dict[str, Any]]:
    capability = int(request.assembly.target.removeprefix("sm_"))
    backend = CUDABackend(GPUTarget("cuda", capability, WARP_SIZE))
    options = {k: tuple(v) if isinstance(v, list) else v for k, v in request.options.items()}
    parsed = CUDAOptions(**options | {"extern_libs": libraries})
    stages: dict[str, Any] = {}
    add_stages = inspect.unwrap(CUDABackend.add_stages)  # a client has hooked it
    add_stages(backend, stages, parsed, Language[request.language.upper()])
    return backend, stages

"""The public client: checks its arguments, and compiles through the cache."""

import contextlib
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

from cukiln._boundary import Boundary
from cukiln._result import CompileResult, result_of
from cukiln._settings import read_settings
from cukiln_compilers.options import CompileOptions, validated_options
from cukiln_core import log
from cukiln_core.errors import ConfigurationError
from cukiln_core.requests import TARGET_PATTERN

if TYPE_CHECKING:
    from cukiln_compilers.cutile.kernel_compile import KernelCompile
    from cukiln_compilers.framework import Batch
    from cukiln_compilers.nvrtc.options import NvrtcOptions


class Client:
    """Needs no GPU, and is safe across threads and fork.

    `url` and `token` default to CUKILN_URL and CUKILN_TOKEN.
    """

    def __init__(self, url: str | None = None, token: str | None = None) -> None:
        self._boundary = Boundary(read_settings(url, token))

    def compile(
        self,
        kernel: Any,
        signature: Any,
        arch: str | None = None,
        options: CompileOptions | None = None,
    ) -> CompileResult:
        """Compiles a `ct.kernel` for a `KernelSignature`. `arch` defaults to this machine's GPU.

        A mistake in the kernel raises what cuda-tile raises.
        """
        return _finished(self._begin(kernel, signature, arch, options))

    def compile_many(
        self, items: Iterable[tuple[Any, Any, str | None]], options: CompileOptions | None = None
    ) -> list[CompileResult | Exception]:
        """Compiles each `(kernel, signature, arch)`, with all of them on the server at once.

        The list is in the same order, and holds the exception for an item that `compile` would
        have raised it for.
        """

        def or_error(step: Any, *arguments: Any) -> Any:
            try:
                return step(*arguments)
            except Exception as error:
                log.swallow(error, "an item of compile_many")
                return error

        def begin(kernel: Any, signature: Any, arch: str | None) -> "KernelCompile":
            begun = self._begin(kernel, signature, arch, options, batch)
            if batch:
                batch.send()
            return begun

        batch = self._boundary.guard(self._boundary.batch, lambda: None)
        with contextlib.closing(batch) if batch else contextlib.nullcontext():
            sent = [or_error(begin, *item) for item in items]
            return [s if isinstance(s, Exception) else or_error(_finished, s) for s in sent]

    def compile_tileir(
        self, bytecode: bytes, arch: str | None = None, options: CompileOptions | None = None
    ) -> CompileResult:
        """Assembles Tile IR bytecode, by default as `Optimized(3, False)`.

        The CUTILE_JIT_* variables do not apply: the frontend has already had its half of the mode.
        """
        from cukiln_compilers.cutile.bytecode import compile_bytecode

        bytecode, options = bytes(memoryview(bytecode)), validated_options(options)
        return result_of(
            compile_bytecode(self._boundary, bytecode, _validated_target(arch), options)
        )

    def compile_nvrtc(
        self,
        source: str,
        nvrtc_options: "NvrtcOptions | None" = None,
        headers: Mapping[str, str] | None = None,
        name_expressions: Sequence[str] = (),
        options: CompileOptions | None = None,
    ) -> CompileResult:
        """Compiles CUDA C++, by default as `Optimized(3, False)`. Raises NvrtcError with the log.

        `headers` gives the text for each include name. Others are found through `-I` in `extra`.
        """
        from cukiln_compilers.nvrtc.compilation import compile_nvrtc

        given = source, nvrtc_options, headers, name_expressions, validated_options(options)
        served = compile_nvrtc(self._boundary, *given)
        return replace(result_of(served), route="nvrtc", **json.loads(served.outputs["extras"]))

    def close(self) -> None:
        """Sends the last statistics, and closes the connections."""
        self._boundary.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _begin(
        self,
        kernel: Any,
        signature: Any,
        arch: str | None,
        options: CompileOptions | None,
        batch: "Batch | None" = None,
    ) -> "KernelCompile":
        from cukiln_compilers.cutile.adapter.versions import require_supported

        require_supported()  # on another cuda-tile these imports may themselves fail
        from cukiln_compilers.cutile.adapter.calls import KernelCall
        from cukiln_compilers.cutile.kernel_compile import KernelCompile

        call = KernelCall.of_kernel(kernel, signature, _validated_target(arch))
        return KernelCompile(self._boundary, call, validated_options(options), batch=batch)


def _finished(begun: "KernelCompile") -> CompileResult:
    compiled, served = begun.finish()
    assert served
    report = compiled.findings[0].report if compiled.findings else None
    return result_of(served, compiled.symbols[0], report)


def _validated_target(arch: str | None) -> str:
    if arch is None:
        from cukiln_compilers.cutile.adapter.calls import device_target

        try:
            return device_target()
        except (OSError, RuntimeError) as error:
            log.swallow(error, "asking for the GPU's architecture")
            raise ConfigurationError(f"no GPU is here ({error}): pass arch='sm_XX'") from error
    if not (isinstance(arch, str) and re.fullmatch(TARGET_PATTERN, arch)):
        raise ConfigurationError(f"arch must look like 'sm_90', not {arch!r}")
    return arch

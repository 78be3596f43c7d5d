"""The public client: checks its arguments, and compiles through the cache."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

from cukiln._bytecode import BytecodeCompile
from cukiln._options import CompileOptions, checked_options
from cukiln._result import CompileResult, result_of
from cukiln._session import Session
from cukiln._settings import read_settings
from cukiln_core.errors import ConfigurationError
from cukiln_core.mode import Optimized
from cukiln_core.replies import Failure
from cukiln_core.requests import TARGET_PATTERN, TILE_IR_MAGIC

if TYPE_CHECKING:
    from cukiln._kernels import KernelCompile
    from cukiln._nvrtc.options import NvrtcOptions


class Client:
    """Needs no GPU, and is safe across threads and fork.

    `url` and `token` default to CUKILN_URL and CUKILN_TOKEN.
    """

    def __init__(self, url: str | None = None, token: str | None = None) -> None:
        self._session = Session(read_settings(url, token))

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
        return _finished(self._prepare(kernel, signature, arch, options))

    def compile_many(
        self, items: Iterable[tuple[Any, Any, str | None]], options: CompileOptions | None = None
    ) -> list[CompileResult | Exception]:
        """Compiles each `(kernel, signature, arch)`, with all of them on the server at once.

        The list is in the same order, and holds the exception for an item that `compile` would
        have raised it for.
        """
        from cukiln._ahead import Ahead

        def or_error(step: Any, *arguments: Any) -> Any:
            try:
                return step(*arguments)
            except Exception as error:
                return error

        def send(kernel: Any, signature: Any, arch: str | None) -> "KernelCompile":
            prepared = self._prepare(kernel, signature, arch, options)
            prepared.send_ahead(ahead)
            return prepared

        with Ahead() as ahead:
            sent = [or_error(send, *item) for item in items]
            return [s if isinstance(s, Exception) else or_error(_finished, s) for s in sent]

    def compile_tileir(
        self, bytecode: bytes, arch: str | None = None, options: CompileOptions | None = None
    ) -> CompileResult:
        """Assembles Tile IR bytecode, by default as `Optimized(3, False)`.

        The CUTILE_JIT_* variables do not apply: the frontend has already had its half of the mode.
        """
        bytecode, options = bytes(memoryview(bytecode)), checked_options(options)
        if not bytecode.startswith(TILE_IR_MAGIC):
            raise ConfigurationError("this is not Tile IR bytecode: it lacks the magic number")
        if options._hints:
            raise ConfigurationError("hints cannot be added to ready-made bytecode")
        mode, memcheck = options._mode_over(Optimized(3, False)), bool(options._memcheck)
        job = BytecodeCompile(self._session, bytecode, _checked_target(arch), mode, memcheck)
        try:
            return result_of(job.run())
        except Failure as failure:
            from cukiln_worker.compilers.cutile.stock_errors import stock_error

            version = getattr(job.attempt.farm(), "assembler_version", None)
            raise stock_error(failure, job.assembly, version, None, {}) from None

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
        from cukiln._nvrtc.compiling import compile_nvrtc

        return compile_nvrtc(
            self._session,
            source,
            nvrtc_options,
            headers,
            name_expressions,
            checked_options(options),
        )

    def close(self) -> None:
        """Sends the last statistics, and closes the connections."""
        self._session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _prepare(
        self, kernel: Any, signature: Any, arch: str | None, options: CompileOptions | None
    ) -> "KernelCompile":
        from cukiln_worker.compilers.cutile.versions import require_supported

        require_supported()  # on another cuda-tile these imports may themselves fail
        from cukiln._kernels import KernelCompile
        from cukiln_worker.compilers.cutile.calls import KernelCall
        from cukiln_worker.compilers.cutile.entry_points import Wanted

        call = KernelCall.of_kernel(kernel, signature, _checked_target(arch))
        return KernelCompile(self._session, call, checked_options(options), Wanted())


def _finished(prepared: "KernelCompile") -> CompileResult:
    compiled, served = prepared.finish()
    assert served
    report = compiled.findings[0].report if compiled.findings else None
    return result_of(served, compiled.symbols[0], report)


def _checked_target(arch: str | None) -> str:
    if arch is None:
        from cukiln_worker.compilers.cutile.calls import device_target

        try:
            return device_target()
        except (OSError, RuntimeError) as error:
            raise ConfigurationError(f"no GPU is here ({error}): pass arch='sm_XX'") from error
    if not (isinstance(arch, str) and re.fullmatch(TARGET_PATTERN, arch)):
        raise ConfigurationError(f"arch must look like 'sm_90', not {arch!r}")
    return arch

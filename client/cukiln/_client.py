"""The public client: checks its arguments, and compiles through the cache."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

from cukiln import _log
from cukiln._compile.boundary import Boundary
from cukiln._compile.served import Served
from cukiln._options import CompileOptions, validated_options
from cukiln._result import CompileResult, result_of
from cukiln._run_log import Work
from cukiln._settings import read_settings
from cukiln_compilers.tileiras.request import TILE_IR_MAGIC
from cukiln_core.errors import ConfigurationError
from cukiln_core.mode import Optimized
from cukiln_core.reasons import Reason
from cukiln_core.replies import Failure
from cukiln_core.requests import TARGET_PATTERN, Assembly

if TYPE_CHECKING:
    from cukiln._compile.kernel_calls import Finish
    from cukiln._compile.session import Session
    from cukiln._tasks import TaskPool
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
        return _finished(self._start(kernel, signature, arch, options))

    def compile_many(
        self, items: Iterable[tuple[Any, Any, str | None]], options: CompileOptions | None = None
    ) -> list[CompileResult | Exception]:
        """Compiles each `(kernel, signature, arch)`, with all of them on the server at once.

        The list is in the same order, and holds the exception for an item that `compile` would
        have raised it for.
        """
        from cukiln._tasks import TaskPool

        def or_error(step: Any, *arguments: Any) -> Any:
            try:
                return step(*arguments)
            except Exception as error:
                _log.swallow(error, "an item of compile_many")
                return error

        def start(kernel: Any, signature: Any, arch: str | None) -> "Finish":
            return self._start(kernel, signature, arch, options, pool)

        with TaskPool() as pool:
            sent = [or_error(start, *item) for item in items]
            return [s if isinstance(s, Exception) else or_error(_finished, s) for s in sent]

    def compile_tileir(
        self, bytecode: bytes, arch: str | None = None, options: CompileOptions | None = None
    ) -> CompileResult:
        """Assembles Tile IR bytecode, by default as `Optimized(3, False)`.

        The CUTILE_JIT_* variables do not apply: the frontend has already had its half of the mode.
        """
        bytecode, options = bytes(memoryview(bytecode)), validated_options(options)
        if not bytecode.startswith(TILE_IR_MAGIC):
            raise ConfigurationError("this is not Tile IR bytecode: it lacks the magic number")
        if options._hints:
            raise ConfigurationError("hints cannot be added to ready-made bytecode")
        mode, memcheck = options._mode_over(Optimized(3, False)), bool(options._memcheck)
        assembly = Assembly("", _validated_target(arch), mode, memcheck)

        def through_the_cache(session: "Session") -> Served:
            from cukiln._compile.bytecode import assembler_version, compile_bytecode

            try:
                return compile_bytecode(session, bytecode, assembly)
            except Failure as failure:
                from cukiln_compilers.cutile.adapter.stock_errors import stock_error

                raise stock_error(failure, assembly, assembler_version(session), None, {}) from None

        def by_stock() -> Served:
            from cukiln_compilers.cutile.adapter.stock import assemble_as_stock

            cubin = assemble_as_stock(bytecode, assembly)
            return Served.by_stock(assembly, Reason.INTERNAL_ERROR, cubin)

        work = Work.begin("", "bytecode")
        return result_of(
            self._boundary.count(self._boundary.run(through_the_cache, by_stock), work)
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
        from cukiln._compile.cuda_cpp import compile_nvrtc

        return compile_nvrtc(
            self._boundary,
            source,
            nvrtc_options,
            headers,
            name_expressions,
            validated_options(options),
        )

    def close(self) -> None:
        """Sends the last statistics, and closes the connections."""
        self._boundary.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _start(
        self,
        kernel: Any,
        signature: Any,
        arch: str | None,
        options: CompileOptions | None,
        pool: "TaskPool | None" = None,
    ) -> "Finish":
        from cukiln_compilers.cutile.adapter.versions import require_supported

        require_supported()  # on another cuda-tile these imports may themselves fail
        from cukiln._compile.kernel_calls import start_compile
        from cukiln_compilers.cutile.adapter.calls import KernelCall
        from cukiln_compilers.cutile.adapter.entry_points import Wanted

        call = KernelCall.of_kernel(kernel, signature, _validated_target(arch))
        return start_compile(self._boundary, call, validated_options(options), Wanted(), pool)


def _finished(finish: "Finish") -> CompileResult:
    compiled, served = finish()
    assert served
    report = compiled.findings[0].report if compiled.findings else None
    return result_of(served, compiled.symbols[0], report)


def _validated_target(arch: str | None) -> str:
    if arch is None:
        from cukiln_compilers.cutile.adapter.calls import device_target

        try:
            return device_target()
        except (OSError, RuntimeError) as error:
            _log.swallow(error, "asking for the GPU's architecture")
            raise ConfigurationError(f"no GPU is here ({error}): pass arch='sm_XX'") from error
    if not (isinstance(arch, str) and re.fullmatch(TARGET_PATTERN, arch)):
        raise ConfigurationError(f"arch must look like 'sm_90', not {arch!r}")
    return arch

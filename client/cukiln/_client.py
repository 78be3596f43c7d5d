"""The public client: checks its arguments, and compiles through the cache."""

import re
from typing import Any, Self

from cukiln._options import CompileOptions, checked_options
from cukiln._result import CompileResult
from cukiln._settings import read_settings
from cukiln_core.errors import ConfigurationError
from cukiln_core.requests import TARGET_PATTERN, TILE_IR_MAGIC
from cukiln_worker.compilers.cutile.versions import require_supported


class Client:
    """Needs no GPU, and is safe across threads and fork.

    `url` and `token` default to CUKILN_URL and CUKILN_TOKEN.
    """

    def __init__(self, url: str | None = None, token: str | None = None) -> None:
        require_supported()
        from cukiln._compiler import Compiler  # on another cuda-tile this import may itself fail

        self._compiler = Compiler(read_settings(url, token))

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
        from cukiln_worker.compilers.cutile.calls import KernelCall
        from cukiln_worker.compilers.cutile.entry_points import Wanted

        call = KernelCall.of_kernel(kernel, signature, _checked_target(arch))
        _, result = self._compiler.kernel(call, Wanted(), checked_options(options))
        assert result
        return result

    def compile_tileir(
        self, bytecode: bytes, arch: str | None = None, options: CompileOptions | None = None
    ) -> CompileResult:
        """Assembles Tile IR bytecode, by default as `Optimized(3, False)`.

        The CUTILE_JIT_* variables do not apply: the frontend has already had its half of the mode.
        """
        bytecode = bytes(memoryview(bytecode))
        if not bytecode.startswith(TILE_IR_MAGIC):
            raise ConfigurationError("this is not Tile IR bytecode: it lacks the magic number")
        if (options := checked_options(options))._hints:
            raise ConfigurationError("hints cannot be added to ready-made bytecode")
        return self._compiler.bytecode(bytecode, _checked_target(arch), options)

    def close(self) -> None:
        """Sends the last statistics, and closes the connections."""
        self._compiler.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _checked_target(arch: str | None) -> str:
    if arch is None:
        from cukiln_worker.compilers.cutile.calls import device_target

        return device_target()
    if not (isinstance(arch, str) and re.fullmatch(TARGET_PATTERN, arch)):
        raise ConfigurationError(f"arch must look like 'sm_90', not {arch!r}")
    return arch

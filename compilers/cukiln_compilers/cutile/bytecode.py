"""Assembles ready-made Tile IR, and fails with cuda-tile's own exceptions."""

from cukiln_compilers.framework import Cache, Made, Served, Work
from cukiln_compilers.options import CompileOptions
from cukiln_compilers.tileiras.compilation import SELECTOR, BytecodeCompilation
from cukiln_compilers.tileiras.request import TILE_IR_MAGIC
from cukiln_core.errors import ConfigurationError, Error, Reason
from cukiln_core.mode import Optimized
from cukiln_core.replies import Failure
from cukiln_core.requests import Assembly
from cukiln_core.toolchains import Toolchain


def compile_bytecode(cache: Cache, bytecode: bytes, target: str, options: CompileOptions) -> Served:
    if not bytecode.startswith(TILE_IR_MAGIC):
        raise ConfigurationError("this is not Tile IR bytecode: it lacks the magic number")
    if options._hints:
        raise ConfigurationError("hints cannot be added to ready-made bytecode")
    mode, work = options._mode_over(Optimized(3, False)), Work.begin("", "bytecode")
    assembly = Assembly("", target, mode, bool(options._memcheck))

    def by_stock() -> Served:
        from cukiln_compilers.cutile.adapter.stock import assemble_as_stock

        cubin = assemble_as_stock(bytecode, assembly)
        return Served.by_stock(Reason.INTERNAL_ERROR, assembly, Made({"cubin": cubin}))

    try:
        served = cache.guard(lambda: cache.serve(BytecodeCompilation(bytecode, assembly)), by_stock)
    except Failure as failure:
        from cukiln_compilers.cutile.adapter.stock_errors import stock_error

        cache.count_failure(work, assembly, failure)
        server = cache.guard(lambda: cache.select(SELECTOR).server, lambda: None)
        version = server.assembler_version if isinstance(server, Toolchain) else None
        raise stock_error(failure, assembly, version, None, {}) from None
    except Error as error:
        cache.count_failure(work, assembly, error)
        raise
    return cache.count(served, work)

"""cuda-tile's own compiler, with nothing of the cache in the way."""

import dataclasses
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

import cuda.tile as ct

from cukiln_compilers.cutile.adapter import versions
from cukiln_compilers.cutile.adapter.calls import KernelCall
from cukiln_compilers.cutile.adapter.contents import is_foreign
from cukiln_compilers.cutile.adapter.entry_points import HOOK_MARK, Compiled, Wanted
from cukiln_compilers.cutile.adapter.versions import COMPILE_MODULE, bytecode_version_named
from cukiln_compilers.tileiras.install import named_program
from cukiln_compilers.tileiras.request import flags_of
from cukiln_core.mode import CodegenMode, Optimized, debug_info_of
from cukiln_core.requests import Assembly


def compile_as_stock(call: KernelCall, assembly: Assembly, wanted: Wanted) -> Compiled:
    """Compiles with cuda-tile alone, in the assembly's mode. Raises what cuda-tile raises."""
    mode = assembly.mode
    is_beyond_stock = assembly.memcheck or named_program() or not versions.can_select(mode)
    assembles_apart = bool(wanted.cubin and is_beyond_stock)
    result = call_compile_tile(
        _entry_point(),
        call,
        mode,
        call.bytecode_version,
        return_final_ir=wanted.ir,
        return_bytecode=wanted.bytecode or assembles_apart,
        return_cubin=wanted.cubin and not assembles_apart,
    )
    if assembles_apart:
        result.cubin = assemble_as_stock(result.bytecode, assembly, call.timeout)
    return Compiled(result.cubin, [each.symbol for each in result.kernel_signatures], result)


def assemble_as_stock(bytecode: bytes, assembly: Assembly, timeout: float | None = None) -> bytes:
    from cuda.tile import _compile

    if named := named_program():
        paths = (os.environ.get(name, "") for name in ("PATH", "LD_LIBRARY_PATH"))
        assembler = _compile._CompilerBinary(named, *paths, pass_cuda_home_var=False)
    else:
        assembler = _compile._find_compiler_bin()
    with tempfile.TemporaryDirectory(prefix="cukiln-") as folder:
        source, output = Path(folder, "in"), Path(folder, "out.cubin")
        source.write_bytes(bytecode)
        assembler.run([str(source), "-o", str(output)], flags_of(assembly), timeout)
        return output.read_bytes()


def call_compile_tile(
    entry_point: Any, call: KernelCall, mode: CodegenMode, version: str | None, **wanted: bool
) -> Any:
    hints = call.hints
    if wanted["return_cubin"] and isinstance(mode, Optimized):
        hints = dataclasses.replace(hints, opt_level=call.levels_set_to(mode.level))
    return entry_point(
        call.annotated,
        call.signatures,
        sm_arch=call.target,
        compiler_options=hints,
        context=call.context,
        bytecode_version=version and bytecode_version_named(version),
        **versions.compile_options(debug_info_of(mode)),
        **wanted,
    )


def is_entry_point_replaced() -> bool:
    """Says whether the program has put its own function beneath the hook, where none calls it."""
    return COMPILE_MODULE in sys.modules and is_foreign(_entry_point(), "compile_tile")


def _entry_point() -> Any:
    from cuda.tile import _compile

    return getattr(_compile, HOOK_MARK, (None, _compile.compile_tile))[1]


def is_verdict(error: Exception) -> bool:
    """Says whether cuda-tile has refused the kernel, as opposed to something breaking."""
    # In its internal error the frontend wraps whatever it did not expect, which may be our fault.
    return isinstance(error, ct.TileError) and type(error) is not ct.TileInternalError

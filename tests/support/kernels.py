"""Small kernels written to real files, and stock cuda-tile's answer to compare with."""

import contextlib
import importlib.util
import io
import itertools
import os
import textwrap
from pathlib import Path

import cuda.tile as ct
from cuda.tile import compilation

_numbers = itertools.count(1000)

HEADER = "import cuda.tile as ct\n"


def array(dtype=ct.float32, ndim=1, **assumptions):
    plain = {
        "index_dtype": ct.int32,
        "stride_lower_bound_incl": 0,
        "alias_groups": (),
        "may_alias_internally": False,
    }
    return compilation.ArrayConstraint(dtype, ndim, **plain | assumptions)


def signature(*parameters, convention=1, symbol=None):
    chosen = getattr(compilation.CallingConvention, f"cutile_python_v{convention}")()
    return compilation.KernelSignature(parameters or [array()], chosen, symbol)


def new_number():
    """A constant that no other test has used, which makes a kernel cold on a shared server."""
    return next(_numbers)


def filling(value=None, before=""):
    """The source of a module whose `kernel(x)` stores `value`."""
    return (
        f"{HEADER}{textwrap.dedent(before)}\n"
        "@ct.kernel\n"
        "def kernel(x):\n"
        f"    ct.store(x, (ct.bid(0),), ct.full((16,), {value or new_number()}, ct.float32))\n"
    )


def load(path, source=None):
    path = Path(path)
    if source is not None:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(source if isinstance(source, bytes) else textwrap.dedent(source).encode())
    module = importlib.util.module_from_spec(
        importlib.util.spec_from_file_location(path.stem, path)
    )
    exec(compile(path.read_bytes(), str(path), "exec"), vars(module))
    return module


def export(kernel, signatures=None, debug_info="line", output_format="cubin", **options):
    """Stock cuda-tile's output, unless cuKiln is installed."""
    output = io.BytesIO()
    compilation.export_kernel(
        kernel,
        signatures if isinstance(signatures, list) else [signatures or signature()],
        output,
        **{"gpu_code": "sm_90", "output_format": output_format, "debug_info": debug_info} | options,
    )
    return output.getvalue()


def stock(kernel, *arguments, root=None, **options):
    """Gives stock cuda-tile's output with the file names that path remapping gives."""
    with remapped_names(root):
        return export(kernel, *arguments, **options)


@contextlib.contextmanager
def remapped_names(root=None, renamed=str):
    """Makes stock cuda-tile's debug info name files from `root`, or else by their last part."""
    from cuda.tile._bytecode.debug_info import DebugAttrTable as Table

    def name(path):
        if "/site-packages/" in path:
            return path.rpartition("/site-packages/")[2]
        return os.path.relpath(path, root) if root else renamed(os.path.basename(path))

    def named_file(table, base, folder):
        return file(table, *reversed(os.path.split(name(os.path.join(folder, base)))))

    def named_loc(table, scope, path, *position):
        return loc(table, scope, name(path), *position)

    file, loc = Table.file, Table.loc
    Table.file, Table.loc = named_file, named_loc
    try:
        yield
    finally:
        Table.file, Table.loc = file, loc


def bytecode(kernel, signatures=None, debug_info="none"):
    return export(kernel, signatures, debug_info, "tileir_bytecode")


def launch_compile(kernel, chosen_signature=None):
    """Asks for a cubin as cuda-tile's launcher does, which itself needs a GPU."""
    from cuda.tile._cext import default_tile_context

    return kernel._compile(chosen_signature or signature(), default_tile_context, (9, 0))

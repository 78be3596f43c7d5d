"""A project with a `src` folder, its wheel, and a program that uses its kernel."""

import re
import sys

from tests.support import programs, warm
from tests.support.kernels import HEADER, new_number
from tests.support.releases import pip_with_our_backend
from tests.support.service import CUKILN

# It needs nothing of the tests, and runs on every cuda-tile from 1.3 on.
EXPORT = """
import hashlib, io, sys
import cuda.tile as ct
from cuda.tile import compilation

def export(kernel, target="sm_90", output_format="cubin"):
    array = compilation.ArrayConstraint(
        ct.float32, 1, index_dtype=ct.int32, stride_lower_bound_incl=0, alias_groups=(),
        may_alias_internally=False,
    )
    convention = compilation.CallingConvention.cutile_python_v1()
    signature, file = compilation.KernelSignature([array], convention), io.BytesIO()
    wanted = {"gpu_code": target, "output_format": output_format}
    compilation.export_kernel(kernel, [signature], file, **wanted)
    return file.getvalue()
"""
PROGRAM = f"""{EXPORT}
from shop.ops.fill import kernel
print(hashlib.sha256(export(kernel, *sys.argv[1:])).hexdigest())
"""


def checkout(root, value=None):
    """Gives the folder to put on Python's path."""
    files = {
        "pyproject.toml": '[project]\nname = "shop"\nversion = "1"\n',
        "src/shop/__init__.py": "",
        "src/shop/tiles.py": f"{HEADER}def full(v):\n    return ct.full((16,), v, ct.float32)\n",
        "src/shop/ops/fill.py": f"{HEADER}from shop.tiles import full\n@ct.kernel\ndef kernel(x):\n"
        f"    ct.store(x, (ct.bid(0),), full({value or new_number()}))\n",
        "src/shop/include/value.h": f"#define VALUE {new_number()}\n",
    }
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root / "src"


def install_wheel(source, site_packages):
    """Builds it with the backend that builds cuKiln, and installs it."""
    with (source.parent / "pyproject.toml").open("a") as file:
        file.write('[build-system]\nrequires = ["hatchling"]\nbuild-backend = "hatchling.build"\n')
    pip_with_our_backend("install", "--target", site_packages, source.parent)
    return site_packages


def run(*path, code=PROGRAM, flags=(), arguments=(), python=sys.executable, **variables):
    """Under `cukiln run`, unless `flags` is None."""
    command = [python, "-c", code, *arguments]
    command = command if flags is None else [*CUKILN, "run", *flags, "--", *command]
    environment = programs.environment(**variables)
    environment["PYTHONPATH"] = ":".join([*map(str, path), environment["PYTHONPATH"]])
    return warm.run(command, env=environment)


def run_stock(*path, **variables):
    """Runs the program without cuKiln, but with files named from the last folder of `path`."""
    naming = f"from tests.support.kernels import *\nwith remapped_names({str(path[-1])!r}):\n"
    return run(*path, code=f"{naming}    exec({PROGRAM!r})", flags=None, **variables)


def outcome(ran):
    assert ran.returncode == 0, ran.stderr
    return re.search(r"^cuKiln: \d+ kernels?: (.*)", ran.stderr, re.M)[1]

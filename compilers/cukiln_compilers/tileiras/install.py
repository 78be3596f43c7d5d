"""Finds tileiras as cuda-tile would, with the programs and libraries that it uses."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping

from cukiln_compilers.files import absolute, import_path, is_program, status
from cukiln_compilers.toolkit import WHEEL_ROOT, Toolkit
from cukiln_compilers.variables import TOOLKIT_ROOTS
from cukiln_core.errors import ConfigurationError
from cukiln_core.toolchains import version_numbers

PATH_VARIABLE, REAL_VARIABLE = "CUTILE_TILEIRAS_PATH", "CUKILN_REAL_TILEIRAS"
PACKAGES = ("nvidia-cuda-tileiras", "nvidia-cuda-nvcc", "nvidia-nvvm")
# What tileiras loads or starts, below the root of its toolkit. It takes the first libnvvm found.
_COMPANIONS = (
    ["bin/ptxas"],
    ["nvvm/lib64/libnvvm.so", "lib/libnvvm.so.4", "lib64/libnvvm.so.4"],
    ["nvvm/libdevice/libdevice.10.bc"],
)
_PIP_PREFIXES = tuple(f"{name.replace('-', '_')}-" for name in PACKAGES)
_SCRIPT_PATH = r"""'(/[^']+)'|"(/[^"]+)"|(?<![\w}])(/[^\s'";|&<>()]+)"""
_DROP_IN_MARKS = ("cukiln._drop_in", "cukiln-tileiras")
_MAX_WRAPPER = 1 << 20
# A smaller binary is a launcher, as package managers put on PATH. The compilers are far larger.
_MIN_COMPILER = 8 << 20


def find_toolkit() -> Toolkit | None:
    """Gives the assembler that CUTILE_TILEIRAS_PATH names, or else the one that cuda-tile runs.

    Our own drop-in is passed over, wherever it is met.
    """
    named = os.environ.get(PATH_VARIABLE, "").strip()
    if named and not is_program(named):
        raise ConfigurationError(f"{PATH_VARIABLE} names {named!r}, which is not a program")
    if not named or is_drop_in(named):
        return _stock_toolkit()
    return _toolkit_at(absolute(named), None)


def find_callers_toolkit() -> Toolkit | None:
    """Gives the assembler that the drop-in's caller would have run without it."""
    if named := os.environ.get(REAL_VARIABLE, "").strip():
        if not is_program(named) or is_drop_in(named):
            raise ConfigurationError(
                f"{REAL_VARIABLE} names {named!r}, which is not a real tileiras"
            )
        return toolkit_run_as(named, os.environ)
    root = os.environ.get("CUDA_TOOLKIT_PATH")  # cutile-rs's
    program = root and _first_real([os.path.join(root, "bin/tileiras")])
    return (
        toolkit_run_as(program, os.environ) if program and not named_program() else find_toolkit()
    )


def toolkit_run_as(program: str, environment: Mapping[str, str]) -> Toolkit:
    root = next(filter(None, map(environment.get, TOOLKIT_ROOTS)), None)
    return _toolkit_at(absolute(program), root)


def toolkit_in(root: str) -> Toolkit | None:
    program = _first_real([os.path.join(root, "bin/tileiras")])
    return _toolkit_at(program, None) if program else None


def named_program() -> str | None:
    named = os.environ.get(PATH_VARIABLE, "").strip()
    return named if named and not is_drop_in(named) else None


def is_drop_in(program: str) -> bool:
    """Says whether it is `cukiln-tileiras` under any name, or a script that leads to it."""
    files: list[str] = []
    if status(program) and _script_of(program) is not None:
        _collect(program, None, files)
    return any(mark in (_script_of(path) or "") for path in files for mark in _DROP_IN_MARKS)


def _stock_toolkit() -> Toolkit | None:
    # cuda-tile hides the other roots from an assembler that it found without their help.
    cuda_root = os.environ.get("CUDA_ROOT")
    if program := _pip_program():
        return _toolkit_at(program, cuda_root)
    cuda_home = os.environ.get("CUDA_HOME")
    folders = [*os.get_exec_path(), *([os.path.join(cuda_home, "bin")] if cuda_home else [])]
    if program := _first_real(os.path.join(folder, "tileiras") for folder in folders):
        return toolkit_run_as(program, os.environ)
    program = _first_real(_system_programs())
    return _toolkit_at(program, cuda_root) if program else None


def _first_real(programs: Iterable[str]) -> str | None:
    return next((path for path in programs if is_program(path) and not is_drop_in(path)), None)


def _pip_program() -> str | None:
    """Gives the path of pip's tileiras, or None.

    cuda-tile takes pip's assembler only if its three packages are of one release.
    """
    for folder in import_path():
        program = absolute(os.path.join(folder, WHEEL_ROOT, "bin/tileiras"))
        if _first_real([program]):
            return program if _are_one_release(folder) else None
    return None


def _are_one_release(folder: str) -> bool:
    # The folder's listing nearly always settles it, and importlib.metadata costs ten cache hits.
    listed = (name for name in os.listdir(folder or ".") if name.startswith(_PIP_PREFIXES))
    versions = [name.split("-")[1] for name in listed if name.endswith(".dist-info")]
    if len(versions) != 3:
        from importlib import metadata

        try:
            versions = [metadata.version(name) for name in PACKAGES]
        except metadata.PackageNotFoundError:
            return False
    return len({tuple(version.split(".")[:2]) for version in versions}) == 1


def _system_programs() -> Iterator[str]:
    import glob

    yield "/usr/local/cuda/bin/tileiras"
    yield from sorted(glob.glob("/usr/local/cuda-*/bin/tileiras"), key=version_numbers)[::-1]


def _toolkit_at(program: str, cuda_home: str | None) -> Toolkit:
    cuda_home = _with_ptxas(cuda_home)
    files: list[str] = []
    picker = _collect(program, cuda_home, files)
    return Toolkit(program, list(dict.fromkeys(files)), cuda_home, picker=picker)


def _with_ptxas(root: str | None) -> str | None:
    return root if root and is_program(os.path.join(root, "bin/ptxas")) else None


def _collect(program: str, cuda_home: str | None, files: list[str]) -> str | None:
    """Gives a program that may run more than the files. A link is kept, since it may be turned."""
    real = os.path.realpath(program := absolute(program), strict=True)
    if real in map(os.path.realpath, files):
        return None
    files.append(program)
    if (script := _script_of(real)) is not None:
        return _collect_from_script(program, script, cuda_home, files)
    if os.path.getsize(real) < _MIN_COMPILER:
        return program
    if not os.path.basename(real).startswith("ptxas"):
        root = cuda_home or os.path.dirname(os.path.dirname(real))
        (ptxas, *others) = ([os.path.join(root, each) for each in places] for places in _COMPANIONS)
        picker = _collect(ptxas[0], None, files) if status(ptxas[0]) else None
        for places in others:
            files += [*filter(status, places)][:1]
        return picker
    return None


def _collect_from_script(
    program: str, script: str, cuda_home: str | None, files: list[str]
) -> str | None:
    from cukiln_compilers.tileiras.scripts import launch_in

    launch = launch_in(script)
    if launch and launch.toolkit_root:
        cuda_home = _with_ptxas(launch.toolkit_root)
    named = ["".join(quoted) for quoted in re.findall(_SCRIPT_PATH, script.partition("\n")[2])]
    pickers = {
        path: _collect(path, cuda_home, files)
        for path in dict.fromkeys([*named, *([launch.program] if launch else [])])
        if is_program(path)
    }
    return pickers.get(launch.program, program) if launch else program


def _script_of(program: str) -> str | None:
    with open(program, "rb") as file:
        return os.fsdecode(file.read(_MAX_WRAPPER)) if file.read(2) == b"#!" else None

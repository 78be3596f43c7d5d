"""Writes the shims that stand in for compilers, and gives the variables that lead builds to them.

Builds record a compiler's path, so a shim's path depends only on the real one's, and a shim runs
the real compiler by itself once cuKiln has gone. Builds also look for a toolkit around their
compiler, so a shim lies in a mirror of the real one's surroundings, which is made of links.
"""

import contextlib
import hashlib
import os
import re
import shlex
import stat
from collections.abc import Mapping

from cukiln_compilers.cc.launcher import FOLDER_VARIABLE, PYTHON_VARIABLE, SHIMS_VARIABLE
from cukiln_compilers.cc.programs import COMPILER_NAME, SHIM_MARK, compiler_behind, program_behind
from cukiln_compilers.files import absolute, is_program, write_whole
from cukiln_core import log

START_LAUNCHER = (
    f"import sys, posix; sys.path.append(posix.environ[b{FOLDER_VARIABLE!r}].decode()); "
    "import launcher; launcher.main()"
)

# clang acts by the name that it is called by, so a link to a shim keeps its own name if it can.
# Builds ask for the version at every start, which is not worth starting a Python for.
_SHIM = f"""#!/bin/sh
{SHIM_MARK}{{compiler}}
# Its size and time change with the compiler's, as ccache expects: {{stamp}}
cukiln_compiler={{folder}}/"${{{{0##*/}}}}"
[ "$cukiln_compiler" -ef {{compiler}} ] || cukiln_compiler={{compiler}}
case $1 in --version | -dump*version) exec "$cukiln_compiler" "$@" ;; esac
if [ -r "${FOLDER_VARIABLE}/launcher.py" ] && [ -x "${PYTHON_VARIABLE}" ]; then
    exec "${PYTHON_VARIABLE}" -IS -c "{START_LAUNCHER}" "$cukiln_compiler" "$@"
fi
exec "$cukiln_compiler" "$@"
"""
_COMPILER_VARIABLES = ("CC", "CXX", "CUDACXX")
_TOOLKIT_VARIABLES = ("CUDA_HOME", "CUDA_PATH")
# Builds look for these beside a compiler. A mirror on PATH holds nothing else, since a program
# such as Python behaves differently when it is started through a link.
_COMPANION = re.compile(
    r"ptxas|fatbinary|nvlink|nvprune|nvdisasm|cuobjdump|cu\+\+filt|cudafe\+\+|bin2c|crt"
    r"|nvcc\.profile|__nvcc_device_query"
    r"|([\w.]+-)*(ar|ranlib|nm|strip|objcopy|objdump|readelf|addr2line|scan-deps)(-[\d.]+)?"
)
_PLAIN_PATH = re.compile(r"/[\w@%+./-]+")  # as PATH and unquoted build files need


def make_shim_folder(environment: Mapping[str, str]) -> str | None:
    """Makes a folder that only this user may write, and from which programs may run."""
    if given := environment.get("CUKILN_SHIM_DIR", "").strip():
        choices = [absolute(os.path.expanduser(given))]
    else:
        data = environment.get("XDG_DATA_HOME") or os.path.expanduser("~/.local/share")
        choices = [f"{each}/cukiln-shims-{os.geteuid()}" for each in ("/var/tmp", "/tmp")]
        # A program that gives up root could not reach root's home.
        choices = [f"{data}/cukiln/shims", *choices] if os.geteuid() else choices
    for folder in filter(_PLAIN_PATH.fullmatch, map(os.path.normpath, choices)):
        with log.swallowing(f"making {folder}"):
            os.makedirs(folder, 0o755, exist_ok=True)
            found = os.lstat(folder)
            is_ours = found.st_uid == os.geteuid() and not found.st_mode & 0o022
            is_barred = os.statvfs(folder).f_flag & (os.ST_NOEXEC | os.ST_RDONLY)
            if is_ours and stat.S_ISDIR(found.st_mode) and not is_barred:
                return folder
    return None


def variables_for(environment: Mapping[str, str], shims: str) -> dict[str, str]:
    """Makes the mirrors. Sets no variable that is not set, since builds would then act on it."""
    changed, on_path = {SHIMS_VARIABLE: shims}, compilers_on_path(environment)
    mirrors: dict[str, str] = {}  # by the folder that each stands for
    path = []
    for folder in environment.get("PATH", "").split(":"):
        if folder in on_path and folder not in mirrors:
            mirrors[folder] = _mirror(shims, folder, on_path[folder])
            path.append(mirrors[folder])
        path += [] if folder.startswith(f"{shims}/") else [folder]
    changed |= {"PATH": ":".join(path)} if "PATH" in environment else {}
    for name in _TOOLKIT_VARIABLES:
        folder = environment.get(name, "").rstrip("/") + "/bin"
        if name in environment and not folder.startswith(shims) and _is_shimmed(folder, "nvcc"):
            changed[name] = os.path.dirname(_mirror(shims, folder, ["nvcc"], is_whole=True))
    for name in filter(environment.get, _COMPILER_VARIABLES):
        words = re.split(r"(\s+)", environment[name])  # such as "ccache /usr/bin/gcc -m64"
        changed[name] = "".join(_shim_for(shims, word, mirrors) for word in words)
    return changed


def compilers_on_path(environment: Mapping[str, str]) -> dict[str, list[str]]:
    """Gives their names by folder. A wrapper such as ccache stays ahead, and then finds a shim."""
    found: dict[str, list[str]] = {}
    shims = environment.get(SHIMS_VARIABLE)
    for folder in environment.get("PATH", "").split(":"):
        if folder.startswith("/") and not (shims and folder.startswith(shims)):
            with log.swallowing("looking for compilers"), contextlib.suppress(FileNotFoundError):
                if names := _compilers_in(folder):
                    found[folder] = names
    return found


def _compilers_in(folder: str) -> list[str]:
    # The first test is many times quicker, and /usr/bin is large.
    likely = (
        name for name in os.listdir(folder) if "cc" in name or "++" in name or "clang" in name
    )
    return [name for name in likely if _is_shimmed(folder, name)]


def _is_shimmed(folder: str, name: str) -> bool:
    # Builds must see that a toolkit is /usr itself, whose headers they must not name.
    if not COMPILER_NAME.fullmatch(name) or (name == "nvcc" and folder in ("/usr/bin", "/bin")):
        return False
    path = f"{folder}/{name}"
    return (
        path.startswith("/")
        and "\n" not in path
        and is_program(path)
        and bool(compiler_behind(path))
    )


def _shim_for(shims: str, word: str, mirrors: dict[str, str]) -> str:
    folder, name = os.path.split(word)
    if not folder or word.startswith(shims) or not _is_shimmed(folder, name):
        return word
    if folder not in mirrors:
        mirrors[folder] = _mirror(shims, folder, _compilers_in(folder))
    return f"{mirrors[folder]}/{name}"


def _mirror(shims: str, folder: str, compilers: list[str], is_whole: bool = False) -> str:
    """Gives the mirror of `folder`. That of a toolkit also mirrors the folder above."""
    above, own_name = os.path.split(folder.rstrip("/"))
    digest = hashlib.sha256(os.fsencode(f"{is_whole} {folder}")).hexdigest()[:12]
    mirror = f"{shims}/{digest}/{own_name}"
    for each in (os.path.dirname(mirror), mirror):
        os.makedirs(each, 0o755, exist_ok=True)
    if "nvcc" in compilers:
        _link(os.path.dirname(mirror), above, {*os.listdir(above)} - {own_name}, {own_name})
    others = {name for name in os.listdir(folder) if is_whole or _COMPANION.fullmatch(name)}
    _link(mirror, folder, others.difference(compilers), set(compilers))
    for name in compilers:
        _write_shim(f"{mirror}/{name}", f"{folder}/{name}")
    return mirror


def _link(mirror: str, folder: str, linked: set[str], kept: set[str]) -> None:
    """Makes the mirror hold links to `linked`, the files `kept`, and nothing else.

    Other runs may be doing the same.
    """
    with os.scandir(mirror) as entries:
        is_link = {entry.name: entry.is_symlink() for entry in entries}
    for name in is_link.keys() - kept:
        is_being_written = not is_link[name] and name.rpartition(".")[0] in kept
        if not (is_being_written or (name in linked and is_link[name])):
            with contextlib.suppress(FileNotFoundError):
                os.unlink(f"{mirror}/{name}")
    for name in linked:
        if not is_link.get(name):
            with contextlib.suppress(FileExistsError):
                os.symlink(os.path.join(folder, name), f"{mirror}/{name}")


def _write_shim(path: str, compiler: str) -> None:
    found = os.stat(program_behind(compiler) or compiler)
    stamp = f"{found.st_size} {found.st_mtime_ns}"
    quoted, folder = map(shlex.quote, (compiler, os.path.dirname(compiler)))
    script = os.fsencode(_SHIM.format(stamp=stamp, compiler=quoted, folder=folder))
    with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
        if file.read(len(script) + 1) == script:
            return
    write_whole(path, script, 0o755)
    os.utime(path, ns=(found.st_atime_ns, found.st_mtime_ns))

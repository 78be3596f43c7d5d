"""List, add and remove extra versions of the compilers for this machine's workers."""

import argparse
import json
import os
import re
import subprocess
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cukiln._cli.arguments import needing_extra
from cukiln._cli.settings import add_settings, service_settings
from cukiln._cli.tables import section
from cukiln_compilers.all_compilers import COMPILERS
from cukiln_compilers.compiler import Compiler
from cukiln_compilers.toolkit import Toolkit
from cukiln_core.errors import ConfigurationError, Error
from cukiln_core.jobs import VERSION_PATTERN
from cukiln_core.limits import MIB
from cukiln_core.replies import Failure

if TYPE_CHECKING:
    from cukiln_worker.toolchains.folder import ToolchainFolder

_NAME_LENGTH = 12
_LOADING = """
import json, sys
from cukiln_compilers.all_compilers import COMPILERS
from cukiln_compilers.toolkit import Toolkit
COMPILERS[sys.argv[1]].prepare(Toolkit(*json.loads(sys.argv[2])))
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True)

    def add_action(name: str, does: str) -> argparse.ArgumentParser:
        add_settings(action := actions.add_parser(name, help=does, description=does), "toolchain")
        return action

    add_action("list", "Show the compilers that have been added.")
    add = add_action("add", "Add a tileiras, an NVRTC or a Triton. Running workers take it up.")
    what = "a version of tileiras, packages as NAME==VERSION, or a toolkit's or a venv's folder"
    add.add_argument("what", nargs="+", help=what)
    remove = add_action("remove", "Remove an added compiler.")
    remove.add_argument("name", help="its name or a version, as `cukiln toolchain list` shows them")


def execute(arguments: argparse.Namespace) -> int:
    with needing_extra("worker"):
        from cukiln_worker.toolchains.folder import ToolchainFolder
    folder = ToolchainFolder(path := service_settings(arguments).toolchain_dir)
    try:
        if arguments.action == "add":
            _add(folder, arguments.what)
        elif arguments.action == "remove":
            _remove(folder, arguments.name)
        rows = [
            (
                added.identity[:_NAME_LENGTH],
                f"{COMPILERS[added.stage].program:<8}  {added.size() // MIB:>4} MB  "
                f"{'on demand' if added.is_on_demand else 'by hand':<9}  {added.origin}"
                + ("  (damaged)" if arguments.action == "list" and not added.is_whole() else ""),
            )
            for added in folder.all()
        ]
    except OSError as error:
        raise Error(f"cannot use {path}: {error.strerror}") from error
    print(section(f"Added in {path}" if rows else f"Nothing is added in {path}", rows))
    return 0


def _add(folder: "ToolchainFolder", what: list[str]) -> None:
    from cukiln_worker.toolchains.download import download, downloaded

    is_folder = len(what) == 1 and Path(what[0]).is_dir()
    requirements = [] if is_folder else _requirements(what)
    with folder.staging() as staging:
        given = Path(what[0]) if is_folder else download(requirements, staging)
        roots = {
            stage: root
            for stage, each in COMPILERS.items()
            if each.packages and each.find_in(str(root := _root_below(given, each.wheel_root)))
        }
        if not roots:
            origin = given if is_folder else downloaded(staging)
            raise ConfigurationError(
                f"{origin} has no bin/tileiras, and no NVRTC or Triton that can be used"
            )
        for stage, root in roots.items():
            source = str(root) if is_folder else downloaded(staging)
            folder.add(staging, stage, root, source, check=_require_working)


def _require_working(compiler: Compiler[Any], toolkit: Toolkit) -> None:
    """Makes the test that a worker makes before it offers one, and loads it as a job does."""
    try:
        compiler.inspect(toolkit)
        _load(compiler, toolkit)
    except (Failure, OSError) as error:
        cause = error.log if isinstance(error, Failure) else error.strerror
        python = f"Python {sys.version_info.major}.{sys.version_info.minor} on {os.uname().machine}"
        raise ConfigurationError(
            f"this {compiler.program} is not added, as it does not work here ({python}): {cause}"
        ) from None


def _load(compiler: Compiler[Any], toolkit: Toolkit) -> None:
    """Loads a compiler in another process, since a library that is cut short kills its loader."""
    command = [sys.executable, "-P", "-c", _LOADING, compiler.stage, json.dumps(toolkit)]
    if (ran := subprocess.run(command, capture_output=True)).returncode:
        cause = ran.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        if "cannot open shared object file" in cause:  # all that the loader says of either
            cause = f"it is for another CPU, or needs a library that is missing ({cause})"
        raise Failure(compiler.stage, cause or f"loading it gave status {ran.returncode}")


def _requirements(what: list[str]) -> list[str]:
    if len(what) == 1 and re.fullmatch(r"\d+\.\d+(\.\d+)?", what[0]):
        return [name for each in COMPILERS.values() for name in each.packages_of_version(what[0])]
    allowed = sorted({name for compiler in COMPILERS.values() for name in compiler.packages})
    for name, _, version in (word.partition("==") for word in what):
        if name not in allowed or not re.fullmatch(VERSION_PATTERN, version):
            raise ConfigurationError(
                f"{name} is not a folder, a version such as 13.4.92, or NAME==VERSION for one of "
                + ", ".join(allowed)
            )
    return what


def _root_below(folder: Path, wheel_root: str) -> Path:
    inner = [site / wheel_root for site in (*folder.glob("lib/python*/site-packages"), folder)]
    return next(filter(Path.is_dir, inner), folder).resolve()


def _remove(folder: "ToolchainFolder", name: str) -> None:
    matching = [
        added
        for added in folder.all()
        if (len(name) >= _NAME_LENGTH and added.identity.startswith(name))
        or f"{COMPILERS[added.stage].packages[0]}=={name}" in added.origin.split()
    ]
    if not matching:
        raise ConfigurationError(
            f"nothing is added as {name}; `cukiln toolchain list` shows what is"
        )
    with folder.staging() as staging:
        for added in matching:
            folder.remove(staging, added)

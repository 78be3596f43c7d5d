"""Runs cuKiln from a checkout, setting up `.venv` first.

python3 kiln.py serve         or any other `cukiln` command
python3 kiln.py test [ARGS]   the quick tests; ARGS go to pytest
python3 kiln.py test --all    every test; see the README for the programs that it needs
python3 kiln.py lint          ruff, mypy and the import rules
"""

import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
LINTERS = (["ruff", "check"], ["ruff", "format", "--check"], ["mypy"], ["lint-imports"])
# The slow tests often wait, so four at once keep two cores busy. conftest.py orders the files.
PARALLEL = ["--numprocesses=4", "--dist=loadfile", "--no-loadscope-reorder"]


def set_up() -> None:
    wanted = f"{ROOT}\n{(ROOT / 'pyproject.toml').read_text()}"
    installed = VENV / "installed-from.txt"
    if installed.exists() and installed.read_text() == wanted:
        return
    # A script may be reading a new token from standard output.
    note = f"Installing cuKiln and NVIDIA's compiler into {VENV} (once; about a minute)"
    print(note, file=sys.stderr)
    venv.create(VENV, with_pip=True, symlinks=True)
    pip = [str(VENV / "bin" / "python"), "-m", "pip", "install", "--quiet", "--editable", ".[dev]"]
    if subprocess.call(pip, cwd=ROOT, stdout=sys.stderr) != 0:
        sys.exit("kiln.py: pip could not install cuKiln; its message is above")
    installed.write_text(wanted)


def main(arguments: list[str]) -> None:
    if sys.version_info < (3, 11):  # noqa: UP036 - the one file that an older Python may start
        sys.exit("cuKiln needs Python 3.11 or later")
    if not arguments:
        sys.exit(__doc__)
    set_up()
    os.environ["PATH"] = f"{VENV / 'bin'}{os.pathsep}{os.environ.get('PATH', os.defpath)}"
    os.environ["_CUKILN_COMMAND"] = f"python3 {sys.argv[0]}"  # for the hints that cukiln prints
    if arguments[0] == "lint":
        sys.exit(max(subprocess.call(linter, cwd=ROOT) != 0 for linter in LINTERS))
    if arguments[0] == "test":
        os.chdir(ROOT)
        parallel = PARALLEL if "--all" in arguments else []
        os.execvp("pytest", ["pytest", *parallel, *arguments[1:]])
    os.execvp("cukiln", ["cukiln", *arguments])


if __name__ == "__main__":
    main(sys.argv[1:])

"""The guide's commands, run by a shell as they are written, with only their blanks filled in."""

import contextlib
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.stories.test_manual import blocks
from tests.support import programs
from tests.support.kernels import filling
from tests.support.service import of_the_living, wait_until, with_known_compilers

# test_wheel.py covers the installing, which is all that this stand-in leaves out.
KILN = "import os, sys; os.execvp('cukiln', ['cukiln', *sys.argv[1:]])"
MODEL = """
import subprocess
from tests.support.kernels import export, load

export(load("kernels.py").kernel)  # a worker compiles this
subprocess.run(["cc", "-c", "extension.c"], check=True)  # and only an upload can share this
"""
PROJECT = {
    "kiln.py": KILN,
    "kernels.py": filling(),
    "extension.c": "int answer(void) { return 42; }\n",
    "model.py": MODEL,
    "serve.py": "import model, signal\nprint('ready', flush=True)\nsignal.pause()\n",
    "test_model.py": "def test_it_loads():\n    import model\n",
}


class Terminal:
    """A shell that runs one block in the background."""

    def __init__(self, script, log, **variables):
        self._log = log
        with log.open("w") as file:
            self._shell = subprocess.Popen(
                ["bash", "-euc", f"{script}exit"],  # so that the last command is its child too
                env=programs.environment(**variables),
                stdout=file,
                stderr=file,
            )

    def wait_for(self, text):
        wait_until(lambda: text in self._log.read_text() or self._shell.poll() is not None, 120)
        assert self._shell.poll() is None, self._log.read_text()
        return self._log.read_text()

    def finish(self):
        assert self._shell.wait(120) == 0, self._log.read_text()
        return self._log.read_text()

    def stop(self):
        if self._shell.poll() is None:
            of_the_living(psutil.Process(self._shell.pid).children(), psutil.Process.terminate)
            self._shell.wait(60)
        return self._log.read_text()


@pytest.fixture
def machine(tmp_path, monkeypatch, new_cache):
    """Starts a block on a new machine, which has the project and an empty local cache."""
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")  # they take seconds to import
    monkeypatch.delenv("CUKILN_JOB")
    with contextlib.ExitStack() as terminals:

        def start(name, script, **variables):
            (folder := tmp_path / name).mkdir()
            for file, text in PROJECT.items():
                (folder / file).write_text(text)
            monkeypatch.chdir(folder)
            terminal = Terminal(script, folder / "log", CUKILN_CACHE_DIR=new_cache(), **variables)
            terminals.callback(terminal.stop)
            return terminal

        yield start


def test_a_model_server_and_a_ci_job_start_warm(machine, tmp_path):
    server, install, model_server, ci, diagnose = blocks(programs.ROOT / "docs/guide.md", "sh")
    assert install == "pip install .\n"

    (data := tmp_path / "data").mkdir()
    settings = {"CUKILN_DATA_DIR": with_known_compilers(data), "CUKILN_PORT": 0}
    said = machine("server", server, CUKILN_WORKERS=1, **settings).wait_for("Ctrl-C")
    main, branches = re.findall(r"^cukiln_\S+", said, re.M)
    assert "CUKILN_TOKEN=YOUR_TOKEN" in said
    port = re.search(rf"serving at http://{re.escape(socket.gethostname())}:(\d+)", said)[1]

    def filled(script):
        script = script.replace("SERVER:8470", f"127.0.0.1:{port}")
        return script.replace("MAIN_TOKEN", main).replace("BRANCHES_TOKEN", branches)

    first = machine("first", filled(model_server))
    first.wait_for("ready")
    second = machine("second", filled(model_server))  # while the first still serves
    second.wait_for("ready")
    assert "cuKiln: 2 kernels: 2 hit" in second.stop()
    assert "cuKiln: 2 kernels: 2 compiled" in first.stop()

    said = machine("ci", filled(ci + diagnose)).finish()
    assert "1 passed" in said and "cuKiln: 2 kernels: 2 hit" in said
    assert "this client may not upload" in said and "extension.c: first seen" in said

"""A program under `cukiln run`, and what its summary said."""

import json
import re
import subprocess

from tests.support import programs, warm
from tests.support.service import CUKILN


def command(*words, **variables):
    """Runs any command of cuKiln's to its end."""
    return warm.run([*CUKILN, *words], env=programs.environment(**variables))


def output_of(*words, **variables):
    """Gives what a command that must succeed has printed."""
    ran = command(*words, **variables)
    assert ran.returncode == 0, ran.stderr
    return ran.stdout


class Run:
    def __init__(self, command, flags, summary, environment):
        self._summary = summary
        self.process = warm.popen(
            [*CUKILN, "run", "--json", summary, *flags, "--", *command],
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def finish(self):
        return Ran(self.process, self._summary)


class Ran:
    def __init__(self, process, summary):
        ran = programs.finish(process)
        self.status, self.errors = ran.returncode, ran.stderr
        self.said = said_in(ran.stdout)
        self.summary = json.loads(summary.read_text())
        self.outcomes = {name: count for name, count in self.summary["outcomes"].items() if count}
        self.reasons = self.summary["reasons"]
        self.tuning = {name: n["sweeps"] for name, n in self.summary.get("tuning", {}).items()}
        self.tuning_reasons = self.summary.get("tuning_reasons", {})
        self.output = ran.stdout
        self.warnings = [line for line in ran.stderr.splitlines() if "; compiling locally" in line]


def said_in(output):
    return [*map(json.loads, re.findall("^said (.*)", output, re.M))]

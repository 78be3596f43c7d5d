"""`toyc` reads a text, and writes it in capitals to an object and numbered to a listing."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

from cukiln_compilers.compiler import Allowance, Compiler, Output
from cukiln_compilers.toolkit import Toolkit
from cukiln_core.entries import OutputEntry
from cukiln_core.replies import Failure
from cukiln_core.requests import Assembly, final_key, flat_json, from_flat_json

from . import ToyReason


class ToyRequest(NamedTuple):
    assembly: Assembly
    kernel: str  # only a label; every other field is in the key
    text: str
    route = "toy"
    flags = ()

    def to_json(self):
        return flat_json(self._asdict())

    @classmethod
    def from_json(cls, sent):
        return from_flat_json(cls, sent)


def run_toyc(program, text):
    with tempfile.TemporaryDirectory() as folder:
        ran = subprocess.run([program], input=text, cwd=folder, capture_output=True, text=True)
        if ran.returncode:
            raise Failure("toy", ran.stderr, ran.returncode)
        return {name: Path(folder, name).read_bytes() for name in ("object", "listing")}


class Toy(Compiler[ToyRequest]):
    stage, route, program = "toy", "toy", "toyc"
    request_type = ToyRequest
    schema = f"{__package__}.schema:ToyBody"
    long_fields = (("text", "source", "the text"),)
    search_variables = ("PATH",)
    name_in_misses = "toyc"
    reasons = ToyReason

    def find(self):
        return (found := shutil.which("toyc")) and Toolkit(found, [found])

    def prepare(self, toolkit):
        return Allowance([os.path.dirname(toolkit.program)], starts_programs=True)

    def run(self, toolkit, request, options):
        outputs = run_toyc(toolkit.program, request.text)
        return Output({"listing": outputs["listing"].decode()}, outputs["object"])

    def entry(self, request, output, seconds):
        outputs = {"object": output.content, "listing": output.details["listing"].encode()}
        return OutputEntry(final_key(request), request.assembly, [], "", seconds, outputs)


COMPILER = Toy()

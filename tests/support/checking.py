"""Builds a checked kernel in each of its variants, and runs them on the oracle."""

import contextlib
import functools
import subprocess
import tempfile
import textwrap
from pathlib import Path
from types import SimpleNamespace

import cuda.tile as ct
from cuda.tile.compilation import ScalarConstraint

import cukiln
from cukiln_compilers.checks.report import Findings
from cukiln_compilers.checks.search import Undecided
from cukiln_compilers.checks.verifying import verify
from cukiln_compilers.cutile.adapter.calls import KernelCall
from cukiln_compilers.cutile.adapter.frontend import loads_left_in_place, run_frontend
from tests.support import oracle
from tests.support.assemblers import REAL
from tests.support.kernels import HEADER, array, signature

# kernel(A, B, I, n, m): two matrices, an array of indices, and two integers.
SIGNATURE = signature(
    array(ndim=2), array(ndim=2), array(ct.int32), *[ScalarConstraint(ct.int32)] * 2
)
VARIANTS = {
    "launch": {"verified_at_launch": True},
    "device": {},
    "unhoisted": {"disable_hoisting": True},
    "forced": {"force_device_checks": True},
}


def source(body, decorator=""):
    """`touch(X, i, j)` stores to a 4 by 8 tile, and `at(i)` loads an index."""
    return (
        f"{HEADER}import cukiln\n"
        "def touch(X, i, j):\n    ct.store(X, (i, j), ct.zeros((4, 8), ct.float32))\n"
        f"{decorator}\n@ct.kernel\ndef kernel(A, B, I, n, m):\n"
        "    at = lambda i: ct.load(I, (i,), ())\n"
        + textwrap.indent(textwrap.dedent(body).strip("\n"), "    ")
        + "\n"
    )


def disassemble(bytecode):
    with tempfile.NamedTemporaryFile() as file:
        file.write(bytecode)
        file.flush()
        command = [Path(REAL).with_name("tileirdisasm"), file.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


class Builds:
    def __init__(self, kernel):
        self.kernel = kernel
        self.variant = functools.cache(self._build)

    def _build(self, name):
        call = KernelCall.of_kernel(self.kernel, SIGNATURE, "sm_90")
        if name in ("unchecked", "as written"):
            plain = type(call.function)(call.function.__code__, call.function.__globals__)
            call = KernelCall.of_kernel(ct.kernel(plain), SIGNATURE, "sm_90")
        else:
            call = call.checked(**VARIANTS[name])
        with loads_left_in_place() if name == "as written" else contextlib.nullcontext():
            return run_frontend(call, cukiln.Optimized(3, False), "13.5", keep_ir=True)

    def findings(self, name="launch"):
        return Findings.from_json(self.variant(name).findings[0], {})

    def outcome(self, name, arguments, grid):
        """One of "ran", "refused" at launch, "asserted" on the device, or "out of range"."""
        if name == "launch":
            shapes = [[len(a)] if isinstance(a, list) else a for a in arguments]
            given = [a if isinstance(a, int) else SimpleNamespace(shape=a) for a in shapes]
            try:
                verify("kernel", self.findings().plan, grid, dict(zip("ABInm", given, strict=True)))
            except cukiln.BoundsError:
                return "refused"
            except Undecided:
                name = "device"
        try:
            oracle.run(self.variant(name).stock_result.final_ir[0], arguments, grid)
        except oracle.Asserted:
            return "asserted"
        except oracle.OutOfRange:
            return "out of range"
        return "ran"

    def is_valid(self, A=(16, 32), B=(16, 32), I=(0, 1, 2, 3), n=2, m=2, grid=(2,)):  # noqa: E741
        """Whether the source as written stays in range. Asserts that every variant agrees."""
        arguments = [A, B, list(I), n, m]
        is_valid = self.outcome("as written", arguments, grid) == "ran"
        for name in VARIANTS:
            allowed = ["ran"] if is_valid else ["refused", "asserted"]
            outcome = self.outcome(name, arguments, grid)
            assert outcome in allowed, f"{name}: {outcome} for {arguments} on {grid}"
        return is_valid

import re
import subprocess
import sys

import numpy as np
import pytest

from cukiln import CompileOptions
from examples import EXAMPLES
from tests.support import programs
from tests.support.kernels import stock
from tests.support.service import CUKILN


@pytest.mark.parametrize("info", ["none", "line", "full"])
@pytest.mark.parametrize("name", EXAMPLES)
def test_each_example_takes_the_source_route_to_stocks_cubin(client, name, info):
    kernel, signature = EXAMPLES[name].kernel, EXAMPLES[name].signature()
    result = client.compile(kernel, signature, "sm_90", CompileOptions().debug_info(info))
    assert (result.route, result.cubin) == (
        "source",
        stock(kernel, signature, info, root=programs.ROOT),
    )


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_untouched_output_would_fail_its_reference(name):
    case = EXAMPLES[name].case()
    assert case.expected().shape == case.output.shape
    assert np.abs(case.expected() - case.output).max() > 100 * EXAMPLES[name].tolerance


@pytest.mark.quick
def test_a_newcomer_sees_a_miss_become_a_hit(online):
    names = "vector_add", "transpose"
    for name in names:  # other tests compile them too
        online.http.post("/v1/purges", json={"kernel": name}).raise_for_status()
    command = [*CUKILN, "run", "--", sys.executable, "-m", "examples", *names]
    environment = programs.environment(CUDA_VISIBLE_DEVICES="")
    first, second = (subprocess.run(command, env=environment, capture_output=True) for _ in "12")
    assert b"No GPU here, so the kernels are compiled" in first.stdout
    assert first.stderr.startswith(b"cuKiln: 2 kernels: 2 compiled\n")
    said = rb"cuKiln: 2 kernels: 2 local hit\n  cuTile  waited .* s\n  http\S+/#/runs/\w+\n"
    assert re.fullmatch(said, second.stderr)

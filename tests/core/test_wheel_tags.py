"""The tags here are those of the published wheels of Triton 3.6 and 3.9, and of tileiras."""

import pytest

from cukiln_core.wheel_tags import describe, suits

pytestmark = pytest.mark.quick

FOR_3_12 = ["cp312-cp312-manylinux_2_27_x86_64", "cp312-cp312-manylinux_2_28_x86_64"]
FROM_3_12 = ["cp312-abi3-manylinux_2_27_x86_64", "cp312-abi3-manylinux_2_28_x86_64"]
ANY_PYTHON = ["py3-none-manylinux2010_x86_64", "py3-none-manylinux_2_12_x86_64"]
WORKERS = {
    "3.11": "cp311-cp311-linux_x86_64",
    "3.12": "cp312-cp312-linux_x86_64",
    "3.14": "cp314-cp314-linux_x86_64",
    "3.14t": "cp314-cp314t-linux_x86_64",
    "arm": "cp312-cp312-linux_aarch64",
}


@pytest.mark.parametrize(
    ("tags", "suited", "words"),
    [
        (FOR_3_12, "3.12", "Python 3.12 on x86_64"),
        (FROM_3_12, "3.12 3.14", "Python 3.12 or later on x86_64"),
        (ANY_PYTHON, "3.11 3.12 3.14 3.14t", "any Python on x86_64"),
        (["cp314-cp314t-manylinux_2_28_x86_64"], "3.14t", "free-threaded Python 3.14 on x86_64"),
        (["py2.py3-none-any"], " ".join(WORKERS), "any Python"),
        ([], " ".join(WORKERS), ""),
    ],
)
def test_a_wheel_suits_the_workers_that_could_load_it(tags, suited, words):
    assert [name for name, worker in WORKERS.items() if suits(tags, worker)] == suited.split()
    assert describe(tags) == words

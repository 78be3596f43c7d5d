import pytest

from examples.device import has_gpu


@pytest.fixture(autouse=True, scope="session")
def _needs_a_gpu():
    if not has_gpu():
        pytest.skip("no GPU")

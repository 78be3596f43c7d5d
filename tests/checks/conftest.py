import pytest

from tests.support.checking import Builds, source


@pytest.fixture
def build(write):
    return lambda body, decorator="": Builds(write(source(body, decorator)).kernel)

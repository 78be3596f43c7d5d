"""What prewarming is told if it asks a client's stage for another target."""

import pytest

from cukiln_compilers.all_compilers import BY_FOLDER
from cukiln_core.errors import ConfigurationError

pytestmark = pytest.mark.quick


@pytest.mark.parametrize(
    ("compiler", "why"),
    [
        (BY_FOLDER["triton"].client_frontend, "only a request by the source route"),
        (BY_FOLDER["cc"], "has its own compiler and flags"),
        (BY_FOLDER["inductor"], "only the program can run torch.compile"),
        (BY_FOLDER["helion"], "only the program can run Helion's tuner"),
    ],
)
def test_each_refuses_with_its_own_reason(compiler, why):
    with pytest.raises(ConfigurationError, match=why):
        compiler.with_target(None, "sm_90")

"""Plain cuTile programs that know nothing of cuKiln. Tests and benchmarks use them too."""

from examples import attention, elementwise, experts, matmul, normalization
from examples.example import Example

EXAMPLES: dict[str, Example] = {
    example.name: example
    for module in (elementwise, normalization, matmul, attention, experts)
    for example in module.EXAMPLES
}

"""One kernel with its inputs and a NumPy reference, launched on a GPU or only compiled."""

import io
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import cuda.tile as ct
import numpy as np
from cuda.tile import compilation
from numpy.typing import NDArray

from examples.device import DeviceArray

Array = NDArray[Any]
_ALIGNMENT_BYTES = 16


@dataclass(frozen=True)
class Case:
    grid: tuple[int, ...]
    arguments: tuple[Any, ...]
    output: Array  # the argument that the kernel fills
    expected: Callable[[], Array]


@dataclass(frozen=True)
class Example:
    name: str
    kernel: Any
    make_case: Callable[[np.random.Generator], Case]
    tolerance: float = 1e-4

    def case(self) -> Case:
        return self.make_case(np.random.default_rng(0))

    def launch(self, launcher: Callable[..., None] = ct.launch) -> None:
        """Runs on the GPU, and raises AssertionError unless the result matches the reference."""
        case = self.case()
        copies = {id(a): DeviceArray(a) for a in case.arguments if isinstance(a, np.ndarray)}
        launcher(0, case.grid, self.kernel, tuple(copies.get(id(a), a) for a in case.arguments))
        result = copies[id(case.output)].to_numpy()
        np.testing.assert_allclose(result, case.expected(), self.tolerance, self.tolerance)

    def signature(self) -> Any:
        """What a launch would compile for. Integers are constants, and floats are scalars."""
        parameters = [_constraint(argument) for argument in self.case().arguments]
        return compilation.KernelSignature(
            parameters, compilation.CallingConvention.cutile_python_v1()
        )

    def export(self, target: str) -> bytes:
        cubin = io.BytesIO()
        compilation.export_kernel(
            self.kernel, [self.signature()], cubin, gpu_code=target, output_format="cubin"
        )
        return cubin.getvalue()


def normal(random: np.random.Generator, *shape: int, dtype: Any = np.float32) -> Array:
    values: Array = random.standard_normal(shape, dtype=np.float32).astype(dtype)
    return values


def _constraint(argument: Any) -> Any:
    if isinstance(argument, float):
        return compilation.ScalarConstraint(ct.float32)
    if not isinstance(argument, np.ndarray):
        return argument
    aligned = _ALIGNMENT_BYTES // argument.itemsize
    strides = [stride // argument.itemsize for stride in argument.strides]
    return compilation.ArrayConstraint(
        getattr(ct, argument.dtype.name),
        argument.ndim,
        index_dtype=ct.int32,
        stride_lower_bound_incl=0,
        alias_groups=(),
        may_alias_internally=False,
        stride_constant=[1 if stride == 1 else None for stride in strides],
        stride_divisible_by=[1 if stride % aligned else aligned for stride in strides],
        shape_divisible_by=[1 if extent % 16 else 16 for extent in argument.shape],
        base_addr_divisible_by=_ALIGNMENT_BYTES,
    )

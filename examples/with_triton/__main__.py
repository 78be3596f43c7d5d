"""Runs the Triton examples on the GPU and checks their results. With no GPU, compiles them."""

import importlib
import time

import triton
from triton.backends.compiler import GPUTarget

from examples.device import has_gpu
from examples.with_triton import matmul, softmax


def main() -> None:
    torch = importlib.import_module("torch") if has_gpu() else None
    if not torch:
        print("No GPU here, so the kernels are compiled for sm_90 and not run.")
    for name, example in {"softmax": softmax, "matmul": matmul}.items():
        started = time.perf_counter()
        if torch:
            torch.testing.assert_close(*example.run(torch), rtol=1e-2, atol=1e-2)
        else:
            for constants in example.CONSTANTS:
                source = triton.compiler.ASTSource(example.kernel, example.SIGNATURE, constants)
                triton.compile(source, GPUTarget("cuda", 90, 32))
        result = "matches its reference" if torch else "compiled"
        print(f"{name:<20} {result} {time.perf_counter() - started:7.3f} s", flush=True)


if __name__ == "__main__":
    main()

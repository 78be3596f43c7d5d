"""What the programs of the tests of torch.compile share. Only their own processes can import it."""

import json
import os
import sys
import time
from pathlib import Path

import torch
from torch._dynamo.utils import counters
from torch._inductor import config

aten = torch.ops.aten
N = int(os.environ.get("N", 2))  # comes from outside the source, so no hash of that would help
X = torch.ones(4)

torch.manual_seed(0)
torch.compiler.config.cache_key_tag = os.environ["CUKILN_JOB"]  # so no test has another's graphs
if "TORCHINDUCTOR_REDIS_URL" in os.environ:
    config.fx_graph_remote_cache = torch._functorch.config.enable_remote_autograd_cache = True


def say(*values):
    plain = [each.tolist() if isinstance(each, torch.Tensor) else each for each in values]
    print("said", json.dumps(plain[0] if len(plain) == 1 else plain), flush=True)


def say_first(function, x=X):
    say(torch.compile(function, fullgraph=True)(x)[0].item())


def say_gradient(function):
    torch.compile(function, fullgraph=True)(x := X.clone().requires_grad_()).sum().backward()
    say(x.grad[0].item())


def compiles():
    """Gives the number of graphs for which Inductor has generated code."""
    return counters["inductor"]["fxgraph_cache_miss"]


def timings():
    """Gives the number of times that Inductor has timed a kernel, if no graph was a hit."""
    return sum(n for name, n in counters["inductor"].items() if name.startswith("benchmarking."))


def has_cuda_graphs():
    from torch._inductor.cudagraph_trees import get_manager

    return bool(get_manager(0, create_if_none_exists=False))


def scale_sines(graph):
    for node in graph.find_nodes(op="call_function", target=aten.sin.default):
        node.target, node.args = aten.mul.Tensor, (node.args[0], N)


def stop_while_compiling(marker):
    """Holds a compile up, without the patch that would keep its graph from being shared."""

    def on_event(frame, event, _):
        if frame.f_code.co_name == "fx_codegen_and_compile":
            sys.settrace(None)
            Path(marker).write_text(str(os.getpid()))
            while Path(marker).exists():
                time.sleep(0.05)

    sys.settrace(on_event)


def load_kernel(device_index, more=""):
    """Loads a kernel as Inductor writes it for a GPU, with two configs and a function to call."""
    from torch._inductor.codecache import PyCodeCache
    from torch._inductor.runtime import triton_helpers

    triton_helpers.set_driver_to_gpu = lambda: None
    return PyCodeCache.load(_KERNEL.format(device_index, os.environ["CUKILN_JOB"], more)).fill


_KERNEL = """
import triton, triton.language as tl
from torch._inductor.runtime import triton_heuristics
from torch._inductor.runtime.hints import DeviceProperties
device = DeviceProperties(type='cuda', index={}, multi_processor_count=132, cc=90, major=9,
    regs_per_multiprocessor=65536, max_threads_per_multi_processor=2048, warp_size=32)

@triton.jit
def add(a, b):
    return a + b

@triton_heuristics.pointwise(size_hints={{"x": 4096}}, filename=__file__,
    triton_meta={{"signature": {{"out": "*fp32", "xnumel": "i32", "XBLOCK": "constexpr"}},
        "device": device, "constants": {{}}, "configs": [{{}}]}},
    inductor_meta={{"grid_type": "Grid1D", "kernel_name": "fill", "backend_hash": {!r}, {}}})
@triton.jit
def fill(out, xnumel, XBLOCK: tl.constexpr):
    at = tl.program_id(0) * XBLOCK + tl.arange(0, XBLOCK)
    tl.store(out + at, tl.associative_scan(tl.load(out + at), 0, add), at < xnumel)
"""

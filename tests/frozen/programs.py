"""Programs that use the kernels of a release's folder, which is their working directory."""

CUTILE_SWEEP = """
import json, runpy

class Array:
    __cuda_array_interface__ = dict(
        version=3, shape=(1024,), strides=(4,), typestr="<f4", data=(4096, False)
    )

print("said", json.dumps(runpy.run_path("tuned_cutile.py")["best_size"](Array())))
"""
TRITON_SWEEP = """
from tests.support.with_triton import *

use_mock_gpu([])
kernel = load(os.path.abspath("tuned_triton.py"))
kernel[(1,)](Tensor([]), 5)
say(kernel.best_config.num_warps)
"""
BUILD = "gcc -MD -c large.c -o large.o"
WITH_INCLUDES = """#include <vector_types.h>
#include "value.h"
__global__ void kernel(int2* x) { x->y = VALUE; }
"""

"""Each way in which a graph can go stale, beside PyTorch's own Redis cache.

Every program says N, which a second machine changes from 2 to 3.
"""

import re

import pytest

from cukiln_compilers.inductor import InductorReason as Why
from tests.support import releases

# Its own keys miss more, and it caches no graph after a pass over the joint graph.
IS_OLDEST = releases.PYTORCH.startswith("2.11.")
CUSTOM_OP = """
@torch.library.custom_op("own::op", mutates_args=())
def op(x: torch.Tensor) -> torch.Tensor:
    return x.clone()
op.register_fake(torch.empty_like)
"""
PASS = """
class Scale(torch._inductor.custom_graph_pass.CustomGraphPass):
    __call__ = staticmethod(scale_sines)
    def uuid(self):
        return "never updated"
"""
LOWER = """
from torch._inductor import lowering
def lower(x):
    return lowering.mul(x, N)
"""
SUBCLASS = """
class Scaled(torch.Tensor):
    def __new__(cls, inner):
        return cls._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)
    def __init__(self, inner):
        self.inner = inner
    def __repr__(self):
        return "Scaled"
    def __tensor_flatten__(self):
        return ["inner"], None
    @staticmethod
    def __tensor_unflatten__(parts, *_):
        return Scaled(parts["inner"])
    def _stable_hash_for_caching(self):
        return "never updated"
    @classmethod
    def __torch_dispatch__(cls, op, types, given, named=None):
        inner = given[0].inner
        return inner * N if op is aten.sin.default else Scaled(op(inner, *given[1:], **named))
say_first(torch.sin, Scaled(X))
"""

# The program, the reason why its trace is not shared, whether its graphs are, and whether PyTorch's
# own cache gives the right answer.
CASES = {
    "a custom op's backward": (
        CUSTOM_OP + "op.register_autograd(lambda _, grad: grad * N)\nsay_gradient(lambda x: op(x))",
        *(Why.CUSTOM_OP, True, False),
    ),
    "a custom op's fake kernel": (
        """
@torch.library.custom_op("own::op", mutates_args=())
def op(x: torch.Tensor) -> torch.Tensor:
    return torch.ones(N)
op.register_fake(lambda x: x.new_empty(N))
say_first(lambda x: op(x).sum(0, keepdim=True))
""",
        *(Why.CUSTOM_OP, True, False),
    ),
    "a custom op that is made of others": (
        """
library = torch.library.Library("own", "DEF")
library.define("op(Tensor x) -> Tensor")
library.impl("op", lambda x: x * N, "CompositeImplicitAutograd")
say_first(lambda x: torch.ops.own.op(x))
""",
        *(Why.CUSTOM_OP, True, False),
    ),
    "a tensor subclass": (SUBCLASS, Why.TENSOR_SUBCLASS, True, False),
    "allow_in_graph": (
        """
@torch.compiler.allow_in_graph
def scale(x):
    return x * N
config.unsafe_marked_cacheable_functions = {"__main__.scale": "never updated"}
say_first(lambda x: scale(x))
""",
        *(Why.OWN_FUNCTION, True, False),
    ),
    "another kernel for one of PyTorch's ops": (
        """
library = torch.library.Library("aten", "IMPL")
library.impl("sin", lambda x: x * N, "AutogradCPU")
say_first(torch.sin)
""",
        *(Why.EXTENDED, True, False),
    ),
    "a pass over the joint graph": (
        PASS + "config.joint_custom_post_pass = Scale()\nsay_first(torch.sin)",
        *(Why.EXTENDED, not IS_OLDEST, False),
    ),
    "a compiler in Inductor's place": (
        """
from torch._inductor.compile_fx import compile_fx, compile_fx_inner
def inner(graph, *given, **named):
    scale_sines(graph.graph)
    graph.recompile()
    return compile_fx_inner(graph, *given, **named)
backend = lambda graph, inputs: compile_fx(graph, inputs, inner_compile=inner)
say(torch.compile(torch.sin, backend=backend)(X)[0].item())
""",
        *(Why.EXTENDED, True, False),
    ),
    "a decomposition": (
        """
torch._inductor.decomposition.register_decomposition([aten.sin.default])(lambda x: x * N)
say_first(torch.sin)
""",
        *(Why.EXTENDED, False, False),
    ),
    "a lowering": (
        LOWER + "lowering.register_lowering(aten.sin.default)(lower)\nsay_first(torch.sin)",
        *(Why.EXTENDED, False, False),
    ),
    "a custom op's lowering": (
        CUSTOM_OP
        + LOWER
        + "lowering.register_lowering(torch.ops.own.op)(lower)\nsay_first(lambda x: op(x))",
        *(Why.CUSTOM_OP, False, False),
    ),
    "a pass after autograd": (
        PASS + "config.post_grad_custom_post_pass = Scale()\nsay_first(torch.sin)",
        *(Why.EXTENDED, False, False),
    ),
    "a pattern": (
        """
from torch._inductor import pattern_matcher as patterns
from torch._inductor.fx_passes.post_grad import pass_patterns
sine = patterns.CallFunction(aten.sin.default, patterns.Arg())
@patterns.register_graph_pattern(sine, pass_dict=pass_patterns[0])
def scale(match, x):
    scale_sines(match.graph)
say_first(torch.sin)
""",
        *(Why.EXTENDED, False, False),
    ),
    "a patched method": (
        """
import functools
from torch._inductor.codegen.cpp import CppOverrides
scale = functools.wraps(CppOverrides.sin)(lambda x: f"{x} * {N}")
CppOverrides.sin = staticmethod(scale)
say_first(torch.sin)
""",
        *(Why.PATCHED, False, False),
    ),
    # These are in the key, so both levels are shared.
    "one of PyTorch's lowerings for another op": (
        """
from torch._inductor.lowering import lowerings
lowerings[aten.sin.default] = lowerings[aten.floor.default if N == 2 else aten.ceil.default]
say_first(torch.sin, X * 2.5)
""",
        *(None, True, False),
    ),
    "the default dtype": (
        """
torch.set_default_dtype(torch.float32 if N == 2 else torch.float64)
say(torch.compile(lambda x: x * 1.5)(torch.arange(4)).element_size().bit_length() - 1)
""",
        *(None, True, not IS_OLDEST),
    ),
    "the dtype of autocast": (
        """
with torch.autocast("cpu", torch.bfloat16 if N == 2 else torch.float16):
    product = torch.compile(lambda x: x @ x)(torch.ones(2, 2))
say(2 if product.dtype == torch.bfloat16 else 3)
""",
        *(None, True, not IS_OLDEST),
    ),
}

RETAINING = """
x, weight = torch.ones(2, 2, requires_grad=True), torch.ones(2, 2)
loss = torch.compile(lambda x: (first(x) @ weight).sin().sum())(x)
say(*(torch.autograd.grad(loss, x, retain_graph=N == 3)[0] for _ in range(N - 1)))
"""
# Programs whose two machines have the same Dynamo graph, and whether the second has only hits.
USES = {
    "a retained graph": ("first = torch.abs" + RETAINING, True),
    "a retained graph whose trace is not shared": (
        CUSTOM_OP + "op.register_autograd(lambda _, grad: grad)\nfirst = op" + RETAINING,
        False,
    ),
    "other settings for the backward pass": (
        """
loss = torch.compile(lambda x: (x @ x).sin().sum())(x := torch.randn(3, 3, requires_grad=True))
with torch.autocast("cpu", enabled=N == 2):
    loss.backward()
say(x.grad)
""",
        False,
    ),
    "inputs that overlap": (
        """
add = torch.compile(lambda a, b: (a.mul_(5), b.sum())[1], dynamic=True)
x = torch.arange(12.0)
say(add(x[2:6], x[6:10]), add(x[2:6], x[4:8]), x)
""",
        False,
    ),
    "an input at another offset": (
        """
x = torch.arange(9.0)[N : N + 4]
say(torch.compile(lambda x: x.as_strided((2,), (1,), 5) + 1)(x))
""",
        False,
    ),
    "denormal numbers": (
        """
torch.set_flush_denormal(N == 2)
say(torch.compile(lambda x: x + torch.full((4,), 1e-30) * 1e-10 * 1e30)(X * 0))
""",
        False,
    ),
    "a graph module that was unpickled": (
        """
import pickle
pickle.loads(pickle.dumps(torch.fx.symbolic_trace(torch.nn.ReLU())))
say_first(torch.sin)
""",
        True,
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_an_edit_is_obeyed(torch, redis_url, case):
    program, reason, shares_graphs, is_peer_right = CASES[case]
    first, second = (torch.run(program, N=n) for n in (2, 3))
    assert (first.said, second.said) == ([2], [3])
    assert (reason in first.reasons) if reason else not first.reasons
    assert ("compiled" in first.outcomes) == shares_graphs

    assert torch.stock(program, N=2, TORCHINDUCTOR_REDIS_URL=redis_url) == [2]
    torch.forget_graphs()
    assert (torch.stock(program, N=3, TORCHINDUCTOR_REDIS_URL=redis_url) == [3]) == is_peer_right


@pytest.mark.parametrize("case", USES)
def test_another_use_of_the_same_graph_gets_stocks_result(torch, case):
    program, is_a_hit = USES[case]
    torch.run(program, N=2)
    second = torch.run(program, N=3)
    assert second.said == torch.stock(program, N=3) != []
    assert ([*second.outcomes] == ["hit"]) == is_a_hit


def test_a_graph_with_a_custom_op_is_a_hit_though_its_trace_is_not(torch):
    program = CASES["a custom op's backward"][0]
    torch.run(program)
    again = torch.run(program + "\nsay(compiles())")
    assert (again.said, again.outcomes) == ([2, 0], {"hit": 2, "fallback": 1})


def test_a_stale_graph_in_pytorchs_own_local_cache_is_neither_read_nor_replaced(torch):
    program = CASES["a custom op's backward"][0]
    assert torch.stock(program, N=2) == [2]
    assert torch.run(program, N=3).said == [3]
    assert torch.stock(program, N=3) == [2]


def test_only_a_change_that_could_reach_a_graph_keeps_it_from_being_shared(torch):
    program = """
        import contextlib, functools, unittest.mock as mock
        from torch._inductor import choices, ir, lowering, scheduler
        from torch._inductor.fx_passes import post_grad
        from torch._inductor.runtime import hints
        from cukiln_compilers.inductor.extensions import find_extensions
        from cukiln_compilers.inductor.patches import Patches

        def own(*_): pass
        class Choices(choices.InductorChoices): pass
        exec("def own_text(): pass", vars(post_grad), edited := {})
        registered = torch.library.custom_op("own::op", mutates_args=(), schema="() -> ()")(own)
        unrelated, meta = torch.ops.own.op.default, torch._C.DispatchKey.Meta

        @contextlib.contextmanager
        def with_code(function):
            stock, function.__code__ = function.__code__, own.__code__
            yield
            function.__code__ = stock

        changes = {
            "nothing": contextlib.nullcontext(),
            "load": mock.patch.object(torch, "load", own),
            "repr": mock.patch.object(torch.Tensor, "__repr__", own),
            "another op's lowering": mock.patch.dict(lowering.lowerings, {unrelated: own}),
            "functional": mock.patch.object(torch.nn.functional, "gelu", own),
            "partitioner": mock.patch.object(torch._functorch.partitioners, "_size_of", own),
            "pre-grad pass": config.patch(pre_grad_custom_pass=own),
            "function": mock.patch.object(torch, "cat", own),
            "mock": mock.patch.object(scheduler.Scheduler, "can_fuse"),
            "cached": mock.patch.object(ir, "is_triton", functools.cache(own)),
            "text": mock.patch.object(post_grad, "remove_noop_ops", edited["own_text"]),
            "code": with_code(post_grad.remove_noop_ops),
            "swap": mock.patch.object(post_grad, "remove_noop_ops", post_grad.view_to_reshape),
            "partial": mock.patch.object(ir, "is_cpu", functools.partial(ir.is_cpu)),
            "another op": mock.patch.object(torch.Tensor, "ceil", torch.Tensor.floor),
            "partial op": mock.patch.object(torch, "sin", functools.partial(torch.cos)),
            "constant": mock.patch.object(hints, "TRITON_MAX_RSPLIT", 1),
            "kernel": mock.patch.dict(aten.sin.default.py_kernels, {meta: own}),
            "choices": torch._inductor.virtualized.V.set_choices_handler,
            "fusion pass": config.patch(_post_fusion_custom_pass=own),
        }
        patches, found = Patches(time.time()), {}
        for name, change in changes.items():
            with change(Choices()) if name == "choices" else change:
                changed = [*patches.find(), *find_extensions()]
            found[name] = {each.affects_graphs for each in changed}
        say({name: max(levels, default=None) for name, levels in found.items()})
    """
    [found] = torch.stock(program)
    harmless = dict.fromkeys(["nothing", "load", "repr", "another op's lowering"])
    only_traces = dict.fromkeys(["functional", "partitioner", "pre-grad pass"], False)
    assert found == dict.fromkeys(found, True) | harmless | only_traces


def test_the_key_of_a_graph_holds_all_that_its_own_triton_kernel_reads(torch):
    """Only a GPU can run such a graph, so tests/gpu has the rest of this."""
    program = """
        import types, triton, triton.language as tl
        from torch._higher_order_ops import triton_kernel_wrap as wrap
        from torch._inductor.codegen.wrapper import (
            user_defined_triton_kernel_transitive_closure_source_code as pytorchs_key,
        )
        from cukiln_compilers.inductor.nodes import Nodes
        from cukiln._boundary import Boundary
        from cukiln._settings import read_settings

        settings = types.ModuleType("settings")
        settings.SCALE = tl.constexpr(1)

        @triton.jit
        def kernel(x):
            tl.store(x, settings.SCALE)

        graph = torch.fx.Graph()
        index = wrap.kernel_side_table.add_kernel(kernel)
        graph.call_function(wrap.triton_kernel_wrapper_mutation, (), {"kernel_idx": index})
        graph.output(())
        nodes, memo = Nodes(torch.fx.GraphModule({}, graph), ()), Boundary(read_settings()).memo
        for scale in (2, 3, 2):
            settings.SCALE = tl.constexpr(scale)
            say(nodes.facts_of_a_graph(memo)["own Triton kernels"], pytorchs_key(kernel))
    """
    ours, pytorchs = zip(*torch.run(program).said, strict=True)
    assert ours[0] == ours[2] != ours[1] and len(set(pytorchs)) == 1


def test_why_names_the_fact_that_pytorchs_key_leaves_out(torch):
    program = "torch.set_num_threads(N + 100)\nsay_first(lambda x: x * 2)"
    torch.run(program, N=2)
    misses = torch.run(program, N=3).summary["misses"]
    assert misses and all(re.search("missed: threads 102 → 103", line) for line in misses)


def test_a_cpu_with_other_vector_instructions_does_not_get_the_graph(torch):
    program = "say_first(lambda x: x * 2)\nsay(compiles())"
    torch.run(program)
    other = torch.run(program, is_forked=False, ATEN_CPU_CAPABILITY="avx2")
    assert other.said == [2, 1] and "CPU changed" in other.summary["misses"][0]

"""Reads the nodes of a graph, for what PyTorch's key of it leaves out."""

import re
from collections.abc import Iterator
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._pytree import tree_leaves

from cukiln_compilers.files import Memo
from cukiln_compilers.inductor import InductorReason
from cukiln_compilers.inductor.entries import digest
from cukiln_compilers.inductor.extensions import has_own_lowering
from cukiln_compilers.inductor.foreign import (
    COLLECTIVE_OPS,
    OPS,
    foreign_code,
    is_custom_op,
    is_own_class,
    namespace_of,
)
from cukiln_core.errors import CannotCache

_READS_AN_OFFSET = re.compile("as_strided|storage_offset")
_PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter, FakeTensor)
_TRITON_KERNELS = frozenset({"triton_kernel_wrapper_functional", "triton_kernel_wrapper_mutation"})
# All that these higher-order ops run is in their arguments and subgraphs. Others have side tables.
_SELF_CONTAINED = frozenset(
    {
        *("associative_scan", "cond", "map_impl", "scan", "while_loop", "while_loop_stack_output"),
        *("autograd_function_apply", "invoke_subgraph", "tag_activation_checkpoint", "wrap"),
        *("flex_attention", "flex_attention_backward", "out_dtype", "with_effects"),
        *("auto_functionalized", "auto_functionalized_v2", "control_deps"),
        *("graphsafe_run_with_rng_state", "run_and_save_rng_state", "run_with_rng_state"),
        *("wrap_with_autocast", "wrap_with_set_grad_enabled"),
    }
)


class Nodes:
    """The nodes of a graph and of its subgraphs."""

    def __init__(self, graph: Any, inputs: Any) -> None:
        self._modules = [each for each in graph.modules() if isinstance(each, torch.fx.GraphModule)]
        self._nodes = [node for module in self._modules for node in module.graph.nodes]
        self._input_tensors = [each for each in inputs if isinstance(each, torch.Tensor)]
        values = [node.meta.get("val", node.meta.get("example_value")) for node in self._nodes]
        self._values = tree_leaves([[*inputs], values])
        self._tensors = [each for each in self._values if isinstance(each, torch.Tensor)]
        self.devices = {each.device for each in self._tensors}

    @property
    def needs_cpu_kernels(self) -> bool:
        """Says whether it has a tensor on the CPU that is no scalar.

        A graph for a GPU may hold scalars on the CPU, whose code is the same everywhere.
        """
        return any(each.device.type == "cpu" and each.dim() for each in self._tensors)

    @property
    def has_collectives(self) -> bool:
        ops = (each for node in self._nodes for each in _callees_of(node) if isinstance(each, OPS))
        return any(namespace_of(op) in COLLECTIVE_OPS for op in ops)

    @property
    def has_own_kernels(self) -> bool:
        return any(_name_of_higher_order(node.target) in _TRITON_KERNELS for node in self._nodes)

    @property
    def has_aliased_inputs(self) -> bool:
        return len({*self._first_aliases()}) < len(self._input_tensors)

    def facts_of_a_trace(self) -> dict[str, str]:
        """Raises CannotCache if tracing Dynamo's graph would run any of the program's code."""
        for value in self._values:
            is_tensor = isinstance(value, torch.Tensor)
            if is_tensor and type(value) not in _PLAIN_TENSORS:
                raise CannotCache(InductorReason.TENSOR_SUBCLASS, type(value).__qualname__)
            if not is_own_class(type(value)) or hasattr(value, "real_obj"):
                raise CannotCache(InductorReason.OWN_FUNCTION, type(value).__qualname__)
        if any(module.meta.get("_checkpoint_context_fn") for module in self._modules):
            raise CannotCache(InductorReason.OWN_FUNCTION, "the policy of a checkpoint")
        if self.has_own_kernels:
            raise CannotCache(InductorReason.OWN_KERNEL, "tracing runs Triton's frontend")
        for node in self._nodes:
            # PyTorch's key of a trace has the shapes of such tensors, and not their values.
            if node.op == "call_module" or (node.op == "get_attr" and not _is_subgraph(node)):
                raise CannotCache(InductorReason.CONSTANT, str(node.target))
            if op := next(filter(is_custom_op, _callees_of(node)), None):
                raise CannotCache(InductorReason.CUSTOM_OP, str(op))
            _require_own_code(node)
        views = [(each.is_leaf, each._is_view()) for each in self._input_tensors]
        return {
            "annotations": self._annotations(),
            "aliasing of inputs": digest(self._first_aliases(), views),
            "offsets of inputs": digest(self._offsets()),
        }

    def facts_of_a_graph(self, memo: Memo) -> dict[str, str]:
        """Raises CannotCache if Inductor would run code of the program's that no key can hold."""
        custom_ops, kernels = list[object](), list[object]()
        for node in self._nodes:
            if _name_of_higher_order(node.target) in _TRITON_KERNELS:
                kernels.append(_describe_kernel(node, memo))
                continue
            _require_own_code(node)
            custom_ops += (_describe_call(op, node) for op in _callees_of(node) if is_custom_op(op))
        described = {"custom ops": custom_ops, "own Triton kernels": kernels}
        if any(_READS_AN_OFFSET.search(str(node.target)) for node in self._nodes):
            described["offsets of inputs"] = [*self._offsets()]
        facts = {name: digest(lines) for name, lines in described.items() if lines}
        return facts | {"annotations": self._annotations()}

    def _annotations(self) -> str:
        notes = ((at, node.meta.get("custom")) for at, node in enumerate(self._nodes))
        return digest([each for each in notes if each[1]])

    def _first_aliases(self) -> list[int]:
        """Gives, for each input, the position of the first that has its storage."""
        tensors, first_users = self._input_tensors, dict[int, int]()
        storages = (each.untyped_storage()._cdata if _is_dense(each) else 0 for each in tensors)
        return [first_users.setdefault(storage, at) for at, storage in enumerate(storages)]

    def _offsets(self) -> list[str]:
        return [str(each.storage_offset()) for each in self._input_tensors if _is_dense(each)]


def _callees_of(node: Any) -> Iterator[Any]:
    """Yields all that a node may call. A higher-order op is given the op that it calls."""
    if node.op == "call_function":
        yield node.target
    if node.op in ("call_function", "call_method"):
        yield from filter(callable, tree_leaves([node.args, dict(node.kwargs)]))


def _require_own_code(node: Any) -> None:
    for callee in _callees_of(node):
        name = _name_of_higher_order(callee)
        if code := foreign_code(callee) or (name not in _SELF_CONTAINED and name):
            raise CannotCache(InductorReason.OWN_FUNCTION, code)


def _describe_call(op: Any, node: Any) -> tuple[Any, ...]:
    """Describes the call of a custom op by its schema and its results' layouts.

    Inductor takes the layouts of a custom op's results from the op's fake kernel.

    It gives that the very strides that the trace did, so the trace's results stand for them.
    """
    if not isinstance(op, torch._ops.OpOverload) or has_own_lowering(op) or "val" not in node.meta:
        raise CannotCache(InductorReason.EXTENDED, f"how {op} is lowered")
    results = [
        (each.shape, each.stride(), each.storage_offset(), each.dtype, each.device)
        if isinstance(each, torch.Tensor) and _is_dense(each)
        else str(each)
        for each in tree_leaves(node.meta["val"])
    ]
    return str(op._schema), sorted(map(str, op.tags)), results


def _describe_kernel(node: Any, memo: Memo) -> str:
    from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table

    from cukiln_compilers.triton.graphs import describe_kernel

    try:
        return describe_kernel(kernel_side_table.get_kernel(node.kwargs["kernel_idx"]), memo)
    except CannotCache as obstacle:
        raise CannotCache(InductorReason.OWN_KERNEL, obstacle.detail) from None


def _name_of_higher_order(target: Any) -> str:
    return str(target.name()) if isinstance(target, torch._ops.HigherOrderOperator) else ""


def _is_subgraph(node: Any) -> bool:
    held = torch.fx.graph_module._get_attr(node.graph.owning_module, node.target)
    return isinstance(held, torch.fx.GraphModule)


def _is_dense(tensor: Any) -> bool:
    return bool(tensor.layout == torch.strided)

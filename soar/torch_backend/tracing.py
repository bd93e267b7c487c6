"""Traces one of Dynamo's graphs again, into the ATen ops that lowering knows. It refuses where that could be wrong."""

import operator
from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch import Tensor, fx
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import GlobalStateSource
from torch._guards import Guard
from torch._subclasses import FakeTensor
from torch.autograd import forward_ad, grad_mode
from torch.fx.experimental.proxy_tensor import get_proxy_mode, make_fx
from torch.fx.experimental.symbolic_shapes import free_symbols
from torch.utils._pytree import tree_leaves

from soar.frontend.views import Unsupported

INFERENCE_BLOCK = grad_mode._enter_inference_mode, grad_mode._exit_inference_mode
# The calls that give no value, and that a trace either keeps or can do without.
STATEMENTS = (
    *(operator.setitem, torch._C._set_grad_enabled, torch._C._log_api_usage_once),
    *(torch.amp._enter_autocast, torch.amp._exit_autocast, *INFERENCE_BLOCK),
)


def trace(module: fx.GraphModule) -> fx.GraphModule:
    """Returns the same computation with the same symbolic sizes. Ops such as linear and layer_norm stay whole."""
    install_guard(Guard(GlobalStateSource(), GuardBuilder.DUAL_LEVEL))  # or a later call's tangents would be lost
    for node in module.graph.nodes:
        _check(node)
    examples = [node.meta["example_value"] for node in module.graph.find_nodes(op="placeholder")]
    if not (fakes := [each for each in examples if isinstance(each, FakeTensor)]):
        raise Unsupported("takes no tensor")
    if forward_ad._current_level >= 0:
        raise Unsupported("is under forward-mode differentiation")
    decompositions = {torch.ops.aten.dropout.default: _skip_idle_dropout}
    retrace = make_fx(lambda *values: _Retracer(module).run(*values), decompositions, pre_dispatch=True)
    try:
        with fakes[0].fake_mode, fx.traceback.preserve_node_meta():
            traced = retrace(*examples)
    except Exception as error:  # whatever torch raises for the user's ops
        summary = str(error).partition("\n")[0]
        raise Unsupported(f"cannot be traced again ({summary})") from error
    if any(isinstance(getattr(traced, node.target), FakeTensor) for node in traced.graph.find_nodes(op="get_attr")):
        raise Unsupported("makes a tensor in a way that cannot be traced, as `.data` does")
    return traced


def _skip_idle_dropout(x: Tensor, p: float, train: bool) -> Any:
    """Returns the input itself if nothing is dropped, as eager torch does. Fake tensors would show a copy."""
    return NotImplemented if train and p else x


def _check(node: fx.Node) -> None:
    if node.op == "output" or node.target in STATEMENTS:
        return
    if node.op in ("get_attr", "call_module") or "example_value" not in node.meta:
        raise Unsupported(f"holds {node.name}, which is no plain op on tensors")
    for tensor in _tensors(node.meta["example_value"]):
        if not isinstance(tensor, FakeTensor) or tensor.layout != torch.strided:
            raise Unsupported(f"holds {node.name}, which is no plain dense tensor")
        if tensor.grad_fn is not None and node.op != "placeholder":
            raise Unsupported("needs gradients. For inference, call it under torch.no_grad() or torch.inference_mode()")


def _tensors(value: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


class _Retracer(fx.Interpreter):
    """Runs Dynamo's graph, and checks each result's dtype. The tracer records an autocast block without entering it."""

    def call_function(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if target in INFERENCE_BLOCK:  # the tracer would not see it
            return get_proxy_mode().tracer.create_node("call_function", target, args, kwargs)  # type: ignore[union-attr]
        return super().call_function(target, args, kwargs)

    def run_node(self, n: fx.Node) -> Any:
        value = super().run_node(n)
        pairs = zip(_tensors(value), _tensors(n.meta.get("example_value")), strict=False)
        if any(ours.dtype != theirs.dtype for ours, theirs in pairs):
            raise Unsupported(f"autocast changes inside it, at {n.name}")
        return value


def marked_dynamic(module: fx.GraphModule, examples: Sequence[Any]) -> set[sympy.Symbol]:
    """Returns the sizes that the user has marked as dynamic. Dynamo would refuse to have those fixed."""
    inputs = zip(module.graph.find_nodes(op="placeholder"), examples, strict=True)
    marked = [(node, axis) for node, example in inputs for axis in getattr(example, "_dynamo_dynamic_indices", ())]
    return set(free_symbols([node.meta["example_value"].shape[axis] for node, axis in marked]))

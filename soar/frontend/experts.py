"""Stands in for a model's experts, through transformers' experts interface.

Only the matmuls are an op of their own. The gate, the biases and the weighted sum are traced as ordinary arithmetic.
"""

from typing import Any

import torch
from torch import Tensor, fx


@torch.library.custom_op("soar::indexed_linear", mutates_args=())
def indexed_linear(x: Tensor, matrices: Tensor, ids: Tensor, transposed: bool) -> Tensor:
    """Multiplies x [tokens, 1 or picks, inputs] by the matrices that ids [tokens, picks] name.

    `matrices` is [experts, outputs, inputs], or [experts, inputs, outputs] if `transposed`.
    """
    return (x[:, :, None] @ (matrices if transposed else matrices.mT)[ids]).squeeze(2)


@indexed_linear.register_fake
def _indexed_linear_shape(x: Tensor, matrices: Tensor, ids: Tensor, transposed: bool) -> Tensor:
    return x.new_empty(*ids.shape, matrices.shape[2 if transposed else 1])


def is_indexed_linear(traced: fx.Node) -> bool:
    return traced.target is torch.ops.soar.indexed_linear.default


def experts_forward(experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """Runs a module that `use_experts_implementation` describes. Models may pass the arguments by these names."""

    def project(x: Tensor, name: str) -> Tensor:
        product = indexed_linear(x, getattr(experts, name), top_k_index, experts.is_transposed)
        return product + getattr(experts, f"{name}_bias")[top_k_index] if experts.has_bias else product

    if experts.has_gate:
        inner = experts._apply_gate(project(hidden_states[:, None], "gate_up_proj"))
    else:
        inner = experts.act_fn(project(hidden_states[:, None], "up_proj"))
    picks = project(inner, "down_proj")
    if getattr(experts, "has_post_expert_norm", False):
        picks = experts._apply_post_expert_norm(picks, top_k_index)
    return (picks * top_k_weights[..., None]).sum(1).to(hidden_states.dtype)

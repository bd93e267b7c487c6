"""Layers of experts built by hand, and a way to run any graph's kernels on given rows."""

from dataclasses import replace

import numpy as np
import torch

from soar import ops
from tests.support.small_graphs import f, weight


def spread(x, times):
    return ops.take(x, np.arange(x.width).repeat(times))


def softmax_routing(x, experts, picks, dtype="float32"):
    """As Mixtral and Qwen route. Returns the ids and the shares."""
    scores = ops.linear(x, weight("router", experts, x.width, dtype=dtype))
    powers = f("exp", f("sub", scores, ops.reduce("amax", scores, experts, "float32")))
    chances = f("div", powers, ops.reduce("sum", powers, experts, "float32"))
    ids = ops.topk(chances, experts, picks)
    chosen = ops.gather(chances, ids, experts)
    return ids, f("div", chosen, ops.reduce("sum", chosen, picks, "float32"))


def grouped_routing(x, experts, picks, dtype="float32", groups=3):
    """As DeepSeek routes: only the two groups with the best two scores count. Each expert has a scale too."""
    scores = f("sigmoid", ops.linear(x, weight("router", experts, x.width, dtype=dtype)))
    biased, size = f("add", scores, weight("correction", experts)), experts // groups
    best = ops.reduce("sum", ops.gather(biased, ops.topk(biased, size, 2), size), 2, "float32")
    is_kept = ops.scatter(ops.constant(np.zeros(groups)), ops.topk(best, groups, 2), ops.constant(1))
    ids = ops.topk(f("where", spread(is_kept, size), biased, -np.inf), experts, picks)
    return ids, f("mul", ops.gather(scores, ids, experts), ops.gather(weight("scales", experts), ids, experts))


def mixture(x, ids, shares, experts, inner, biased=False, dtype="float32"):
    """A gated MLP for each pick, and their weighted sum, as the frontend lowers them."""

    def project(x, name, width, depth):
        y = ops.indexed_linear(x, weight(name, experts * width, depth, dtype=dtype), ids, experts)
        bias = ops.lookup(weight(f"{name}_bias", experts, width, dtype=dtype), ids)
        return replace(f("add", y, bias), dtype=dtype) if biased else y

    both = project(x, "gate_up", 2 * inner, x.width)
    gate, up = (ops.take(both, half) for half in np.arange(both.width).reshape(-1, 2, inner).swapaxes(0, 1))
    picks = project(replace(f("mul", f("silu", gate), up), dtype=dtype), "down", x.width, inner)
    weighted = f("mul", picks, spread(shares, x.width))
    return ops.reduce("sum", ops.take(weighted, np.arange(picks.width).reshape(ids.width, -1).T), ids.width, dtype)


def by_head(x, heads, width, dtype="float32"):
    matrix = weight("heads", heads * width, x.width // heads, dtype=dtype)
    return ops.indexed_linear(x, matrix, ops.constant(torch.arange(heads)), heads)

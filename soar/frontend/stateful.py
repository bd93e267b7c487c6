"""The two traced ops that carry a state from token to token, and what they become in the graph."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx

from soar import ops
from soar.frontend.traced import TracedOp, as_view
from soar.frontend.views import Unsupported, View
from soar.runtime.cache.spec import PAGE_TOKENS
from soar.runtime.graph import TOKENS, Node, reference
from soar.runtime.graph.pointwise import POINTWISE

MAX_REACH = PAGE_TOKENS  # a snapshot of a convolution's inputs must lie within one page


@torch.library.custom_op("soar::causal_conv", mutates_args=())
def causal_conv(x: Tensor, taps: Tensor, dilation: int) -> Tensor:
    """Marks `ops.causal_conv` in a trace; x is [tokens, columns], and `taps` is [columns, taps]."""
    node = ops.causal_conv(_rows_like(x), _vector_like(taps), dilation, "float32")
    return reference.causal_conv(node, None, x.float(), taps.float().T.flatten()).to(x.dtype)


@causal_conv.register_fake
def _causal_conv_shape(x: Tensor, *_: object) -> Tensor:
    return x.new_empty(x.shape)


@torch.library.custom_op("soar::recurrence", mutates_args=())
def recurrence(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    beta: Tensor | None,
    rates: Tensor | None,
    delta: bool,
    scale: float,
    eps: float | None,
) -> Tensor:
    """Marks `ops.recurrence` in a trace; q, k and v are [tokens, heads, size], and the result has the dtype of q.

    `log_decay` is [tokens, heads, keys or 1, values or 1], `beta` [tokens, heads], and `rates` [heads, keys, values].
    """
    rows = [each.float().flatten(1) for each in (q, k, v, log_decay)]
    extras: dict[str, tuple[Node, Tensor]] = {}
    if beta is not None:
        extras["beta"] = _rows_like(beta), beta.float()
    if rates is not None:
        extras["rates"] = _vector_like(rates), rates.float().flatten()
    form = ops.Recurrence(k.shape[2], v.shape[2], _decay_per(log_decay), delta, scale, eps)
    q_node, k_node, v_node, decay_node = map(_rows_like, rows)
    extra_nodes = {name: node for name, (node, _) in extras.items()}
    node = ops.recurrence(q_node, k_node, v_node, decay_node, form, "float32", **extra_nodes)
    return reference.recurrence(node, None, *rows, *(value for _, value in extras.values())).view(v.shape).to(q.dtype)


@recurrence.register_fake
def _recurrence_shape(q: Tensor, k: Tensor, v: Tensor, *_: object) -> Tensor:
    return q.new_empty(v.shape)


def keeps_state(traced: fx.Node) -> bool:
    return traced.target in (torch.ops.soar.causal_conv.default, torch.ops.soar.recurrence.default)


def _rows_like(x: Tensor) -> Node:
    return ops.graph_input("x", x.shape[1], "float32")


def _vector_like(x: Tensor) -> Node:
    return ops.weight("x", (x.numel(),), "float32")


def _decay_per(log_decay: Tensor) -> Any:
    *_, keys, values = log_decay.shape
    return "key" if keys > 1 else "value" if values > 1 else "head"


def _lower_conv(call: TracedOp) -> View:
    x, by_column, dilation = _by_token(call.args[0]).materialise(), as_view(call.args[1]), call.args[2]
    taps = _static(replace(by_column, labels=by_column.labels.T), "taps")
    reach = (taps.width // x.width - 1) * dilation
    if reach > MAX_REACH:
        raise Unsupported(f"reaches back {reach} tokens, and SOAR keeps at most {MAX_REACH} for a convolution")
    if taps.width == x.width:
        return call.result(ops.pointwise("mul", [x, taps], call.dtype))
    return call.result(ops.causal_conv(x, taps, dilation, call.dtype))


def _lower_recurrence(call: TracedOp) -> View:
    q, k, v, log_decay = map(_by_token, call.args[:4])
    beta, rates, delta, scale, eps = call.args[4:]
    heads = v.labels.shape[1]
    if q.labels.shape != k.labels.shape or heads % k.labels.shape[1] or log_decay.labels.shape[1] != heads:
        raise Unsupported("has queries, keys, values and decays whose heads do not match")
    extras = {}
    if beta is not None:
        extras["beta"] = _unrounded(_by_token(beta).materialise())
    if rates is not None:
        extras["rates"] = _static(rates, "rates of decay")
    form = ops.Recurrence(k.labels.shape[2], v.labels.shape[2], _decay_per(log_decay.labels), delta, scale, eps)
    queries, keys = _without_repeated_heads(q, k)
    decays = _unrounded(log_decay.materialise())
    return call.result(ops.recurrence(queries, keys, v.materialise(), decays, form, call.dtype, **extras))


def _by_token(x: Any) -> View:
    if not isinstance(x, View) or x.token_axis != 0 or x.node.rows != TOKENS:
        raise Unsupported("carries a state along something other than the tokens")
    return x


def _static(x: Any, what: str) -> Node:
    view = as_view(x)
    if view.token_axis is not None:
        raise Unsupported(f"has {what} that differ from token to token")
    return view.materialise()


def _without_repeated_heads(q: View, k: View) -> tuple[Node, Node]:
    """Returns queries and keys with one head for each run of equal ones. Some models repeat those that heads share."""
    columns = np.stack([q.columns()[0].numpy(), k.columns()[0].numpy()])
    heads = columns.shape[1]
    lengths = (length for length in range(heads, 0, -1) if heads % length == 0)
    run = next(length for length in lengths if np.array_equal(columns[:, ::length].repeat(length, 1), columns))
    return ops.take(q.node, columns[0, ::run]), ops.take(k.node, columns[1, ::run])


def _unrounded(x: Node) -> Node:
    """Returns x in float32, with the arithmetic and the biases that lead to it from a matmul.

    An error in a decay compounds with every token, so checkpoints in 16 bits often keep those biases in float32.
    """
    reached = [x]
    for node in reached:
        if node.dtype != "int32" and (node.is_static or ops.untake(node)[0].op in POINTWISE):
            node.dtype = "float32"
            reached += [source for source in node.inputs if source not in reached]
    return x if x.dtype == "float32" else ops.pointwise("identity", [x], "float32")


LOWERINGS: dict[str, Callable[[TracedOp], View]] = {"causal_conv": _lower_conv, "recurrence": _lower_recurrence}

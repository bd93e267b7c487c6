"""Multi-head latent attention (MLA): caches the latent from which a model projects its keys and values.

A head's values are `V c`, for a latent c, and its keys are `K c` beside some columns r that all heads share. Then

    q . (K c, r) = (K.T q_own) . c + q_shared . r        and        sum(p * V c) = V sum(p * c)

So attention needs one KV head, with r for keys and c for values, between two matmuls for each head.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from soar import ops
from soar.passes.matcher import op
from soar.passes.rewrite import Match, Outcome, Report, rewrite, rule
from soar.runtime.graph import Graph, Node

WIDEST_LATENT = 512  # beyond it, a tile of attention holds too few queries


@dataclass(frozen=True)
class Origins:
    """Where the columns of a value are computed, before any `take` and `concat`. Both arrays have the same shape."""

    nodes: np.ndarray
    columns: np.ndarray

    @classmethod
    def of(cls, node: Node) -> "Origins":
        if node.op == "take":
            return cls.of(node.inputs[0])[node.attrs["columns"].index]
        if node.op == "concat":
            parts = [cls.of(part) for part in node.inputs]
            return cls(np.hstack([part.nodes for part in parts]), np.hstack([part.columns for part in parts]))
        return cls(np.full(node.width, node, object), np.arange(node.width))

    def __getitem__(self, index: Any) -> "Origins":
        return Origins(self.nodes[index], self.columns[index])

    def joined(self) -> Node:
        """Returns a node that has these columns, and reads no other node than theirs."""
        sources = list(dict.fromkeys(self.nodes.flat))
        starts = dict(zip(sources, np.cumsum([0, *(source.width for source in sources)]), strict=False))
        return ops.take(ops.concat(sources), self.columns.ravel() + [starts[node] for node in self.nodes.flat])


@rule(op("attention"))
def absorb_projections(m: Match) -> Outcome:
    (q, k, v), attrs = m.root.inputs[:3], m.root.attrs
    heads = q.width // attrs["head_size"]
    kv_head = np.arange(heads) * attrs["kv_heads"] // heads
    queries = Origins.of(q)[np.arange(q.width).reshape(heads, -1)]
    keys, values = (Origins.of(x)[np.arange(x.width).reshape(attrs["kv_heads"], -1)[kv_head]] for x in (k, v))
    is_shared = ((keys.nodes == keys.nodes[0]) & (keys.columns == keys.columns[0])).all(0)
    if is_shared.all() or not is_shared.any():
        return None
    own_keys, shared_keys = keys[:, ~is_shared], keys[0, is_shared].joined()
    if reason := _obstacle(own_keys, values, k.width + v.width - shared_keys.width):
        return reason

    to_keys, to_values, ids = own_keys.nodes.flat[0], values.nodes.flat[0], ops.constant(np.arange(heads))
    from_keys = ops.transpose_heads(ops.take(to_keys.inputs[1], own_keys.columns), heads)
    value_queries = ops.indexed_linear(queries[:, ~is_shared].joined(), from_keys, ids, heads)
    operands = queries[:, is_shared].joined(), shared_keys, to_values.inputs[0]
    settings: dict[str, Any] = {name: attrs[name] for name in ("scale", "window", "softcap")} | m.root.extras
    attended = ops.attention(*operands, shared_keys.width, dtype=m.root.dtype, value_queries=value_queries, **settings)
    result = ops.indexed_linear(attended, ops.take(to_values.inputs[1], values.columns), ids, heads)
    value_queries.module, attended.module, result.module = to_keys.module, m.root.module, to_values.module
    return result


def _obstacle(own_keys: Origins, values: Origins, room: int) -> str | None:
    """`room` is the width under which a latent makes the cache smaller."""
    for name, part in ("its keys' own columns", own_keys), ("its values", values):
        source, *others = dict.fromkeys(part.nodes.flat)
        if others:
            return f"{name} come from several ops"
        if source.op != "linear" or ops.is_indexed(source):
            return f"{name} come from {source.op}, and not straight from a plain matmul"
    latent = values.nodes.flat[0].inputs[0]
    if own_keys.nodes.flat[0].inputs[0] is not latent:
        return "its keys and its values are projected from different latents"
    if latent.width >= room:
        return f"its latent of {latent.width} would save no room"
    if latent.width > WIDEST_LATENT:
        return f"its latent of {latent.width} is wider than {WIDEST_LATENT}"
    return None


def absorb_latents(graph: Graph, report: Report) -> Graph:
    return rewrite(graph, [absorb_projections], report)

"""Turns attention over one whole sequence into attention over the KV pool, for many sequences at once."""

from collections.abc import Hashable

from soar import ops
from soar.passes.matcher import op
from soar.passes.rewrite import Match, Outcome, Report, rewrite, rule
from soar.runtime.graph import Graph, Node


def page_attention(graph: Graph, report: Report) -> Graph:
    slots = ops.step_input("slots")
    layers: dict[Hashable, list[Node]] = {}  # the writes of each layer of the pool

    @rule(op("attention"))
    def read_from_pool(m: Match) -> Outcome:
        """Attention that has the keys, values and window of an earlier one reads that one's layer."""
        key = *m.root.inputs[1:3], m.root.attrs["head_size"], m.root.attrs["window"], m.root.dtype
        if key not in layers:
            layers[key] = [ops.write_kv(m.root, part, slots, len(layers)) for part in (ops.KEYS, ops.VALUES)]
        return ops.paged_attention(m.root, *layers[key])

    return rewrite(graph, [read_from_pool], report)

"""Finds the part of a graph that chooses experts: the routers, and the arithmetic on their scores."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from soar import ops
from soar.runtime.graph import Node


def routed_matmuls(nodes: Iterable[Node]) -> dict[Node, list[Node]]:
    """Returns the matmuls by experts that each row picks for itself, under the ids that pick them."""
    found = defaultdict(list)
    for node in nodes:
        if ops.is_indexed(node) and not node.inputs[2].is_static:
            found[node.inputs[2]].append(node)
    return dict(found)


def routers(nodes: Sequence[Node]) -> set[Node]:
    """Returns the matmuls whose results a `topk` ranks. The nodes are a whole graph's, in order."""
    return {node for node in scores(nodes) if node.op == "linear"}


def scores(nodes: Sequence[Node]) -> set[Node]:
    """Returns the activations that a `topk` ranks, and those that they come from, back to the nearest matmuls."""
    found: set[Node] = set()
    for node in reversed(nodes):
        if node.op == "topk" or (node in found and node.traits.kind != "core"):
            found.update(source for source in node.inputs if not source.is_static)
    return found


def routing(nodes: Sequence[Node]) -> set[Node]:
    """Returns the scores, the routing ops, and the row ops that read no other activation than theirs."""
    found = scores(nodes)
    for node in nodes:
        activations = [source for source in node.inputs if not source.is_static]
        follows = node.traits.kind == "row" and bool(activations) and found.issuperset(activations)
        if node.traits.kind == "routing" or follows:
            found.add(node)
    return found

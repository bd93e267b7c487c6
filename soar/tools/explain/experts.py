"""Works out how much of a model's weights a step reads, when its tokens spread evenly over the experts."""

import math
from typing import NamedTuple

from soar.passes.analysis.routing import routed_matmuls
from soar.runtime.graph import Graph, Node


class Routing(NamedTuple):
    """Each token picks so many of so many experts."""

    picks: int
    experts: int

    def share(self, tokens: int) -> float:
        """Returns the expected share of the experts that at least one token picks."""
        return 1 - (1 - min(self.picks / self.experts, 1)) ** tokens


def routed_weights(graph: Graph) -> dict[Node, Routing]:
    """Returns the stacks of experts, and the parts in which the quantised ones are stored."""
    return {
        weight: Routing(ids.width, matmul.attrs["experts"])
        for ids, matmuls in routed_matmuls(graph.nodes()).items()
        for matmul in matmuls
        for weight in (matmul.inputs[1], *matmul.inputs[1].inputs)
    }


def active_share(graph: Graph) -> float:
    """Returns the share of the parameters that one token uses. By convention that counts the whole embedding."""
    stacks, computed = routed_weights(graph), (node for node in graph.nodes() if not node.is_static)
    weights = {source for node in computed for source in node.inputs if source.op in ("weight", "dequantise")}
    active = sum(math.prod(each.shape) * (stacks[each].share(1) if each in stacks else 1) for each in weights)
    return active / sum(math.prod(each.shape) for each in weights)

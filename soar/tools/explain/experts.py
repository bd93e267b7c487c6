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


def idle_parameters(graph: Graph, ranks: int) -> float:
    """Returns the parameters of the experts that a token does not pick, on all ranks together."""
    users, idle = graph.users(), 0.0
    for ids, matmuls in routed_matmuls(graph.nodes()).items():
        is_split = any(user.op == "all_reduce" for matmul in matmuls for user in users[matmul])
        parameters = sum(math.prod(matmul.inputs[1].shape) for matmul in matmuls) * (ranks if is_split else 1)
        idle += parameters * (1 - Routing(ids.width, matmuls[0].attrs["experts"]).share(1))
    return idle

"""Fuses the arithmetic between a router and its experts into one launch, such as softmax, top-k and renormalising."""

from collections import deque

from soar.passes.analysis.fusion import Fusion
from soar.passes.analysis.routing import routing
from soar.passes.rewrite import Report
from soar.runtime.graph import Graph, Node
from soar.runtime.graph.pointwise import POINTWISE

HELD_IN_REGISTERS = frozenset({*POINTWISE, "take", "mean", "sum", "amax", "topk", "gather", "scatter"})


def fuse_routing(graph: Graph, report: Report) -> Graph:
    fusion = Fusion(graph)
    fusable = _fusable(fusion)
    for seed in (node for node in fusion.nodes if node.traits.kind == "routing"):
        candidates = deque([seed])
        while candidates:
            node = candidates.popleft()
            for other in (*node.inputs, *fusion.readers(node)):
                is_new = other in fusable and other.kernel != seed.kernel
                if is_new and report.record("into_routing", other, fusion.merge(seed, other)):
                    candidates.append(other)
    return graph


def _fusable(fusion: Fusion) -> set[Node]:
    """Leaves out what is wider than the scores, and takes that only other kernels read, whose loads do them free."""
    widest = max((node.inputs[0].width for node in fusion.nodes if node.traits.kind == "routing"), default=0)
    nodes = {node for node in routing(fusion.nodes) if node.op in HELD_IN_REGISTERS}
    nodes = {node for node in nodes if node.width <= widest or node.traits.kind == "routing"}
    return {node for node in nodes if node.op != "take" or not nodes.isdisjoint(fusion.readers(node))}

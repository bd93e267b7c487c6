"""Stores routers' scores unrounded. In 16 bits many of them would tie, and the wrong expert would win half the ties."""

from soar.passes.analysis.routing import routing
from soar.passes.rewrite import Report
from soar.runtime.graph import Graph


def route_in_float32(graph: Graph, report: Report) -> Graph:
    nodes, outputs = graph.nodes(), set(graph.outputs.values())
    for node in routing(nodes) - outputs:
        if node.dtype in ("float16", "bfloat16") and node.op not in ("input", "lookup", "attention"):
            node.dtype = "float32"
            report.record("widen", node, None)
    return graph

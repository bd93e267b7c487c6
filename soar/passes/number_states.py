"""Gives each convolution and recurrence its place in a state slot."""

from soar.passes.rewrite import Report
from soar.runtime.graph import Graph


def number_states(graph: Graph, report: Report) -> Graph:
    for number, node in enumerate(node for node in graph.nodes() if node.traits.keeps_state):
        node.attrs = node.attrs | {"state": number}
        report.record("own_state", node, None)
    return graph

"""Has kernels compute what depends on weights alone, for weights that may change and so cannot be packed."""

from soar import ops
from soar.passes.rewrite import Report
from soar.runtime.graph import TOKENS, Graph


def inline_weight_arithmetic(graph: Graph, report: Report) -> Graph:
    """Gives such a node rows, which makes it an activation like any other."""
    for node in graph.nodes():
        if node.is_static and node.inputs and ops.weight_names(node):
            assert len(node.shape) == 1, "a matrix can only be read as it is"
            node.shape = TOKENS, node.width
            report.record("compute_in_kernel", node, None)
    return graph

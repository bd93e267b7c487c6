"""Stores in 16 bits a value that only 16-bit matmuls read, such as a gated norm that the model computes in float32.

They would round it anyway. So it takes half the memory, and their tiles load it as it is.
"""

from soar import ops
from soar.passes.rewrite import Report
from soar.runtime.graph import Graph
from soar.runtime.graph.pointwise import POINTWISE


def narrow_operands(graph: Graph, report: Report) -> Graph:
    for node, users in graph.users().items():
        is_multiplied = all(user.op == "linear" and node not in user.inputs[1:] for user in users)
        if node.rows and node.op in (*POINTWISE, "norm") and node.dtype == "float32" and is_multiplied:
            dtype, *others = {ops.operand_dtype(user) for user in users}
            if dtype != "float32" and not others:
                node.dtype = dtype
                report.record("narrow", node, None)
    return graph

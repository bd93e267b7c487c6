"""Stores each layer's matrices in FP8, with a scale for each row. This is the one pass that changes the results.

The head and the embedding stay as they are: they are a small share of a large model, and rounding them costs the most.
"""

from soar import ops
from soar.passes.pack_weights import PackedGraph
from soar.passes.rewrite import Report
from soar.runtime.graph import TOKENS, Graph


def quantise_weights(graph: Graph, report: Report) -> Graph:
    assert isinstance(graph, PackedGraph)
    for matrix, users in graph.users().items():
        if matrix.op != "weight" or not any(user.op == "linear" for user in users):
            continue
        is_inner = all(user.op == "linear" and user.rows == TOKENS for user in users)
        if report.record("to_fp8", users[0], None if is_inner else "the head and the embedding keep their precision"):
            name = matrix.attrs["name"]
            recipes = {name: ops.to_fp8(graph.recipes[name]), f"{name}_scale": ops.fp8_scales(graph.recipes[name])}
            graph.recipes |= recipes
            codes, scales = (ops.weight(each, recipe.shape, recipe.dtype) for each, recipe in recipes.items())
            for user in users:
                user.inputs[1:], user.attrs = [codes, scales], user.attrs | {"operands": matrix.dtype}
    return graph

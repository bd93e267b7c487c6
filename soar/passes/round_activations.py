"""Rounds to FP8 the inputs of the matmuls that allow it, so that those run on the FP8 tensor cores.

Only buckets of many rows run this graph. An artifact stores the one before, in which `allow_fp8_activations` has marked
the matmuls. Each rounding joins the kernel that makes its value, where that kernel can hold a whole block.
"""

from dataclasses import replace
from itertools import count

from soar import ops
from soar.formats.fp8 import ACTIVATION_BLOCK
from soar.passes.analysis.fusion import Fusion, group_sizes
from soar.runtime.graph import Graph, Node


def round_activations(graph: Graph) -> Graph | None:
    """Returns a copy of the graph with the roundings, or None if no matmul allows one."""
    if not any(map(ops.allows_fp8_input, graph.nodes())):
        return None
    graph = _copied(graph)
    fusion = Fusion(graph)
    labels = count(1 + max(node.kernel or 0 for node in fusion.nodes))
    roundings: dict[object, tuple[Node, Node]] = {}
    for matmul in filter(ops.allows_fp8_input, fusion.nodes):
        x, matrix = matmul.inputs[:2]
        norm = _fused_norm(matmul)
        makers = norm or ([] if x.kernel is None else fusion.members(x))
        block = _block(matrix, makers)
        if (key := (_identity(x, norm), block)) not in roundings:
            roundings[key] = ops.to_fp8(x, block)
            label = x.kernel if not norm and _can_round(makers, x, block) else next(labels)
            for node in (*norm, *roundings[key]):  # a matmul cannot take a norm's scale from rounded values
                node.kernel, node.module = label, node.module or x.module
        matmul.inputs[0] = replace(ops.from_fp8(*roundings[key]), kernel=matmul.kernel, module=matmul.module)
    return graph


def _copied(graph: Graph) -> Graph:
    """Copies the activations. Weights and constants are shared, so a plan holds each once."""
    copies: dict[Node, Node] = {}
    for node in (node for node in graph.nodes() if not node.is_static):
        copies[node] = replace(node, inputs=[copies.get(source, source) for source in node.inputs])
    return replace(graph, outputs={name: copies[node] for name, node in graph.outputs.items()})


def _fused_norm(matmul: Node) -> list[Node]:
    """Returns the norm and its gain, if `fuse_norms` has put them in the matmul's kernel."""
    x = matmul.inputs[0]
    return [node for node in (x, *x.inputs) if node.kernel == matmul.kernel]


def _identity(node: Node, norm: list[Node]) -> object:
    """Returns what is equal for the copies of a norm that several matmuls have, so that they share one rounding."""
    if node not in norm:
        return node
    return node.op, *node.attrs.items(), *(_identity(source, norm) for source in node.inputs)


def _block(matrix: Node, makers: list[Node]) -> int:
    """Returns the columns that share a scale. A whole row is the cheapest to multiply, but few kernels hold one."""
    columns = matrix.shape[1]
    holds_row = all(node.traits.kind == "row" for node in makers) and group_sizes(makers) <= {columns}
    is_by_row = holds_row and not ops.weight_format(matrix).scale_block
    return columns if is_by_row or columns % ACTIVATION_BLOCK else ACTIVATION_BLOCK


def _can_round(kernel: list[Node], x: Node, block: int) -> bool:
    """Whether the kernel that makes x may round it. One with a core may still leave that to a launch after it."""
    kinds = {node.traits.kind for node in kernel}
    if "core" in kinds:
        return True
    is_reduced = "group" in x.attrs and x.op != "norm"
    fits_groups = all(group % block == 0 for group in group_sizes(kernel))
    return kinds == {"row"} and x.traits.inlines and not is_reduced and fits_groups

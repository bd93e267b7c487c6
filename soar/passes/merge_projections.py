"""Makes one matmul of all those that read the same input, such as Q, K and V.

A router stays apart, since it is never quantised and its scores are stored in float32. So do matrices that a
checkpoint has in different formats.
"""

from dataclasses import replace

import numpy as np

from soar import ops
from soar.passes.analysis.routing import routers
from soar.passes.canonicalise import compose_takes
from soar.passes.matcher import op
from soar.passes.published_weights import Published, published_formats
from soar.passes.rewrite import Match, Outcome, Report, rewrite, rule
from soar.runtime.graph import Graph, Node


@rule(op("concat"))
def rejoin_projections(m: Match) -> Outcome:
    """Makes one take of the parts of a matmul that a model joins, so that its rows can be put in that order."""
    return ops.rejoined(m.root, "linear")


def merge_projections(graph: Graph, report: Report, published: Published | None = None) -> Graph:
    apart, published = routers(graph.nodes()), published or {}

    @rule(op("linear"))
    def merge_siblings(m: Match) -> Outcome:
        siblings = [user for user in m.users[m.root.inputs[0]] if _are_alike(user, m.root) and user not in apart]
        formats = published_formats(m.root.inputs[1], published)
        siblings = [each for each in siblings if published_formats(each.inputs[1], published) == formats]
        if len(siblings) < 2 or m.root in apart:
            return None
        if len({(sibling.dtype, sibling.inputs[1].dtype) for sibling in siblings}) > 1:
            return "their weights differ in dtype"
        x, _, *indexing = m.root.inputs
        matrices = [sibling.inputs[1] for sibling in siblings]
        matrix = ops.take(ops.concat(matrices), _joined(matrices, m.root.attrs.get("experts", 1)))
        shape, module = (x.rows, sum(each.width for each in siblings)), m.root.module.rpartition(".")[0]
        merged = replace(m.root, inputs=[x, matrix, *indexing], shape=shape, module=module, lines=())
        places = np.argsort(_joined(siblings, ops.picks_apart(m.root)))
        parts = np.split(places, np.cumsum([sibling.width for sibling in siblings])[:-1])
        return {old: ops.take(merged, part) for old, part in zip(siblings, parts, strict=True)}

    return rewrite(graph, [merge_siblings, rejoin_projections, compose_takes], report)


def _are_alike(node: Node, matmul: Node) -> bool:
    """Whether a node is a matmul that differs from this one only in its weights."""
    if node.op != "linear" or node.attrs != matmul.attrs or node.inputs[1].shape[1] != matmul.inputs[1].shape[1]:
        return False
    return node.inputs[0] is matmul.inputs[0] and node.inputs[2:] == matmul.inputs[2:]


def _joined(nodes: list[Node], pieces: int) -> np.ndarray:
    """Returns the order of the nodes' columns that has each one's first piece, then each one's second, and so on."""
    ends = np.cumsum([node.width for node in nodes])
    own = [np.arange(end - node.width, end).reshape(pieces, -1) for node, end in zip(nodes, ends, strict=True)]
    return np.hstack(own).ravel()

"""Fuses an RMSNorm and its gain into the matmul that reads them.

The norm's scale is one factor a row, so the matmul can sum the squares as it reads, and scale its result.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from soar.passes.analysis.fusion import Fusion
from soar.passes.analysis.routing import routers
from soar.passes.matcher import match, op
from soar.passes.rewrite import Report
from soar.runtime.graph import Graph, Node

NARROW = 16  # a matmul is narrow beside one that is so many times as wide
NORM = op("norm", name="norm")
NORMED = op("mul", NORM, "gain"), NORM
BIASED = op("linear", op("add", op("mul", NORM, "gain"), "bias"), "matrix")


def fuse_norms(graph: Graph, report: Report) -> Graph:
    _copy_shared_norms(graph)
    fusion = Fusion(graph)
    for node in (node for node in fusion.nodes if node.op == "linear"):
        for prologue, gain in _norms_before(node):
            obstacle = _obstacle(prologue, gain, fusion)
            if prologue[0].width > node.inputs[1].shape[1]:
                obstacle = "each pick reads only a part of the row"
            if report.record("norm_into_matmul", node, obstacle):
                for part in prologue:
                    fusion.merge(node, part)
        for found in (found for found in match(BIASED, node) if found.captures["bias"].is_static):
            report.note(
                "norm_into_matmul", node, _obstacle([found.captures["norm"]], None, fusion) or "the norm has a bias"
            )
    return graph


def _norms_before(matmul: Node) -> Iterator[tuple[list[Node], Node | None]]:
    """Yields the nodes of the norm that a matmul reads, the last first, and its gain."""
    for found in (found for pattern in NORMED for found in match(pattern, matmul.inputs[0])):
        yield list(dict.fromkeys([matmul.inputs[0], found.captures["norm"]])), found.captures.get("gain")


def _copy_shared_norms(graph: Graph) -> None:
    """Gives a norm each to a router, or a narrow matmul, and to those beside it. A shared norm would be a launch."""
    nodes, users = graph.nodes(), graph.users()
    routing, readers = routers(nodes), defaultdict[Node, dict[Node, list[Node]]](dict)
    for node in (node for node in nodes if node.op == "linear"):
        for prologue, _ in _norms_before(node):
            readers[prologue[-1]][node] = prologue
    for norm, matmuls in readers.items():
        widths = [matmul.width for matmul in matmuls]
        pays = not routing.isdisjoint(matmuls) or NARROW * min(widths) <= max(widths)
        parts = {part for prologue in matmuls.values() for part in prologue}
        if pays and all(user in parts or user in matmuls for part in parts for user in users[part]):
            for matmul, (last, *_) in matmuls.items():
                own = replace(norm, inputs=list(norm.inputs))
                gained = replace(last, inputs=[own if each is norm else each for each in last.inputs])
                matmul.inputs[0] = own if last is norm else gained


def _obstacle(prologue: list[Node], gain: Node | None, fusion: Fusion) -> str | None:
    norm = prologue[-1]
    if norm.attrs["centred"]:
        return "a LayerNorm also subtracts the mean, which is not a factor"
    if norm.attrs["group"] != norm.width:
        return "the norm has more than one scale a row"
    if norm.width != prologue[0].width:
        return "the gain repeats the norm's one column"
    if gain is not None and not gain.is_static:
        return "the gain is not a weight"
    if any(len(fusion.users[part]) > 1 for part in prologue):
        return "the normalised row has other readers"
    return None

"""Fuses an RMSNorm and its gain into the matmul that reads them.

The norm's scale is one factor a row, so the matmul can sum the squares as it reads, and scale its result.
"""

from soar.passes.analysis.fusion import Fusion
from soar.passes.matcher import match, op
from soar.passes.rewrite import Report
from soar.runtime.graph import Graph, Node

NORM = op("norm", name="norm")
PATTERNS = op("linear", op("mul", NORM, "gain"), "matrix"), op("linear", NORM, "matrix")
BIASED = op("linear", op("add", op("mul", NORM, "gain"), "bias"), "matrix")


def fuse_norms(graph: Graph, report: Report) -> Graph:
    fusion = Fusion(graph)
    for node in fusion.nodes:
        for found in (found for pattern in PATTERNS for found in match(pattern, node)):
            prologue = list(dict.fromkeys([node.inputs[0], found.captures["norm"]]))
            if report.record("norm_into_matmul", node, _obstacle(prologue, found.captures.get("gain"), fusion)):
                for part in prologue:
                    fusion.merge(node, part)
        for found in (found for found in match(BIASED, node) if found.captures["bias"].is_static):
            report.note(
                "norm_into_matmul", node, _obstacle([found.captures["norm"]], None, fusion) or "the norm has a bias"
            )
    return graph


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

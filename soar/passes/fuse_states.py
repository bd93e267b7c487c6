"""Fuses into each convolution and recurrence the arithmetic on its result, and into a recurrence its convolution.

A decoded token then takes one launch between a layer's two matmuls. Prefill runs the parts one after another.
"""

from soar.passes.analysis.fusion import Fusion, group_sizes
from soar.passes.rewrite import Report
from soar.runtime.graph import Graph, Node
from soar.runtime.graph.pointwise import POINTWISE


def fuse_states(graph: Graph, report: Report) -> Graph:
    fusion = Fusion(graph)
    for core in (node for node in fusion.nodes if node.traits.keeps_state):
        reader, *_ = fusion.users[core]
        if reader.kernel is not None and fusion.is_rowwise(reader):
            report.record(
                "state_epilogue", reader, _not_an_epilogue(core, reader, fusion) or fusion.merge(core, reader)
            )
        if core.op == "recurrence":
            _take_in_operands(core, fusion, report)
    return graph


def _not_an_epilogue(core: Node, reader: Node, fusion: Fusion) -> str | None:
    """Returns why a row kernel cannot work on one head's results, or on any tile of a convolution's."""
    nodes = fusion.members(reader)
    if any(user.kernel != reader.kernel for user in fusion.users[core]):
        return "several kernels read the result"
    if sum(map(fusion.is_stored, nodes)) > 1 or any(node.width != core.width for node in nodes):
        return "it computes other values too"
    if group_sizes(nodes) - {core.attrs.get("value_size")}:
        return "it reduces over columns of several heads"
    if not all(node.op in (*POINTWISE, "norm") or (node.op == "take" and core not in node.inputs) for node in nodes):
        return "it moves columns between tiles"
    return None


def _take_in_operands(recurrence: Node, fusion: Fusion, report: Report) -> None:
    """Has a recurrence read ranges of columns where they lie, and compute those that a convolution gives it alone."""
    takes = [each for each in recurrence.inputs if _is_a_range(each) and len(fusion.members(each)) == 1]
    takes = [take for take in dict.fromkeys(takes) if fusion.users[take] == [recurrence]]
    for take in takes:
        report.record("state_operand", take, fusion.merge(recurrence, take))
    sources = dict.fromkeys(take.inputs[0] for take in takes if take in recurrence.inputs[:3])
    convolved = [each for each in sources if each.kernel is not None and fusion.members(each)[0].op == "causal_conv"]
    if convolved:
        readers = fusion.users[convolved[0]]
        is_shared = any(each not in takes or each in recurrence.inputs[3:] for each in readers)
        obstacle = "others read the convolution too" if is_shared else fusion.merge(recurrence, convolved[0])
        report.record("conv_into_recurrence", convolved[0], obstacle)


def _is_a_range(node: Node) -> bool:
    return node.op == "take" and not node.is_static and node.attrs["columns"].step == 1

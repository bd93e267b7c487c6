"""Fuses into each matmul the ops that can work on a tile of its result: bias, activation, gate, residual, rotary and
the KV write.
"""

from collections import deque

from soar import ops
from soar.passes.analysis.fusion import Fusion
from soar.passes.rewrite import Report
from soar.runtime.graph import Graph, Node
from soar.runtime.graph.pointwise import POINTWISE


def fuse_epilogues(graph: Graph, report: Report) -> Graph:
    fusion = Fusion(graph)
    for matmul in fusion.nodes:
        if matmul.op == "linear":
            _grow(matmul, fusion, report)
        if ops.is_indexed(matmul):
            _inline_biases(matmul, fusion, report)
    return graph


def section_of(node: Node, sections: dict[Node, range]) -> range | str:
    """Returns the matmul's columns that `node` lines up with, given those of the nodes before it; or why none do.

    A step of 2 means that the node has one column for each pair.
    """
    fused = [source for source in node.inputs if source in sections]
    if node.op == "take":
        columns = node.attrs["columns"]
        if fused[0].op != "linear" or columns.step not in (1, 2):
            return "it moves columns between tiles"
        start = int(columns.index[0]) // columns.step * columns.step
        return range(start, start + columns.step * node.width, columns.step)
    section = sections[fused[0]]
    if any(sections[source] != section or source.width != node.width for source in fused):
        return "its operands lie in different tiles"
    if node.op == "rotary" and (section.step != 1 or section.start % 2 or fused != node.inputs[:1]):
        return "its pairs lie in different tiles"
    return section


def _grow(matmul: Node, fusion: Fusion, report: Report) -> None:
    sections = {matmul: range(matmul.width)}
    candidates = deque(fusion.readers(matmul))
    while candidates:
        node = candidates.popleft()
        rule = _rule_name(node, sections)
        if len(fusion.members(node)) > 1:
            continue
        if rule is None:
            if "group" in node.attrs:
                report.note("epilogue", node, f"it reduces over {node.attrs['group']} columns, which may span tiles")
            continue
        section = section_of(node, sections)
        if isinstance(section, range) and ops.picks_apart(matmul) > 1 and not _fills_every_pick(node, section, matmul):
            section = "a tile's rows are of different picks, so it must treat every pick alike"
        if report.record(rule, node, section if isinstance(section, str) else fusion.merge(matmul, node)):
            assert isinstance(section, range)
            sections[node] = section
            candidates.extend(fusion.readers(node))


def _fills_every_pick(node: Node, section: range, matmul: Node) -> bool:
    uses_pairs = section.step == 2 or node.op == "rotary"
    is_odd = matmul.width // ops.picks_apart(matmul) % 2
    return (section.start, section.stop) == (0, matmul.width) and not (uses_pairs and is_odd)


def _inline_biases(matmul: Node, fusion: Fusion, report: Report) -> None:
    """Looks experts' biases up where the epilogue adds them, perhaps through a take."""
    ids = matmul.inputs[2]
    for lookup in (each for each in fusion.users[ids] if each.op == "lookup" and each.inputs[0].is_static):
        takes = [user for user in fusion.users[lookup] if user.op == "take" and user.kernel != matmul.kernel]
        readers = [user for each in (lookup, *takes) for user in fusion.users[each] if user not in takes]
        if all(user.kernel == matmul.kernel and user.op in POINTWISE for user in readers):
            for node in (*takes, lookup):
                report.record("bias", node, fusion.merge(matmul, node))


def _rule_name(node: Node, sections: dict[Node, range]) -> str | None:
    """Returns what the report calls fusing this node, or None for an op that needs more than a tile."""
    others = [source for source in node.inputs if source not in sections]
    if node.op == "add" and others and not others[0].is_static:
        return "residual"
    if node.op == "add" and others and others[0].op == "weight":
        return "bias"
    if node.op == "mul" and not others and sections[node.inputs[0]].step == 2:
        return "gate"
    if node.op in POINTWISE:
        return "activation"
    return {"take": "section", "rotary": "rotary", "write_kv": "kv_write"}.get(node.op)

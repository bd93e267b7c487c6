"""Fuses the arithmetic that no matmul took into row kernels."""

from soar.passes.analysis.fusion import Fusion, group_sizes
from soar.passes.rewrite import Report
from soar.runtime.graph import Graph, Node


def fuse_pointwise(graph: Graph, report: Report) -> Graph:
    fusion = Fusion(graph)
    for node in reversed(fusion.nodes):
        users = fusion.readers(node)
        alone = node.traits.inlines and len(fusion.members(node)) == 1
        if alone and users and all(map(fusion.is_rowwise, users)):
            report.record("into_reader", node, _obstacle(node, fusion) or fusion.merge(users[0], node))
    for matmul in (node for node in fusion.nodes if node.op == "linear"):
        _merge_siblings(matmul, fusion, report)
    return graph


def _obstacle(node: Node, fusion: Fusion) -> str | None:
    users = fusion.readers(node)
    if len({user.kernel for user in users}) > 1:
        return "several kernels read it"
    if any(user.op in ("take", "lookup") or (user.op == "rotary" and user.inputs[1] is node) for user in users):
        return "its reader needs it in another order"
    if len(group_sizes([node, *fusion.members(users[0])])) > 1:
        return "its reader reduces over another number of columns"
    if _is_reduction(node) and not _spreads_over_row(node, fusion.members(users[0]), fusion):
        return "its reader does not spread it over the row that it came from"
    return None


def _is_reduction(node: Node) -> bool:
    return "group" in node.attrs and node.op != "norm"


def _spreads_over_row(reduction: Node, kernel: list[Node], fusion: Fusion) -> bool:
    """Whether a reduction is of a whole row, and each tile from which the kernel stores is as wide as that row."""
    stored = [node for node in kernel if fusion.is_stored(node)]
    tiles = {node.inputs[0].width if _is_reduction(node) else node.width for node in stored}
    return reduction.width == 1 and tiles == {reduction.attrs["group"]} and all(node.op != "concat" for node in stored)


def _merge_siblings(matmul: Node, fusion: Fusion, report: Report) -> None:
    """Makes one launch of the row kernels that each finish a part of a matmul, such as the norms of Q and K."""
    readers = [user for part in fusion.members(matmul) for user in fusion.readers(part) if part.op == "take"]
    first, *others = [reader for reader in readers if fusion.is_rowwise(reader)] or [matmul]
    for other in others:
        if other.kernel != first.kernel:
            report.record("side_by_side", other, _conflict(first, other, fusion) or fusion.merge(first, other))


def _conflict(first: Node, second: Node, fusion: Fusion) -> str | None:
    nodes = fusion.members(first) + fusion.members(second)
    if first.rows != second.rows:
        return "they work on different rows"
    if len(group_sizes(nodes)) > 1:
        return "they reduce over different numbers of columns"
    if any({node.kernel, source.kernel} == {first.kernel, second.kernel} for node in nodes for source in node.inputs):
        return "one reads the other"
    return None

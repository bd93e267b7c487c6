"""Which nodes share a kernel, and which kernels may be merged."""

from collections.abc import Iterable
from dataclasses import replace

import networkx as nx

from soar.runtime.graph import Graph, Node


class Fusion:
    """Merges kernels by relabelling `Node.kernel`. A node that has no label yet starts as a kernel of its own."""

    def __init__(self, graph: Graph) -> None:
        nodes = [node for node in graph.nodes() if not node.is_static and node.op != "input"]
        if nodes[0].kernel is None:
            _copy_shared_takes(graph)
            nodes = [node for node in graph.nodes() if not node.is_static and node.op != "input"]
            for number, node in enumerate(nodes):
                node.kernel = number
        self.nodes = nodes
        self.users = graph.users()
        self._members: dict[int | None, list[Node]] = {}
        self._order = nx.DiGraph()  # an edge from each kernel to those that read its results
        for node in nodes:
            self._members.setdefault(node.kernel, []).append(node)
            self._order.add_node(node.kernel)
            producers = {source.kernel for source in node.inputs} - {None, node.kernel}
            self._order.add_edges_from((producer, node.kernel) for producer in producers)

    def members(self, node: Node) -> list[Node]:
        """Returns the nodes of the kernel that holds `node`."""
        return self._members[node.kernel]

    def readers(self, node: Node) -> list[Node]:
        """Returns the nodes of any kernel that read `node`. Unlike `users`, it leaves out the graph's caller."""
        return [user for user in self.users[node] if user.op != "output"]

    def is_stored(self, node: Node) -> bool:
        return any(user.kernel != node.kernel for user in self.users[node])

    def is_rowwise(self, node: Node) -> bool:
        return all(member.traits.kind == "row" for member in self.members(node))

    def merge(self, first: Node, second: Node) -> str | None:
        """Makes one kernel of two, or says why that cannot be."""
        kept, gone = first.kernel, second.kernel
        if self._has_detour(kept, gone) or self._has_detour(gone, kept):
            return "another kernel must run between the two"
        self._order.add_edges_from([(other, kept) for other in self._order.predecessors(gone) if other != kept])
        self._order.add_edges_from([(kept, other) for other in self._order.successors(gone) if other != kept])
        self._order.remove_node(gone)
        for node in self._members.pop(gone):
            node.kernel = kept
            self._members[kept].append(node)
        return None

    def _has_detour(self, start: int | None, end: int | None) -> bool:
        return any(nx.has_path(self._order, step, end) for step in self._order.successors(start) if step != end)

    def kernels(self) -> list[list[Node]]:
        """Returns each kernel's nodes, with kernels and nodes in an order that can run."""
        place = {node: index for index, node in enumerate(self.nodes)}
        members = {kernel: sorted(nodes, key=place.__getitem__) for kernel, nodes in self._members.items()}
        order = nx.lexicographical_topological_sort(self._order, lambda kernel: place[members[kernel][0]])
        return [members[kernel] for kernel in order]


def group_sizes(nodes: Iterable[Node]) -> set[int]:
    """Returns the numbers of columns that these nodes reduce over."""
    return {node.attrs["group"] for node in nodes if "group" in node.attrs}


def _copy_shared_takes(graph: Graph) -> None:
    """Gives each reader of a take its own, which costs nothing inside its load. Those of a matmul are its results."""
    for node, users in graph.users().items():
        if node.op == "take" and not node.is_static and node.inputs[0].op != "linear":
            for user in users[1:]:
                copy = replace(node, inputs=list(node.inputs))
                user.inputs = [copy if source is node else source for source in user.inputs]

"""The graph that passes rewrite, artifacts store and the CPU backend runs.

An activation is a matrix with a row for each token, and every op but attention works on each row alone.
`soar.ops` describes the ops, and `soar.runtime.graph.reference` computes them.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from soar.runtime.graph.columns import Columns

TOKENS = "T"  # the rows of the body: one for each token in the step
LOGIT_ROWS = "R"  # the rows of the head: one for each token whose logits are wanted
COLLECTIVES = ("broadcast", "all_reduce", "all_gather")  # the ops by which the ranks of a split model communicate


@dataclass(eq=False, repr=False)
class Node:
    """One op and its result. `shape` is (TOKENS or LOGIT_ROWS, width), or else a weight's own."""

    op: str
    inputs: list["Node"]
    shape: tuple[Any, ...]
    dtype: str  # as stored; arithmetic is in float32
    attrs: dict[str, Any] = field(default_factory=dict)
    module: str = ""  # the path of the model's module that it came from
    kernel: int | None = None  # nodes with the same number are fused
    lines: tuple[str, ...] = ()  # the lines of the model's source that it came from, each as package/file.py:12

    @property
    def rows(self) -> str | None:
        return self.shape[0] if isinstance(self.shape[0], str) else None

    @property
    def is_static(self) -> bool:
        """Whether the value is known before any request arrives."""
        return self.rows is None

    @property
    def width(self) -> int:
        """The number of columns. For a weight, the number of columns that it produces or applies to."""
        return self.shape[0] if self.is_static else self.shape[1]

    def __repr__(self) -> str:
        return f"<{self.op} {self.dtype}{list(self.shape)} {self.module}>"


@dataclass
class Graph:
    output: Node  # the logits

    def nodes(self) -> list[Node]:
        return in_order([self.output])

    def users(self) -> dict[Node, list[Node]]:
        users = defaultdict(list)
        for node in self.nodes():
            for source in dict.fromkeys(node.inputs):
                users[source].append(node)
        return users

    def to_json(self) -> list[dict[str, Any]]:
        number = {node: i for i, node in enumerate(self.nodes())}
        return [
            vars(node)
            | {
                "inputs": [number[source] for source in node.inputs],
                "attrs": {key: value.to_json() if key == "columns" else value for key, value in node.attrs.items()},
            }
            for node in number
        ]

    @classmethod
    def from_json(cls, data: list[dict[str, Any]]) -> "Graph":
        nodes: list[Node] = []
        for entry in data:
            attrs = {key: _decode_attribute(key, value) for key, value in entry["attrs"].items()}
            inputs = [nodes[i] for i in entry["inputs"]]
            node = Node(**entry)
            nodes.append(replace(node, inputs=inputs, shape=tuple(node.shape), attrs=attrs, lines=tuple(node.lines)))
        return cls(nodes[-1])


def _decode_attribute(key: str, value: Any) -> Any:
    if key == "columns":
        return Columns.from_json(value)
    return tuple(value) if isinstance(value, list) else value


def in_order(roots: Iterable[Node]) -> list[Node]:
    """The roots and all that they depend on, each after its inputs."""
    done: dict[Node, None] = {}
    stack = list(roots)[::-1]  # a deep model would overflow Python's own stack
    while stack:
        pending = [source for source in stack[-1].inputs if source not in done]
        if pending:
            stack.extend(reversed(pending))
        else:
            done[stack.pop()] = None
    return list(done)

"""The graph that passes rewrite, artifacts store and the CPU backend runs.

An activation is a matrix with a row for each token, and only attention, `causal_conv` and `recurrence` read other
rows than their own. A graph's inputs and outputs have names, by which its caller binds them. `op_table` lists the ops.
"""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from soar.runtime.graph.columns import Columns
from soar.runtime.graph.dtypes import ITEM_BYTES
from soar.runtime.graph.op_table import OPS, Op

TOKENS = "T"  # the rows of the body: one for each token in the step
LOGIT_ROWS = "R"  # the rows of the head: one for each token whose logits are wanted
LOGITS = "logits"  # the output of a language model
HIDDEN = "hidden"  # its last hidden states: an output if it has an MTP head, and the head's input and output
ALLOWS_FP8_INPUT = "allows_fp8_input"  # the attribute of a `linear` whose input steps of many rows may round
COLLECTIVES = tuple(name for name, op in OPS.items() if op.kind == "collective")


@dataclass(eq=False, repr=False)
class Node:
    """One op and its result. An activation's `shape` is the name of its rows, such as TOKENS, and its width."""

    op: str
    inputs: list["Node"]
    shape: tuple[Any, ...]
    dtype: str  # as stored; arithmetic is in float32
    attrs: dict[str, Any] = field(default_factory=dict)
    module: str = ""  # the path of the model's module that it came from
    kernel: int | None = None  # nodes with the same number are fused
    lines: tuple[str, ...] = ()  # the lines of the model's source that it came from, each as package/file.py:12

    @property
    def traits(self) -> Op:
        return OPS[self.op]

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

    @property
    def nbytes(self) -> int:
        """The size of a static value in its own dtype."""
        return math.prod(self.shape) * ITEM_BYTES[self.dtype]

    @property
    def extras(self) -> dict[str, "Node"]:
        """The optional inputs, which come last, by the names that the attribute `extras` gives them."""
        names = self.attrs.get("extras", ())
        return dict(zip(names, self.inputs[len(self.inputs) - len(names) :], strict=True))

    def __repr__(self) -> str:
        return f"<{self.op} {self.dtype}{list(self.shape)} {self.module}>"


@dataclass(slots=True)  # so that a pass which misnames a field fails
class Graph:
    """A computation, which is whatever its outputs depend on. Each output is a computed node, under one name only."""

    outputs: dict[str, Node]

    def nodes(self) -> list[Node]:
        return in_order(self.outputs.values())

    def inputs(self) -> dict[str, Node]:
        return {node.attrs["name"]: node for node in self.nodes() if node.op == "input"}

    def leading_to_kv(self) -> set[Node]:
        """Returns the writes to the KV pool, and all that they depend on."""
        return set(in_order(node for node in self.nodes() if node.op == "write_kv"))

    def users(self) -> dict[Node, list[Node]]:
        """Returns each node's readers. An `output` node stands for the caller, so no pass can fuse an output away."""
        callers = [
            Node("output", [node], node.shape, node.dtype, {"name": name}) for name, node in self.outputs.items()
        ]
        users = defaultdict(list)
        for node in self.nodes() + callers:
            for source in dict.fromkeys(node.inputs):
                users[source].append(node)
        return users

    def to_json(self) -> dict[str, Any]:
        numbers = {node: number for number, node in enumerate(self.nodes())}
        nodes = [
            vars(node)
            | {
                "inputs": [numbers[source] for source in node.inputs],
                "attrs": {key: value.to_json() if key == "columns" else value for key, value in node.attrs.items()},
            }
            for node in numbers
        ]
        return {"nodes": nodes, "outputs": {name: numbers[node] for name, node in self.outputs.items()}}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Graph":
        nodes: list[Node] = []
        for entry in data["nodes"]:
            attrs = {key: _decode_attribute(key, value) for key, value in entry["attrs"].items()}
            inputs = [nodes[i] for i in entry["inputs"]]
            node = Node(**entry)
            nodes.append(replace(node, inputs=inputs, shape=tuple(node.shape), attrs=attrs, lines=tuple(node.lines)))
        return cls({name: nodes[number] for name, number in data["outputs"].items()})


def _decode_attribute(key: str, value: Any) -> Any:
    if key == "columns":
        return Columns.from_json(value)
    return tuple(value) if isinstance(value, list) else value


def in_order(roots: Iterable[Node]) -> list[Node]:
    """Returns the roots and all that they depend on, each after its inputs."""
    done: dict[Node, None] = {}
    stack = list(roots)[::-1]  # a deep model would overflow Python's own stack
    while stack:
        pending = [source for source in stack[-1].inputs if source not in done]
        if pending:
            stack.extend(reversed(pending))
        else:
            done[stack.pop()] = None
    return list(done)

"""Builds a rank's share of a value: the nodes that compute just some of its columns, back to the matmuls before it.

A share is named by an index [ranks, columns], whose row r lists the columns that rank r wants. All ranks run the same
nodes, so only the choice of weights may differ between them.
"""

from dataclasses import replace

import numpy as np

from soar import ops
from soar.runtime.graph import Node
from soar.runtime.graph.pointwise import POINTWISE


class StaysWhole(Exception):
    """A value cannot be shared out. The message says why."""


class Shares:
    """Builds shares. It changes no node, so whatever else reads the whole value still gets it."""

    def __init__(self, inner: set[Node]) -> None:
        self._inner = inner  # what follows from a block's first matmuls. Every rank has the whole of all else.
        self._built: dict[tuple[Node, bytes], Node] = {}
        self._joint: dict[Node, np.ndarray] = {}  # the columns of a node that are computed together, for all readers

    def of(self, node: Node, index: np.ndarray) -> Node:
        key = node, index.tobytes()
        if key not in self._built:
            self._built[key] = self._compute(node, index) if node in self._inner else _choose(node, index)
        return self._built[key]

    def _compute(self, node: Node, index: np.ndarray) -> Node:
        if (part := self._part_of_joint(node, index)) is not None:
            return part
        match node.op:
            case "linear":
                return _matmul(node, index)
            case "take":
                columns, places = _cover(node, node.attrs["columns"].index[index])
                return ops.take(self.of(node.inputs[0], columns), places)
            case "concat":
                return self._concat(node, index)
            case "mean" | "sum":
                return _like(node, index, self.of(node.inputs[0], _spread(index, node.attrs["group"])))
            case "norm" | "rotary":
                columns, places = _cover(node, index, node.attrs["group" if node.op == "norm" else "head_size"])
                return ops.take(_like(node, columns, self.of(node.inputs[0], columns), *node.inputs[1:]), places)
            case "attention":
                return self._attention(node, index)
            case "causal_conv":
                x, taps = node.inputs
                by_tap = np.hstack([index + first for first in range(0, taps.width, x.width)])
                return _like(node, index, self.of(x, index), _choose(taps, by_tap))
            case "recurrence":
                return self._recurrence(node, index)
        if node.op not in POINTWISE or any(each.width == 1 and each in self._inner for each in node.inputs):
            raise _spans_ranks(node)
        return _like(node, index, *(each if each.width == 1 else self.of(each, index) for each in node.inputs))

    def _concat(self, node: Node, index: np.ndarray) -> Node:
        (columns, places), parts, first = _cover(node, index), [], 0
        for source in node.inputs:
            own = _on_every_rank(node, (columns >= first) & (columns < first + source.width))
            parts += [self.of(source, columns[:, own] - first)] if own.any() else []
            first += source.width
        return ops.take(ops.concat(parts), places)

    def _attention(self, node: Node, index: np.ndarray) -> Node:
        """Builds a share of attention. With fewer KV heads than ranks, several ranks compute the same one."""
        (q, k), head_size, value_size = node.inputs[:2], node.attrs["head_size"], node.attrs["value_size"]
        columns, places = _cover(node, index, value_size)
        heads = columns[:, ::value_size] // value_size
        kv_heads = _key_heads(node, heads, q.width // k.width)
        wanted = [_spread(heads, head_size), _spread(kv_heads, head_size), _spread(kv_heads, value_size)]
        wanted += [_spread(heads, extra.width * value_size // node.width) for extra in node.extras.values()]
        part = _like(node, columns, *map(self.of, node.inputs, wanted))
        part.attrs = node.attrs | {"kv_heads": kv_heads.shape[1]}
        return ops.take(part, places)

    def _recurrence(self, node: Node, index: np.ndarray) -> Node:
        """Builds a share of a recurrence, by heads. A single head is split by its values, which never meet."""
        key_size, value_size = node.attrs["key_size"], node.attrs["value_size"]
        columns, places = _cover(node, index, value_size if node.width > value_size else 1)
        own_size = min(value_size, columns.shape[1])
        heads = columns[:, ::own_size] // value_size
        sharing = node.width // value_size // (node.inputs[1].width // key_size)
        keys = _spread(_key_heads(node, heads, sharing), key_size)
        head_keys = _spread(heads, key_size)
        decays = {"head": heads, "key": head_keys, "value": columns}[node.attrs["decay_per"]]
        values = (columns % value_size).reshape(len(index), -1, own_size).repeat(key_size, 1)
        extras = {"beta": heads, "rates": (head_keys[..., None] * value_size + values).reshape(len(index), -1)}
        wanted = [keys, keys, columns, decays, *(extras[name] for name in node.extras)]
        self._join(node.inputs[:3], wanted[:3])
        part = _like(node, columns, *map(self.of, node.inputs, wanted))
        part.attrs = node.attrs | {"value_size": own_size}
        return ops.take(part, places)

    def _join(self, nodes: list[Node], wanted: list[np.ndarray]) -> None:
        """Has the shares of some takes of one node come from one share of it, so that a convolution stays one."""
        sources, columns = zip(*map(ops.untake, nodes), strict=True)
        if len(set(sources)) == 1:
            joined = np.hstack([own[index] for own, index in zip(columns, wanted, strict=True)])
            self._joint[sources[0]] = _cover(sources[0], joined)[0]

    def _part_of_joint(self, node: Node, index: np.ndarray) -> Node | None:
        joint = self._joint.get(node, index)
        if np.array_equal(joint, index):
            return None
        places = np.searchsorted(joint[0], index[0]).clip(max=joint.shape[1] - 1)
        return ops.take(self.of(node, joint), places) if np.array_equal(joint[:, places], index) else None


def _key_heads(node: Node, heads: np.ndarray, sharing: int) -> np.ndarray:
    """Returns each rank's heads of keys, each of which serves so many neighbours among all the heads."""
    key_heads, readers = _cover(node, heads // sharing)
    if np.ptp(np.bincount(readers)):
        raise StaysWhole("a rank's key heads would serve unequal numbers of heads")
    return key_heads


def _matmul(node: Node, index: np.ndarray) -> Node:
    """Builds a share of a matmul. A rank has the same rows of every expert."""
    x, matrix, *indexing = node.inputs
    columns = ops.columns_of_one_pick(node, index)
    if columns is None:
        raise _spans_ranks(node)
    return _like(node, index, x, _choose(matrix, ops.rows_of_every_expert(node, columns)), *indexing)


def _choose(whole: Node, index: np.ndarray) -> Node:
    """Returns columns of a value that every rank has, such as a weight or the cosines of rotary."""
    source, columns = ops.untake(whole)
    index = columns[index]
    if (index != index[0]).any() and source.op == "constant":
        return ops.constant(_on_every_rank(whole, np.array(source.attrs["values"])[index]))
    if (index != index[0]).any() and source.is_static and ops.weight_names(source):
        return ops.shard(source, index)
    if (index != index[0]).any() and source.op == "lookup" and source.inputs[0].is_static:
        return _look_up_pieces(source, index)
    return ops.take(source, _on_every_rank(whole, index))


def _look_up_pieces(lookup: Node, index: np.ndarray) -> Node:
    """Returns columns of a lookup, such as of experts' biases, if rank r wants only the r-th piece of each row."""
    (table, ids), ranks = lookup.inputs, len(index)
    piece, rest = divmod(table.shape[1], ranks)
    if rest or (index // piece % ranks != np.arange(ranks)[:, None]).any():
        raise _spans_ranks(lookup)
    within = _on_every_rank(lookup, index // table.shape[1] * piece + index % piece)
    return ops.take(ops.lookup(ops.shard_inputs(table, ranks), ids), within)


def _cover(node: Node, index: np.ndarray, group: int = 1) -> tuple[np.ndarray, np.ndarray]:
    """Returns each rank's columns of the whole groups that hold `index`, and where `index` lies in them."""
    groups, places = zip(*(np.unique(row // group, return_inverse=True) for row in index), strict=True)
    within = _on_every_rank(node, np.stack(places) * group + index % group)
    return _spread(np.stack(groups), group), within


def _spread(groups: np.ndarray, size: int) -> np.ndarray:
    return (groups[:, :, None] * size + np.arange(size)).reshape(len(groups), -1)


def _on_every_rank(node: Node, rows: np.ndarray) -> np.ndarray:
    if (rows != rows[0]).any():
        raise _spans_ranks(node)
    return rows[0]


def _spans_ranks(node: Node) -> StaysWhole:
    return StaysWhole(f"the {node.op} in {node.module} works across the columns of several ranks")


def _like(node: Node, index: np.ndarray, *inputs: Node) -> Node:
    return replace(node, inputs=list(inputs), shape=(node.rows, index.shape[1]))

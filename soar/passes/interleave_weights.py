"""Reorders the rows of weights, so that columns which are used together come out of a matmul side by side.

Gate rows alternate with up rows, each rotary pair is adjacent, and Q, K and V each fill one range.
"""

from dataclasses import replace
from itertools import combinations

import numpy as np

from soar import ops
from soar.passes.canonicalise import compose_takes
from soar.passes.matcher import op
from soar.passes.rewrite import Match, Outcome, Report, rewrite, rule
from soar.runtime.graph import Graph, Node
from soar.runtime.graph.pointwise import POINTWISE


@rule(op("attention"))
def skip_head_order(m: Match) -> Outcome:
    """Drops a reordering that queries and keys share, since their dot product is the same in any order."""
    takes = m.root.inputs[:2]
    if any(take.op != "take" or take.inputs[0].op != "rotary" for take in takes):
        return None
    orders = [_order_in_groups(take, m.root.attrs["head_size"]) for take in takes]
    if orders[0] is None or orders[1] is None or (np.vstack([orders[0], orders[1]]) != orders[0][0]).any():
        return "queries and keys order their heads differently"
    return replace(m.root, inputs=[*(take.inputs[0] for take in takes), *m.root.inputs[2:]])


def _order_in_groups(take: Node, group: int) -> np.ndarray | None:
    """Returns the order within each group of columns, if the take moves no column out of its group."""
    source, index = ops.untake(take)
    if len(index) != source.width:
        return None
    order = index.reshape(-1, group) - np.arange(0, len(index), group)[:, None]
    return order if (np.sort(order) == np.arange(group)).all() else None


@rule(op("take", "x"))
def take_before_arithmetic(m: Match) -> Outcome:
    """Moves takes towards the matmul, past its bias and a norm of each head."""
    x, readers = m["x"], m.users[m["x"]]
    if x.op in ("linear", "take") or not (matmul := _matmul_before(x)) or not _share_out(readers):
        return None
    if any(ops.columns_of_one_pick(matmul, take.attrs["columns"].index) is None for take in readers):
        return None
    if x.op == "norm" and any(_order_in_groups(take, x.attrs["group"]) is None for take in readers):
        return "it would mix the groups of a norm"
    return {take: _on_columns(x, take) for take in readers}


def _matmul_before(node: Node) -> Node | None:
    if node.op == "linear":
        return node
    activations = [source for source in node.inputs if not _is_stored(source)]
    passes_through = (node.op in ("norm", "take") or node.op in POINTWISE) and len(activations) == 1
    return _matmul_before(activations[0]) if passes_through else None


def _is_stored(node: Node) -> bool:
    """Whether it is a weight, or is looked up in one as experts' biases are."""
    source, _ = ops.untake(node)
    return source.is_static or (source.op == "lookup" and source.inputs[0].is_static)


def _share_out(readers: list[Node]) -> bool:
    """Whether the readers are all takes, and no column goes to two places."""
    if any(reader.op != "take" for reader in readers):
        return False
    return np.bincount(np.concatenate([reader.attrs["columns"].index for reader in readers])).max() == 1


def _on_columns(node: Node, take: Node) -> Node:
    index = take.attrs["columns"].index
    inputs = [source if source.width == 1 else ops.take(source, index) for source in node.inputs]
    return replace(node, inputs=inputs, shape=take.shape)


@rule(op("linear"))
def order_rows_by_reader(m: Match) -> Outcome:
    """Orders the rows of the weights. Experts are all ordered alike, so readers must treat all picks alike."""
    readers = m.users[m.root]
    if not readers or not _share_out(readers):
        return None
    readers = sorted(readers, key=lambda reader: reader.attrs["columns"].index.min())
    pair = next((pair for pair in combinations(readers, 2) if _meet(*pair, m.users)), ())
    readers = [*pair, *(reader for reader in readers if reader not in pair)]
    picks = ops.picks_apart(m.root)
    found = (ops.columns_of_one_pick(m.root, reader.attrs["columns"].index) for reader in readers)
    wanted = [columns for columns in found if columns is not None]
    if len(wanted) < len(readers):
        return None
    places = np.split(np.arange(sum(map(len, wanted))), np.cumsum([len(columns) for columns in wanted])[:-1])
    if pair:
        places[:2] = (np.arange(half, 2 * len(wanted[0]), 2) for half in (0, 1))
    order = np.concatenate(wanted)[np.argsort(np.concatenate(places))]
    if np.array_equal(order, np.arange(m.root.width // picks)):
        return None
    x, matrix, *indexing = m.root.inputs
    inputs = [x, ops.take(matrix, ops.rows_of_every_expert(m.root, order)), *indexing]
    ordered = replace(m.root, inputs=inputs, shape=(m.root.rows, picks * len(order)), lines=())
    firsts = np.arange(picks)[:, None] * len(order)
    return {reader: ops.take(ordered, firsts + place) for reader, place in zip(readers, places, strict=True)}


def _meet(first: Node, second: Node, users: dict[Node, list[Node]]) -> bool:
    """Whether pointwise ops combine the two, column by column."""

    def reach(node: Node) -> set[Node]:
        return {node}.union(*(reach(user) for user in users[node] if user.op in POINTWISE))

    return first.width == second.width and bool(reach(first) & reach(second))


@rule(op("take", op("norm", "x", name="norm")), shares=True)
def normalise_again(m: Match) -> Outcome:
    """Gives a reader its own copy of a norm that another reads in another order, so that one kernel can do both."""
    if len(m.users[m["norm"]]) == 1 or _order_in_groups(m.root, m["norm"].attrs["group"]) is None:
        return None
    return replace(m["norm"], inputs=[replace(m.root, inputs=[m["x"]], dtype=m["x"].dtype)])


def interleave_weights(graph: Graph, report: Report) -> Graph:
    graph = rewrite(graph, [skip_head_order, take_before_arithmetic, compose_takes], report)
    return rewrite(graph, [order_rows_by_reader, normalise_again], report)

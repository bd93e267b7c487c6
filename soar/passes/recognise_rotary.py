"""Finds rotary embeddings by where their columns go, however the model slices and joins them.

The `rotary` op turns neighbouring columns, so a match becomes take, rotary, take back. `interleave_weights` removes
both takes.
"""

import numpy as np

from soar import ops
from soar.passes.canonicalise import compose_takes, merge_equal_nodes
from soar.passes.matcher import Found, match, maybe, op
from soar.passes.rewrite import Match, Outcome, Report, rewrite, rule
from soar.runtime.graph import Graph, Node

STRAIGHT = op("mul", "x", op("take", name="cos"))
CROSSED = op("mul", op("take", op("concat"), name="partner"), op("take", name="sin"))
FIRST_HALF = op("sub", op("mul", "x1", "cos"), op("mul", "x2", "sin"))
SECOND_HALF = op("add", op("mul", "x2", "cos"), op("mul", "x1", "sin"))


@rule(op("add", STRAIGHT, CROSSED))
def rotary(m: Match) -> Outcome:
    """Matches x * cos + partner * sin, where a pair's first column has the second, negated, as its partner."""
    (source, own), (cos, angle), (sin, sin_angle) = (ops.untake(m[name]) for name in ("x", "cos", "sin"))
    signed = _signed_columns(m["partner"], source)
    if signed is None or any(node.is_static for node in (source, cos, sin)):
        return "the crossed term is not made of the same columns"
    partner, negated = signed
    place = np.full(source.width, -1)
    place[own] = np.arange(len(own))
    first = np.flatnonzero(negated)
    second = place[partner[first]]
    order = np.stack([first, second], 1).ravel()
    if not np.array_equal(np.sort(order), np.arange(len(own))) or not np.array_equal(partner[second], own[first]):
        return "its columns do not form pairs"
    turned = _turned(ops.take(source, own[order]), m.root.dtype, (cos, angle[order]), (sin, sin_angle[order]))
    return turned if isinstance(turned, str) else ops.take(turned, np.argsort(order))


@rule(FIRST_HALF)
def rotary_by_halves(m: Match) -> Outcome:
    """Matches x1 * cos - x2 * sin, where the model also computes x2 * cos + x1 * sin."""
    nearby = (user for product in m.users[m["x1"]] for user in m.users[product])
    twin = next((node for node in nearby if any(match(SECOND_HALF, node, Found(m.captures, ())))), None)
    (source, first), (other, second) = ops.untake(m["x1"]), ops.untake(m["x2"])
    (cos, angle), (sin, sin_angle) = ops.untake(m["cos"]), ops.untake(m["sin"])
    if twin is None or other is not source or any(node.is_static for node in (source, cos, sin)):
        return None
    if not len(first) == len(second) == len(angle) == len(sin_angle):
        return "its columns do not form pairs"
    pairs = ops.take(source, np.stack([first, second], 1))
    turned = _turned(pairs, m.root.dtype, (cos, angle.repeat(2)), (sin, sin_angle.repeat(2)))
    if isinstance(turned, str):
        return turned
    return {half: ops.take(turned, np.arange(odd, pairs.width, 2)) for odd, half in enumerate((m.root, twin))}


@rule(op("concat"))
def rejoin_halves(m: Match) -> Outcome:
    return ops.rejoined(m.root, "rotary")


def _turned(pairs: Node, dtype: str, *functions: tuple[Node, np.ndarray]) -> Node | str:
    """Returns the rotary of `pairs`, given the cosines and then the sines, each with the angle of every column."""
    (cos, _), (sin, _) = functions
    in_turn = np.tile(np.arange(cos.width).repeat(2), pairs.width // (2 * cos.width))
    if sin.width != cos.width or not all(np.array_equal(angle, in_turn) for _, angle in functions):
        return "the pairs of a head do not take the angles in turn"
    angles = ops.concat([cos, sin])
    angles.module, angles.lines = cos.module, cos.lines
    return ops.rotary(pairs, angles, 2 * cos.width, dtype)


def _signed_columns(node: Node, source: Node) -> tuple[np.ndarray, np.ndarray] | None:
    """Returns for each column of `node` the column of `source` that it copies, and whether it is negated."""
    if node is source:
        return np.arange(node.width), np.zeros(node.width, bool)
    if node.op not in ("take", "concat", "neg"):
        return None
    parts = [part for each in node.inputs if (part := _signed_columns(each, source))]
    if len(parts) < len(node.inputs):
        return None
    columns, negated = map(np.concatenate, zip(*parts, strict=True))
    if node.op == "take":
        return columns[node.attrs["columns"].index], negated[node.attrs["columns"].index]
    return columns, negated ^ (node.op == "neg")


@rule(op("take", op("concat", maybe("take", op("rotary", name="rotary"), name="turned"), "source")))
def partial_rotary(m: Match) -> Outcome:
    """Takes into the rotary op the columns that a model joins to each head unturned."""
    narrow, source, index = m["rotary"], m["source"], m.root.attrs["columns"].index
    origin, turned = ops.untake(narrow.inputs[0])
    heads, size = narrow.width // narrow.attrs["head_size"], narrow.attrs["head_size"]
    if origin is not source or len(index) % (2 * heads):
        return "the unturned columns come from elsewhere, or do not form pairs"
    if m["turned"].width != narrow.width:
        return "some turned columns are dropped or repeated"
    by_head = index.reshape(heads, -1)
    first, rest = by_head[:, :size], by_head[:, size:] - narrow.width
    if not np.array_equal(first.ravel(), np.arange(narrow.width)) or (rest < 0).any():
        return "the turned columns do not come first in each head"
    columns = np.hstack([turned.reshape(heads, size), rest])
    whole = ops.rotary(ops.take(source, columns), narrow.inputs[1], by_head.shape[1], narrow.dtype)
    back = np.arange(len(index)).reshape(heads, -1)
    back[:, :size] = back[:, :size].ravel()[ops.untake(m["turned"])[1]].reshape(heads, size)
    return ops.take(whole, back)


def recognise_rotary(graph: Graph, report: Report) -> Graph:
    return merge_equal_nodes(
        rewrite(graph, [rotary, rotary_by_halves, rejoin_halves, partial_rotary, compose_takes], report)
    )

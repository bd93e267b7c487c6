"""Finds the weighted sum of a token's experts, and folds it into their last matmul."""

from dataclasses import replace
from functools import reduce

import numpy as np

from soar import ops
from soar.passes.matcher import maybe, op
from soar.passes.rewrite import Match, Outcome, Report, rewrite, rule
from soar.runtime.graph import Graph, Node

WEIGHTED_SUM = op("sum", maybe("take", op("mul", "picks", "spread", name="weighted"), name="regrouped"))


@rule(WEIGHTED_SUM)
def sum_in_matmul(m: Match) -> Outcome:
    shares, picks = _shares(m), m["picks"]
    if shares is None:
        return None
    if not ops.is_indexed(picks) or len(m.users[picks]) > 1:
        return "something comes between the matmul and the sum"
    x, matrix, ids, *summed = picks.inputs
    if summed or ids.width != shares.width:
        return "the sum is not over the matmul's picks"
    total = ops.indexed_linear(x, matrix, ids, picks.attrs["experts"], shares)
    return replace(total, dtype=m.root.dtype, module=picks.module)


@rule(WEIGHTED_SUM)
def add_picks(m: Match) -> Outcome:
    """Spells the sum out, since a row kernel reads whole picks far faster than a column of each."""
    if (shares := _shares(m)) is None:
        return None
    terms = [
        ops.pointwise("mul", [ops.take(m["picks"], columns), ops.take(shares, [pick])], "float32")
        for pick, columns in enumerate(np.arange(m["picks"].width).reshape(shares.width, -1))
    ]
    return replace(reduce(lambda *pair: ops.pointwise("add", pair, "float32"), terms), dtype=m.root.dtype)


def _shares(m: Match) -> Node | None:
    """Returns the factor of each pick, if the sum is of picks that lie side by side after an indexed matmul."""
    count, width = m.root.attrs["group"], m.root.width
    if m["picks"].width != count * width or m["spread"].is_static or not _follows_experts(m["picks"]):
        return None
    source, spread = ops.untake(m["spread"])
    spread = np.broadcast_to(spread, count * width).reshape(count, width)
    by_column = np.arange(count * width).reshape(count, width).T.ravel()
    regrouped, columns = ops.untake(m["regrouped"])
    if regrouped is not m["weighted"] or not np.array_equal(columns, by_column) or np.ptp(spread, axis=1).any():
        return None
    return ops.take(source, spread[:, 0])


def _follows_experts(node: Node) -> bool:
    """Whether it comes from an indexed matmul, by row ops that keep its width."""
    if node.traits.kind != "row":
        return ops.is_indexed(node)
    return any(_follows_experts(each) for each in node.inputs if not each.is_static and each.width == node.width)


def sum_experts(graph: Graph, report: Report) -> Graph:
    return rewrite(graph, [sum_in_matmul, add_picks], report)

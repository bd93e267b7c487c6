"""Gives equal arithmetic one spelling, so that later rules need to know only that one."""

from collections.abc import Hashable

import numpy as np

from soar import ops
from soar.passes.matcher import op
from soar.passes.rewrite import Match, Outcome, Report, rewrite, rule
from soar.runtime.graph import Graph, Node


@rule(op("take", op("take", "x")), shares=True)
def compose_takes(m: Match) -> Outcome:
    return ops.take(m.root.inputs[0], m.root.attrs["columns"].index)


@rule(op("mul", "x", op("constant", name="factor")))
def drop_unit_factor(m: Match) -> Outcome:
    return m["x"] if ops.scalar_value(m["factor"]) == 1 and m["x"].dtype != "int32" else None


@rule(op("mul", "x", "x"))
def square_self_product(m: Match) -> Outcome:
    return ops.pointwise("square", [m["x"]], m.root.dtype)


@rule(op("div", "x", op("sqrt", "y")))
def multiply_by_rsqrt(m: Match) -> Outcome:
    return ops.pointwise("mul", [m["x"], ops.pointwise("rsqrt", [m["y"]], "float32")], m.root.dtype)


@rule(op("pointwise"))
def compute_before_repeating(m: Match) -> Outcome:
    """Turns f(repeat(x)) into repeat(f(x)). Besides saving work, this shows which columns are equal."""
    wide = [operand for operand in m.root.inputs if operand.width > 1]
    if len(wide) != 1 or wide[0].op != "take" or wide[0].width <= wide[0].inputs[0].width:
        return None
    source, index = ops.untake(wide[0])
    operands = [source if operand is wide[0] else operand for operand in m.root.inputs]
    return ops.take(ops.pointwise(m.root.op, operands, m.root.dtype), index)


@rule(op("mul", "x", op("constant", name="factors")))
def multiply_before_repeating(m: Match) -> Outcome:
    """Shortens factors that repeat themselves, as the frequencies do for each axis of a multimodal rotary."""
    if m["x"].width > 1 or m["x"].is_static:
        return None
    factors = np.array(m["factors"].attrs["values"])
    periods = (period for period in range(2, len(factors) // 2 + 1) if len(factors) % period == 0)
    for period in periods:
        if np.resize(factors[:period], len(factors)).tobytes() == factors.tobytes():
            shorter = ops.pointwise("mul", [m["x"], ops.constant(factors[:period])], m.root.dtype)
            return ops.take(shorter, np.arange(len(factors)) % period)
    return None


def merge_equal_nodes(graph: Graph) -> Graph:
    first: dict[Hashable, Node] = {}
    chosen: dict[Node, Node] = {}
    for node in graph.nodes():
        node.inputs = [chosen[source] for source in node.inputs]
        signs = np.signbit(node.attrs.get("values", ())).tobytes()  # -0.0 == 0.0, but their reciprocals differ
        key = (node.op, node.shape, node.dtype, tuple(node.inputs), tuple(node.attrs.items()), signs)
        # Two norms of one value stay two: each then fuses with its own gain, which is cheaper than storing one.
        chosen[node] = node if node.op == "norm" else first.setdefault(key, node)
    return graph


RULES = (
    compose_takes,
    drop_unit_factor,
    square_self_product,
    multiply_by_rsqrt,
    compute_before_repeating,
    multiply_before_repeating,
)


def canonicalise(graph: Graph, report: Report) -> Graph:
    return merge_equal_nodes(rewrite(merge_equal_nodes(graph), RULES, report))

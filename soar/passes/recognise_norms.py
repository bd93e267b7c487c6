"""Finds normalisations that a model spells out. Gains and biases stay pointwise ops."""

import numpy as np

from soar import ops
from soar.passes.matcher import maybe, op
from soar.passes.rewrite import Match, Outcome, Report, rewrite, rule
from soar.runtime.graph import Graph, Node

MEAN_SQUARE = op("mean", op("square", "x"), name="mean")
SCALE = maybe("take", op("rsqrt", op("add", MEAN_SQUARE, op("constant", name="eps"))), name="spread")
CENTRED = op("sub", "x", maybe("take", op("mean", "x", name="mean"), name="spread"))


@rule(op("mul", "x", SCALE))
def rms_norm(m: Match) -> Outcome:
    eps = ops.scalar_value(m["eps"])
    if eps is None:
        return "its epsilon is not one number"
    if not _returns_to_its_group(m["spread"], m["mean"]):
        return "a group's scale is applied to other columns"
    return ops.norm(m["x"], m["mean"].attrs["group"], eps, centred=False)


@rule(op("norm", CENTRED))
def layer_norm(m: Match) -> Outcome:
    group = m.root.attrs["group"]
    if m["mean"].attrs["group"] != group or not _returns_to_its_group(m["spread"], m["mean"]):
        return "the mean and the variance are over different columns"
    return ops.norm(m["x"], group, m.root.attrs["eps"], centred=True)


@rule(op("mul", op("mul", "norm", "gain"), "factor"))
def join_gains(m: Match) -> Outcome:
    """Makes one gain of two, since a matmul can take in only one."""
    if m["norm"].op != "norm" or not (m["gain"].is_static and m["factor"].is_static):
        return None
    gain = ops.pointwise("mul", [m["gain"], m["factor"]], "float32")
    return ops.pointwise("mul", [m["norm"], gain], m.root.dtype)


def _returns_to_its_group(spread: Node, mean: Node) -> bool:
    own_group = np.arange(mean.width).repeat(mean.attrs["group"])
    return mean.width == 1 or np.array_equal(ops.untake(spread)[1], own_group)


def recognise_norms(graph: Graph, report: Report) -> Graph:
    return rewrite(graph, [rms_norm, layer_norm, join_gains], report)

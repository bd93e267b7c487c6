"""Moves the choice of logit rows ahead of the final norm, which then runs only on those rows."""

from dataclasses import replace

from soar import ops
from soar.passes.matcher import op
from soar.passes.rewrite import Match, Outcome, Report, rewrite, rule
from soar.runtime.graph import Graph
from soar.runtime.graph.pointwise import POINTWISE


@rule(op("lookup", "x", "index"))
def look_up_first(m: Match) -> Outcome:
    x = m["x"]
    activations = [source for source in x.inputs if not source.is_static]
    if (x.op != "norm" and x.op not in POINTWISE) or len(activations) != 1 or len(m.users[x]) > 1:
        return None
    inputs = [source if source.is_static else ops.lookup(source, m["index"]) for source in x.inputs]
    return replace(x, inputs=inputs, shape=m.root.shape)


def pick_rows_early(graph: Graph, report: Report) -> Graph:
    return rewrite(graph, [look_up_first], report)

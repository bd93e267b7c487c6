"""Runs a graph's references on the oracle's texts."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from soar.runtime.graph import LOGITS, Graph, reference
from soar.tools.verify.oracle import scored_positions
from soar.tools.verify.routes import Routes, with_routes


class GraphRun(NamedTuple):
    """The scored rows of logits, and the experts that the graph itself would pick."""

    logits: Tensor
    routes: Routes


def run_graph(
    graph: Graph, tensors: Mapping[str, Tensor], texts: list[list[int]], forced: Routes | None = None
) -> GraphRun:
    """With `forced`, each layer uses those experts, whichever it would pick."""
    graph, names = with_routes(graph, forced is not None)
    outputs = []
    for number, text in enumerate(texts):
        inputs = dict.fromkeys(graph.inputs(), torch.arange(len(text)))  # positions, which serve as slots too
        inputs |= {"tokens": torch.tensor(text), "logit_rows": torch.tensor(scored_positions(text))}
        inputs |= zip(names, forced[number], strict=True) if forced else ()
        outputs.append(reference.run(graph, inputs, tensors, reference.WholeSequences([len(text)])))
    return GraphRun(torch.cat([each[LOGITS] for each in outputs]), [[each[name] for name in names] for each in outputs])

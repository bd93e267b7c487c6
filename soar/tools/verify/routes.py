"""Makes two runs of a model pick the same experts, so that the rest of their arithmetic can be compared.

At a near tie, any rounding picks another expert, and that token's logits then differ by far more than rounding does.
So one run is given the other's picks, and its own are judged apart, pooled over the tokens.
"""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from soar import ops
from soar.passes.analysis.routing import routed_matmuls
from soar.runtime.graph import Graph, Node

TIES_FOR_AN_ERROR = 10.0  # the share of picks that may differ, as a multiple of the relative error allowed in logits
MOST_TIES = 0.25
SPARE_TOKENS = 2  # of a layer, whose picks may all differ, as they do when a group of experts loses a near tie

Routes = list[list[Tensor]]  # for each text and each layer of experts, the ids [tokens, picks]


class Picks(NamedTuple):
    """What a layer's experts are given in transformers."""

    ids: Tensor
    shares: Tensor


@contextmanager
def watching_picks(model: nn.Module, forced: Sequence[Picks] = ()) -> Iterator[list[Picks]]:
    """Yields a list that gains each layer's picks as transformers runs. Where `forced` names other experts, it wins."""
    seen: list[Picks] = []

    def see(experts: nn.Module, arguments: Any, keywords: Any) -> tuple[Any, Any]:
        bound = inspect.signature(experts.forward).bind(*arguments, **keywords)
        x, ids, shares, *rest = bound.args
        seen.append(Picks(ids, shares))
        if forced:
            other = forced[len(seen) - 1]
            differs = _strays(ids, other.ids).any(-1, keepdim=True)
            ids, shares = other.ids.where(differs, ids), other.shares.to(shares.dtype).where(differs, shares)
        return (x, ids, shares, *rest), bound.kwargs

    with ExitStack() as hooks:
        for module in model.modules():
            if hasattr(module, "is_transposed"):  # transformers' experts interface sets it
                hooks.enter_context(module.register_forward_pre_hook(see, with_kwargs=True))
        yield seen


def with_routes(graph: Graph, forced: bool) -> tuple[Graph, list[str]]:
    """Returns a copy that also gives each layer's ids, and their names.

    If `forced`, its experts follow the inputs of those names instead. That takes ids that are a `topk`'s own, since
    the shares would not follow any others.
    """
    nodes = graph.nodes()
    names = {ids: f"route:{layer}" for layer, ids in enumerate(routed_matmuls(nodes))}
    copies, outputs = dict[Node, Node](), dict[str, Node]()
    for node in nodes:
        copies[node] = replace(node, inputs=[copies[source] for source in node.inputs])
        if node in names:
            outputs[names[node]] = copies[node]
        if forced and node in names and node.op == "topk":
            copies[node] = ops.graph_input(names[node], node.width, "int32")
    return Graph({name: copies[node] for name, node in graph.outputs.items()} | outputs), list(names.values())


def compare_routes(ours: Routes, theirs: Routes, error: float) -> tuple[bool, str]:
    """Says whether the picks differ no more often than near ties explain, if logits may have this relative error."""
    layers = [zip(*each, strict=True) for each in (ours, theirs)]
    strays = [_strays(torch.cat(one), torch.cat(other)) for one, other in zip(*layers, strict=True)]
    share = min(TIES_FOR_AN_ERROR * error, MOST_TIES)
    counts = [(int(each.sum()), int(share * each.numel()) + SPARE_TOKENS * each.shape[1]) for each in strays]
    worst, limit = max(counts, key=lambda pair: pair[0] / pair[1])
    total = f"{sum(count for count, _ in counts)} of {sum(each.numel() for each in strays)} picks differ"
    return worst <= limit, f"{total}, {worst} in the worst layer (limit {limit})"


def _strays(ids: Tensor, others: Tensor) -> Tensor:
    """Returns which of `others` are not among the same token's `ids`."""
    return (others[..., None] != ids[..., None, :]).all(-1)

"""Lowers the ops that make a tensor with a row for each token, and those that fill in its parts."""

from collections.abc import Callable

import numpy as np
import torch

from soar import ops
from soar.frontend.traced import TracedOp, as_view
from soar.frontend.views import TOKEN_LABEL, Unsupported, View, layout, share_source
from soar.runtime.graph import Node

FILLS = {"zeros": 0, "zeros_like": 0, "new_zeros": 0, "ones": 1, "ones_like": 1, "new_ones": 1}
EMPTIES = ("empty_like", "new_empty")
FACTORIES = frozenset({*FILLS, *EMPTIES})  # they may be given the number of tokens, as a size
UNWRITTEN = "unwritten"  # the op of a node that stands for empty memory, for which a graph is refused


def _empty(call: TracedOp) -> View:
    like = call.args[0]
    if not isinstance(like, View) or like.node.is_static or layout(call.example)[1] is None:
        raise Unsupported("makes a tensor to be filled in place")
    return call.result(Node(UNWRITTEN, [], (like.node.rows, 1), call.dtype))


def _copy(call: TracedOp) -> View:
    if not call.example.is_floating_point():
        raise Unsupported(f"rounds to {call.example.dtype}")
    return as_view(call.args[1]).expanded(*layout(call.example))


def _put_back(call: TracedOp) -> View:
    base, part, *place = call.args
    axis = layout(call.example)[1]
    source, labels = share_source([as_view(base), as_view(part)])
    return _without_unused_parts(View.checked(source, call.target(*labels, *place, **call.kwargs), axis))


def _without_unused_parts(view: View) -> View:
    """Returns the view of only those parts of a concatenation that it has elements of."""
    parts = _parts(view.node)
    owners = np.repeat(np.arange(len(parts)), [part.width for part in parts])
    used = np.unique(owners[view.columns().numpy()])
    new_columns = torch.from_numpy(np.isin(owners, used).cumsum() - 1)
    columns = view.labels % TOKEN_LABEL
    node = ops.concat([parts[number] for number in used])
    return View(node, view.labels - columns + new_columns[columns], view.token_axis)


def _parts(node: Node) -> list[Node]:
    return [part for source in node.inputs for part in _parts(source)] if node.op == "concat" else [node]


LOWERINGS: dict[str, Callable[[TracedOp], View]] = {
    **dict.fromkeys(FILLS, lambda call: call.result(ops.constant(FILLS[call.name]))),
    **dict.fromkeys(EMPTIES, _empty),
    "copy": _copy,
    "slice_scatter": _put_back,
    "select_scatter": _put_back,
}

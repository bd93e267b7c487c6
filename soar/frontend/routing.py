"""Lowers the ops that choose among a token's own values, and the matmuls of the experts that it chose.

Kernels do not check an index. So the only ones admitted come from a `topk` whose range fits what they index.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from soar import ops
from soar.frontend.traced import FLOATS, TracedOp, as_view
from soar.frontend.views import Unsupported, View, layout
from soar.runtime.graph import Node


def choices(index: Node) -> int | None:
    """Returns the number of places among which an index was chosen, or None if no `topk` chose it."""
    if index.op == "topk":
        return index.attrs["group"]
    if index.op not in ("take", "concat", "gather"):
        return None
    counts = [choices(source) for source in index.inputs[: 1 if index.op == "gather" else None]]
    return None if None in counts else max(filter(None, counts))


def _ids(index: Any, places: int) -> Node:
    node = as_view(index).materialise()
    if (count := choices(node)) is None:
        raise Unsupported("indexes with a tensor that does not come straight from topk or argmax")
    if count > places:
        raise Unsupported(f"indexes {places} places with a choice among {count}")
    return node


def _topk(call: TracedOp) -> list[View]:
    if not call.arg(3, "largest", True):
        raise Unsupported("picks the smallest values")
    x, group = as_view(call.args[0]).along_last([call.arg(2, "dim", -1)])
    if not 0 < call.args[1] <= group:
        raise Unsupported("computes with an empty tensor")
    ids = ops.topk(x, group, call.args[1])
    return [View.of(node, *layout(call.example[0])) for node in (ops.gather(x, ids, group), ids)]


def largest(call: TracedOp) -> list[View]:
    """Lowers `max` along an axis, which gives the values and their places."""
    x, group = as_view(call.args[0]).grouped([call.args[1]])
    if (dtype := FLOATS.get(call.example[0].dtype)) is None:
        raise Unsupported(f"computes in {call.example[0].dtype}")
    nodes = ops.reduce("amax", x, group, dtype), ops.topk(x, group, 1)
    return [View.of(node, *layout(call.example[0])) for node in nodes]


def _argmax(call: TracedOp) -> View:
    axis = call.arg(1, "dim")
    x, group = as_view(call.args[0]).grouped([] if axis is None else [axis])
    return call.result(ops.topk(x, group, 1))


def _last_axis_size(x: View, axis: int, index: View) -> int:
    """Returns the size of the last axis of x, if that is the one indexed, and the index matches x in all others."""
    rank = x.labels.ndim
    if x.token_axis == axis % rank or index.token_axis == axis % rank:
        raise Unsupported("mixes tokens")
    if axis % rank != rank - 1:
        raise Unsupported("works along an axis other than the last")
    if x.labels.shape[:-1] != index.labels.shape[:-1] or x.token_axis != index.token_axis:
        raise Unsupported("has an index whose other axes differ from its operand's")
    if not x.node.is_static and x.node.rows != index.node.rows:
        raise Unsupported("mixes tokens")
    return x.labels.shape[-1]


def _gather(call: TracedOp) -> View:
    x, index = as_view(call.args[0]), as_view(call.args[2])
    group = _last_axis_size(x, call.args[1], index)
    return call.result(ops.gather(x.materialise(), _ids(index, group), group))


def _scatter(call: TracedOp) -> View:
    if call.kwargs:
        raise Unsupported("has an option that SOAR does not know")
    x, index, values = (as_view(call.args[place]) for place in (0, 2, 3))
    size = _last_axis_size(x, call.args[1], index)
    base, ids = x.materialise(), _ids(index, size)
    if base.width != size or base.dtype == "int32" or values.node.dtype == "int32":
        raise Unsupported("scatters integers, or into several parts of a token")
    if values.labels.ndim and (values.labels.shape, values.token_axis) != (index.labels.shape, index.token_axis):
        raise Unsupported("has values and an index of different shapes")
    written = values.broadcast(index.labels.shape, index.token_axis)
    chosen, columns = ops.untake(ids)
    is_one_choice = chosen.op == "topk" and chosen.inputs[0].width == chosen.attrs["group"]
    are_distinct = is_one_choice and len(np.unique(columns)) == len(columns)
    if written.width > 1 and not are_distinct:
        raise Unsupported("may write two values to one place")
    if written.width == 1 and are_distinct and ids.width == size:  # as a router with one group of experts does
        return call.result(written)
    return call.result(ops.scatter(base, ids, written))


def index_by_ids(call: TracedOp, table: Any, index: View) -> View:
    """Lowers `table[index]`, for a vector or a matrix that has something for each expert."""
    if isinstance(table, Node):
        return call.result(ops.lookup(table, _ids(index, table.width)))
    vector = as_view(table)
    if not isinstance(table, Tensor | View) or vector.token_axis is not None or vector.labels.ndim != 1:
        raise Unsupported("indexes with a tensor")
    return call.result(ops.gather(vector.materialise(), _ids(index, len(vector.labels)), len(vector.labels)))


def _indexed_linear(call: TracedOp) -> View:
    x, matrix, ids, transposed = call.args
    if not isinstance(matrix, Node):
        raise Unsupported("has experts whose matrices are not plain weights")
    if not all(isinstance(each, View) and each.token_axis == 0 for each in (x, ids)) or x.node.rows != ids.node.rows:
        raise Unsupported("routes something other than the tokens")
    experts, inputs, outputs = len(call.traced.all_input_nodes[1].meta["val"]), x.labels.shape[2], call.example.shape[2]
    attrs = matrix.attrs | {"transposed": True} if transposed else matrix.attrs
    stacked = replace(matrix, shape=(experts * outputs, inputs), dtype=call.dtype, attrs=attrs)
    return call.result(ops.indexed_linear(x.materialise(), stacked, _ids(ids, experts), experts))


LOWERINGS: dict[str, Callable[[TracedOp], Any]] = {
    "topk": _topk,
    "argmax": _argmax,
    "gather": _gather,
    "scatter": _scatter,
    "indexed_linear": _indexed_linear,
}

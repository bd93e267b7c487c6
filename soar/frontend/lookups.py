"""Lowers the ops that read rows by an index: embeddings, tables of positions, and the rows whose logits are wanted."""

from collections.abc import Callable
from typing import Any

import numpy as np

from soar import ops
from soar.frontend import routing
from soar.frontend.traced import TracedOp, as_view
from soar.frontend.views import Unsupported, View
from soar.runtime.graph import LOGIT_ROWS, TOKENS, Node


def _look_up(call: TracedOp, table: Any, rows: Any) -> View:
    index, offset = as_view(rows).materialise(), 0
    if routing.choices(index):
        return routing.index_by_ids(call, table, rows)
    if index.op == "add":
        index, offset = index.inputs[0], int(ops.scalar_value(index.inputs[1]) or 0)
    ids, replacements = ops.unreplace(index)
    if not isinstance(table, Node) or ids.op != "input" or ids.rows != TOKENS or offset < 0:
        raise Unsupported("looks up something other than tokens or positions in a weight")
    if not all(0 <= row < table.width - offset for row in replacements):
        raise Unsupported("looks up a row that its table does not have")
    return call.result(ops.lookup(ops.take(table, np.arange(offset, table.width)), index))


def _index(call: TracedOp) -> View:
    x, (*skipped, rows) = call.args
    if not skipped and (isinstance(x, Node) or routing.choices(as_view(rows).node)):
        return _look_up(call, x, rows)
    index = as_view(rows).materialise()
    if index.op != "input" or index.rows != LOGIT_ROWS or any(each is not None for each in skipped):
        raise Unsupported("indexes with a tensor")
    if not isinstance(x, View) or x.node.rows != TOKENS or x.token_axis != len(skipped):
        raise Unsupported("picks logit rows from something other than tokens")
    return call.result(ops.lookup(x.materialise(), index))


LOWERINGS: dict[str, Callable[[TracedOp], View]] = {
    "embedding": lambda call: _look_up(call, *call.args[:2]),
    "index": _index,
}

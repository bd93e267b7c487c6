"""Lowers comparisons, and what is done with their results. The graph has no truth values, so a mask is 1.0 or 0.0."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from soar import ops
from soar.frontend.traced import TracedOp, as_view
from soar.frontend.views import Unsupported, View, layout

ORDERINGS = ("gt", "ge", "lt", "le")
COMPARISONS = frozenset({*ORDERINGS, "eq", "ne"})


def _order(call: TracedOp) -> View:
    """Lowers an ordering. One with zero is the step function."""
    larger, smaller = call.args if call.name in ("gt", "ge") else call.args[::-1]
    or_equal = call.name in ("ge", "le")
    if ops.scalar_value(as_view(call.args[1]).node) != 0:
        return call.apply("ge" if or_equal else "gt", larger, smaller, dtype="float32")
    difference = call.apply("sub", larger, smaller, dtype="float32")
    return call.apply("heaviside", difference, float(or_equal), dtype="float32")


def _equal(call: TracedOp) -> View:
    both_ways = (call.apply("ge", *operands, dtype="float32") for operands in (call.args, call.args[::-1]))
    equal = call.apply("mul", *both_ways, dtype="float32")
    return equal if call.name == "eq" else _select(call, equal, 0, 1)


def _select(call: TracedOp, condition: Any, if_true: Any, if_false: Any) -> View:
    """Chooses by whether `condition` is other than 0. It looks through negations and casts, which are choices too."""
    mask = as_view(condition)
    while mask.node.op == "where" and (outcomes := [*map(ops.scalar_value, mask.node.inputs[1:])]) in ([0, 1], [1, 0]):
        mask = replace(mask, node=mask.node.inputs[0])
        if outcomes == [0, 1]:
            if_true, if_false = if_false, if_true
    if (known := ops.scalar_value(mask.node)) is not None:
        return as_view(if_true if known else if_false).expanded(*layout(call.example))
    return call.apply("where", mask, if_true, if_false, dtype=_dtype_of_choice(call, if_true, if_false))


def _dtype_of_choice(call: TracedOp, *choices: Any) -> str:
    """Returns a choice's dtype. One among integers passes through float32, so it may only replace ids by small ones."""
    if call.example.dtype == torch.bool:
        return "float32"
    nodes = [as_view(choice).node for choice in choices]
    numbers = [number for node in nodes if (number := ops.scalar_value(node)) is not None]
    replaces_ids = len(numbers) == 1 and abs(numbers[0]) < 1 << 24 and any(node.dtype == "int32" for node in nodes)
    return "int32" if replaces_ids and not call.example.is_floating_point() else call.dtype


def to_mask(call: TracedOp) -> View:
    return _select(call, call.args[0], 1, 0)


def _logic(call: TracedOp) -> View:
    if any(source.meta["val"].dtype != torch.bool for source in call.traced.all_input_nodes):
        raise Unsupported("computes with the bits of integers")
    if call.name.endswith("not"):
        return _select(call, call.args[0], 0, 1)
    return call.apply("minimum" if "and" in call.name else "maximum", *call.args, dtype="float32")


def _where(call: TracedOp) -> View:
    if len(call.args) != 3:
        raise Unsupported("finds the places where a mask holds, which mixes tokens")
    return _select(call, *call.args)


def _put(call: TracedOp) -> View:
    """Lowers `x[mask] = number`."""
    x, indices, value = call.args[:3]
    examples = [index.meta["val"] for index in call.traced.args[1] if index]  # type: ignore[union-attr]
    is_mask = len(indices) == 1 and [(each.dtype, each.ndim) for each in examples] == [(torch.bool, call.example.ndim)]
    if not is_mask or as_view(value).labels.ndim or call.arg(3, "accumulate"):
        raise Unsupported("writes to places that a tensor names")
    return _select(call, indices[0], value, x)


LOGIC = ("bitwise_not", "logical_not", "bitwise_and", "logical_and", "__and_", "bitwise_or", "logical_or", "__or_")
LOWERINGS: dict[str, Callable[[TracedOp], View]] = {
    **dict.fromkeys(ORDERINGS, _order),
    **dict.fromkeys(("eq", "ne"), _equal),
    **dict.fromkeys(LOGIC, _logic),
    "where": _where,
    "index_put": _put,
    "masked_fill": lambda call: _select(call, call.args[1], call.args[2], call.args[0]),
}

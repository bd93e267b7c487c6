"""Decides which of torch's roundings the graph repeats, and refuses what needs more than float32.

Kernels compute in float32, and round only what they store. So a 16-bit model's rounding to its own dtype, which
it does between any two ops, is left out wherever it is only noise. Every other rounding becomes an op.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

import torch
from torch import Tensor, fx

from soar import ops
from soar.frontend.aten import COPIES, MOVEMENTS, TRANSPOSES, lower_call
from soar.frontend.masks import COMPARISONS
from soar.frontend.traced import FLOATS, TracedOp, op_name, readers
from soar.frontend.views import Unsupported, View
from soar.runtime.graph import Node

HALVES = (torch.float16, torch.bfloat16)
LOOKUPS = frozenset({"embedding", "index"})
MOVES = MOVEMENTS | COPIES | LOOKUPS | {"view_as", "gather", "slice_scatter", "select_scatter"}
INDEXED = frozenset({"gather", "scatter", "indexed_linear"})  # their integers name places, and are never cast
PRODUCTS = frozenset({"linear", "addmm", "mm", "matmul", "indexed_linear", "attention", "causal_conv", "recurrence"})
SUMS = PRODUCTS | {"mean", "sum", "var", "softmax", "layer_norm", "rms_norm"}
# The last bit of an operand can change their whole result.
SENSITIVE = frozenset({"sin", "cos", "polar", "floor", "heaviside", *COMPARISONS})
# Torch's other ops take a single number at its full precision.
ROUND_NUMBERS = frozenset({"add", "sub", "rsub", "masked_fill", *COMPARISONS})
# What they give is small, however late the position.
ENCODINGS = LOOKUPS | {"sin", "cos", "polar", "log", "log1p"}
NEEDS_FLOAT64 = "needs float64, and kernels compute in float32. Use float32, or look up a table that __init__ computes"


class Precision:
    """Lowers a trace's ops, in order, each with the roundings that matter."""

    def __init__(self, nodes: Sequence[fx.Node], inputs: Collection[fx.Node], own_dtypes: set[torch.dtype]) -> None:
        """`inputs` are the integer ones. The model itself works in `own_dtypes`, so rounding to those is only noise."""
        self._own_dtypes = own_dtypes
        self._sensitive = _sensitive_ops(nodes)
        self._positional = set(inputs)  # the integer inputs, and arithmetic on them such as angles
        self._shortened: set[fx.Node] = set()  # values in float64, of which the graph holds only a float32

    def note(self, traced: fx.Node, value: Any) -> None:
        """Records a stored tensor, a constant or a part of a split, which needs no lowering of its own."""
        if isinstance(value, Tensor):
            shortened = value.dtype == torch.float64 and not _fits_float32(value)
        else:
            shortened = getattr(traced.meta["val"], "dtype", None) == torch.float64 and not traced.all_input_nodes
            shortened |= not self._shortened.isdisjoint(traced.all_input_nodes)
        if shortened:
            self._shortened.add(traced)
        if not self._positional.isdisjoint(traced.all_input_nodes):
            self._positional.add(traced)

    def lower(self, call: TracedOp) -> Any:
        if call.name == "sym_size":  # not positional, though it may be the size of an input
            return lower_call(call)
        if not call.has(View, Node) or not isinstance(call.traced.meta.get("val"), Tensor):
            value = lower_call(call)
            self.note(call.traced, value)
            return value
        dtype = _working_dtype(call)
        self._note_positional(call)
        call = replace(call, exact=call.traced in self._sensitive)
        value = lower_call(self._with_rounded_operands(call, dtype))
        if dtype == torch.float64:
            self._check_float64(call)
        result = call.example.dtype
        reads_uncast = call.name in LOOKUPS and isinstance(call.args[0], Node) and call.args[0].dtype == "float32"
        if result in HALVES and (call.name not in MOVES or reads_uncast) and self._must_round(call, result):
            return _rounded(value, result)
        return value

    def _note_positional(self, call: TracedOp) -> None:
        sources = call.traced.all_input_nodes[: 1 if call.name in COPIES else None]
        varying = [source for source in sources if _has_tokens(source)]
        if varying and self._positional.issuperset(varying) and call.name not in ENCODINGS:
            self._positional.add(call.traced)

    def _must_round(self, call: TracedOp, dtype: torch.dtype) -> bool:
        return call.exact or dtype not in self._own_dtypes or call.traced in self._positional

    def _with_rounded_operands(self, call: TracedOp, dtype: torch.dtype) -> TracedOp:
        """Rounds an op's operands to the dtype that it works in, as torch first does. A cast does nothing else."""
        if dtype not in HALVES or call.name in LOOKUPS:
            return call
        rounds = self._must_round(call, dtype) or (call.name in COPIES and _meets(call.traced, call.traced.args[0]))

        def operand(source: Any, value: Any) -> Any:
            if isinstance(value, list | tuple):
                return [operand(*pair) for pair in zip(source, value, strict=True)]
            if isinstance(value, Node) and value.dtype == "float32" and _is_cast_by_its_readers(call):
                return value  # a matmul stores it in the dtype that it multiplies in, and a lookup rounds its rows
            if isinstance(value, View) and source.meta.get("role") == "number" and call.name not in ROUND_NUMBERS:
                return value
            if isinstance(value, View) and call.name in INDEXED and not source.meta["val"].is_floating_point():
                return value
            if isinstance(value, View | Node):
                fits = source.meta["val"].dtype in (dtype, torch.bool)
                return _rounded(value, dtype) if not fits and (rounds or source in self._positional) else value
            is_array = isinstance(value, Tensor) and value.ndim > 0
            is_cast = call.name in ROUND_NUMBERS or (is_array and call.name not in MOVES)
            return torch.as_tensor(value).to(dtype) if rounds and is_cast else value

        return replace(call, args=tuple(operand(call.traced.args, call.args)))

    def _check_float64(self, call: TracedOp) -> None:
        """Refuses a second function in float64. One gives the same float32 in either dtype; two need the lost bits."""
        sources = call.traced.all_input_nodes[: 1 if call.name in COPIES else None]
        is_exact = self._shortened.isdisjoint(sources)
        if call.name not in MOVES:
            numbers = [each for each in (*call.args, *call.kwargs.values()) if isinstance(each, int | float)]
            if not is_exact or call.name in SUMS or not _fits_float32(torch.tensor(numbers, dtype=torch.float64)):
                raise Unsupported(NEEDS_FLOAT64)
        if call.example.dtype == torch.float64 and not (is_exact and call.name in MOVES):
            self._shortened.add(call.traced)


def _working_dtype(call: TracedOp) -> torch.dtype:
    """Returns the dtype that an op works in. For a comparison or an op in place, it may be wider than the result's."""
    if call.name in COMPARISONS:
        examples: Any = fx.node.map_arg(call.traced.args, lambda source: source.meta["val"])
        return torch.result_type(*examples)
    dtype = call.example.dtype
    if call.name in MOVES or call.kwargs.get("dtype") or dtype not in FLOATS:
        return dtype
    operands = [each for source in call.traced.all_input_nodes if isinstance(each := source.meta.get("val"), Tensor)]
    return reduce(torch.promote_types, (each.dtype for each in operands if each.ndim and each.dtype in FLOATS), dtype)


def _sensitive_ops(nodes: Sequence[fx.Node]) -> set[fx.Node]:
    """Returns the SENSITIVE ops and what they are computed from, back to a matmul, whose last bits are not fixed."""
    sensitive: set[fx.Node] = set()
    for traced in reversed(nodes):
        if op_name(traced) in SENSITIVE or (not sensitive.isdisjoint(traced.users) and not _is_matmul(traced)):
            sensitive.add(traced)
    return sensitive


def _is_matmul(traced: fx.Node) -> bool:
    """Whether an op sums products. An outer product does not."""
    if op_name(traced) in ("mm", "matmul"):
        return str(traced.all_input_nodes[0].meta["val"].shape[-1]) != "1"
    return op_name(traced) in PRODUCTS


def _is_cast_by_its_readers(call: TracedOp) -> bool:
    return call.name in COPIES and all(map(_can_cast, readers(call.traced)))


def _can_cast(reader: fx.Node) -> bool:
    if op_name(reader) in TRANSPOSES:
        return all(_is_matmul(each) for each in readers(reader))
    return op_name(reader) in LOOKUPS or _is_matmul(reader)


def _meets(cast: fx.Node, source: Any) -> bool:
    """Whether an op reads both a cast and its source, as `x - x.to(dtype).float()` does."""
    return any(
        _meets(user, source) if op_name(user) in COPIES else source in user.all_input_nodes for user in readers(cast)
    )


def _has_tokens(traced: fx.Node) -> bool:
    return any(isinstance(size, torch.SymInt) for size in getattr(traced.meta.get("val"), "shape", ()))


def _fits_float32(values: Tensor) -> bool:
    return bool(((values.float() == values) | values.isnan()).all())


def _rounded(value: View | Node, dtype: torch.dtype) -> View:
    if isinstance(value, Node):
        raise Unsupported(f"rounds a matrix to {dtype}. Round it in __init__")
    return replace(value, node=ops.pointwise(f"to_{FLOATS[dtype]}", [value.node], FLOATS[dtype]))

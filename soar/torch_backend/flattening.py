"""Copies traced ops with their leading dimensions made one, of symbolic size, which is the form that lowering takes.

A tensor [batch, seq, width] becomes [T, width]. That is sound only for an op that treats all of those rows alike, so
this refuses any other. Lowering's labels then prove the rest.
"""

import math
import operator
from collections.abc import Collection, Sequence
from functools import partial
from typing import Any, Literal

import sympy
import torch
from torch import SymFloat, SymInt, Tensor, fx
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv, free_symbols, free_unbacked_symbols, statically_known_true

from soar.frontend.aten import COPIES
from soar.frontend.masks import ORDERINGS
from soar.frontend.traced import is_mutation, op_name
from soar.frontend.views import Unsupported
from soar.runtime.graph.pointwise import POINTWISE

DTYPES = (torch.float32, torch.float16, torch.bfloat16)
BROADCASTS = frozenset({*POINTWISE, *ORDERINGS, "rsub", "pow", "clamp"})
RESHAPES = frozenset({"view", "_unsafe_view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze"})
ALONG_AXES = frozenset(
    {"mean", "sum", "amax", "var", "softmax", "cat", "concat", "stack", "flip"}
    | {"slice", "narrow", "select", "split", "split_with_sizes", "chunk", "unbind"}
)
NORMS = frozenset({"layer_norm", "rms_norm"})
MATMULS = {"linear": 0, "matmul": 0, "mm": 0, "addmm": 1}  # the place of x among the arguments. The matrix is next.
KNOWN = BROADCASTS | RESHAPES | ALONG_AXES | NORMS | COPIES | MATMULS.keys()
MAX_WIDTH = 1 << 20  # lowering labels every column

Role = Literal["activation", "vector", "matrix", "number"]
Shape = Sequence[int | SymInt]


class Flattener:
    """Copies ops, in order, that share the leading dimensions and the device of the first."""

    def __init__(self, first: fx.Node, dynamic: Collection[sympy.Symbol]) -> None:
        self.lead = _leading_shape(first)
        self.device = _results(first)[0].device
        self.graph = fx.Graph()
        self.copies: dict[fx.Node, fx.Node] = {}
        self.placeholders: dict[tuple[fx.Node, Role, torch.dtype, tuple[int, ...]], fx.Node] = {}
        # Dynamo may give an input's rows and width one symbol, only because they are equal in its first call.
        widths = [
            each.shape[-1:] for node in first.all_input_nodes if node.op == "placeholder" for each in _tensors(node)
        ]
        self._dynamic = {*dynamic, *(free_symbols(self.lead) - free_symbols(widths))}
        self._mode = FakeTensorMode(shape_env=(sizes := ShapeEnv()))
        self._rows = sizes.create_unbacked_symint()

    def add(self, node: fx.Node) -> None:
        """Copies an op, or raises Unsupported."""
        self._check(node)
        target, args, kwargs = self._flat_call(node)
        examples = [self._example([self._rows, *self._inner(each)], each.dtype) for each in _results(node)]
        copy = self.copies[node] = self.graph.call_function(target, tuple(args), kwargs)
        copy.meta = node.meta | {"val": examples[0] if isinstance(node.meta["val"], Tensor) else examples}

    def _check(self, node: fx.Node) -> None:
        results = _results(node)
        for tensor in *results, *(value for each in node.all_input_nodes for value in _tensors(each)):
            if tensor.device != self.device:
                raise Unsupported("works on more than one device")
            if tensor.dtype not in (*DTYPES, torch.bool):
                raise Unsupported(f"works on {tensor.dtype}")
            if statically_known_true(tensor.numel() == 0):
                raise Unsupported("works on an empty tensor")
        if is_mutation(node) and op_name(node) not in BROADCASTS:
            raise Unsupported("changes a tensor in place")
        if not all(self._has_lead(each.shape) for each in results):
            raise Unsupported("reduces over a leading dimension, or changes one")
        if self.copies.keys().isdisjoint(node.all_input_nodes) and len(_leading_shape(node)) != len(self.lead):
            raise Unsupported("has other rows")

    def _flat_call(self, node: fx.Node) -> tuple[Any, Sequence[Any], dict[str, Any]]:
        """Returns the target and the arguments of an op's copy."""
        name, result = op_name(node), _results(node)[0]
        first = node.all_input_nodes[0]
        if name == "getitem" and first in self.copies:
            return node.target, (self.copies[first], node.args[1]), {}
        if name == "view" and result.dtype != first.meta["val"].dtype:
            raise Unsupported("reads bits as another type")
        if name in RESHAPES or (name == "slice" and _is_same(first.meta["val"].shape, result.shape)):
            return torch.ops.aten.reshape.default, (self._activation(first), [-1, *self._inner(result)]), {}
        if name in COPIES and name != "dropout":
            return torch.ops.aten.to.dtype, (self._activation(first), result.dtype), {}
        args, kwargs = self._with_axes_from_the_end(node) if name in ALONG_AXES else (list(node.args), node.kwargs)
        if name == "rms_norm" and (len(args) < 4 or args[3] is None):
            args = [*[*args, None][:3], torch.finfo(torch.float32).eps]
        flat = [fx.node.map_arg(arg, partial(self._operand, node, place)) for place, arg in enumerate(args)]
        return node.target, flat, dict(fx.node.map_arg(kwargs, lambda source: self._fixed(source.meta["val"])))

    def _with_axes_from_the_end(self, node: fx.Node) -> tuple[list[Any], dict[str, Any]]:
        """Returns an op's arguments with its axes negative, so that they name the same ones in the copy."""
        signature = node.target._schema.arguments  # type: ignore[union-attr]
        given = dict(zip((each.name for each in signature), node.args, strict=False)) | dict(node.kwargs)
        values: dict[str, Any] = {each.name: given.get(each.name, each.default_value) for each in signature}
        rank = _tensors(node.all_input_nodes[0])[0].ndim + (op_name(node) == "stack")
        key = "dims" if "dims" in values else "dim"
        given_axes = values.get(key)
        axes = [given_axes] if isinstance(given_axes, int) else given_axes or []
        if not (axes and rank and all(isinstance(axis, int) and axis % rank >= len(self.lead) for axis in axes)):
            raise Unsupported("works along a leading dimension")
        negative = [axis % rank - rank for axis in axes]
        values[key] = negative[0] if isinstance(given_axes, int) else negative
        keywords = {each.name: values.pop(each.name) for each in signature if each.kwarg_only}
        return list(values.values()), keywords

    def _operand(self, node: fx.Node, place: int, source: fx.Node) -> Any:
        """Returns what stands in the copy for an op's argument at some place."""
        name, value, result = op_name(node), source.meta["val"], _results(node)[0]
        if not isinstance(value, Tensor):
            varies = name in BROADCASTS and name != "pow" and free_symbols(value)
            return self._placeholder(source, "number", [], torch.float32) if varies else self._fixed(value)
        if name in MATMULS and place == MATMULS[name] + 1:
            if value.ndim != 2 or result.ndim != len(self.lead) + 1:
                raise Unsupported("is not a product of rows and one matrix")
            return self._placeholder(source, "matrix", value.shape, result.dtype)  # autocast may have narrowed it
        if name not in BROADCASTS and place == MATMULS.get(name, 0):
            return self._activation(source)
        if name not in NORMS and value.ndim == result.ndim and self._has_lead(value.shape):
            return self._activation(source)
        leading = max(value.ndim - (result.ndim - len(self.lead)), 0)
        if not _is_same(value.shape[:leading], [1] * leading):
            raise Unsupported("has an operand that is shared along some leading dimensions and not others")
        return self._placeholder(source, "vector", value.shape[max(leading - 1, 0) :], value.dtype)

    def _activation(self, source: fx.Node) -> fx.Node:
        value = source.meta["val"]
        if not self._has_lead(value.shape):
            raise Unsupported("changes a leading dimension")
        return self.copies.get(source) or self._placeholder(source, "activation", self._inner(value), value.dtype)

    def _placeholder(self, source: fx.Node, role: Role, shape: Shape, dtype: torch.dtype) -> fx.Node:
        if source in self.copies:
            raise Unsupported(f"takes an activation as a {role}")
        if dtype not in DTYPES:
            raise Unsupported(f"reads a tensor of {dtype}")
        key = source, role, dtype, tuple(map(self._fixed, shape))
        if key not in self.placeholders:
            self.placeholders[key] = self.graph.placeholder(f"{role}{len(self.placeholders)}")
            sizes = [self._rows, *key[3]] if role == "activation" else key[3]
            self.placeholders[key].meta = {"val": self._example(sizes, dtype), "role": role}
        return self.placeholders[key]

    def _example(self, shape: Shape, dtype: torch.dtype) -> Tensor:
        with self._mode:
            return torch.empty(shape, dtype=dtype)

    def _has_lead(self, shape: Shape) -> bool:
        return _is_same(shape[: len(self.lead)], self.lead)

    def _inner(self, tensor: Tensor) -> list[int]:
        """Returns the shape of one of a tensor's rows."""
        shape = [self._fixed(size) for size in tensor.shape[len(self.lead) :]]
        if math.prod(shape) > MAX_WIDTH:
            raise Unsupported(f"has rows of over {MAX_WIDTH} values")
        return shape

    def _fixed(self, number: Any) -> Any:
        """Returns a number's present value. If it is symbolic, Dynamo then compiles again when it changes."""
        if not isinstance(number, int | float | SymInt | SymFloat):
            raise Unsupported("has an option that is not a number")
        if free_unbacked_symbols(number) or not self._dynamic.isdisjoint(free_symbols(number)):
            raise Unsupported("has a dynamic size outside its leading dimensions")
        return float(number) if isinstance(number, float | SymFloat) else int(number)


def _leading_shape(node: fx.Node) -> Shape:
    """Returns the dimensions that are rows, if an op begins a region. In a long vector each value is one."""
    result = _results(node)[0]
    if op_name(node) not in BROADCASTS | MATMULS.keys():
        return _tensors(node.all_input_nodes[0])[0].shape[:-1]
    is_long = result.ndim == 1 and not statically_known_true(result.numel() <= MAX_WIDTH)
    return result.shape if is_long and op_name(node) in BROADCASTS else result.shape[:-1]


def _results(node: fx.Node) -> list[Tensor]:
    is_aten = getattr(node.target, "namespace", None) == "aten" and op_name(node) in KNOWN
    if not (is_aten or node.target is operator.getitem) or not _tensors(node):
        raise Unsupported("is not an op that SOAR compiles")
    return _tensors(node)


def _tensors(node: fx.Node) -> list[Tensor]:
    value = node.meta.get("val")
    return [each for each in (value if isinstance(value, list | tuple) else [value]) if isinstance(each, Tensor)]


def _is_same(first: Shape, second: Shape) -> bool:
    """Whether two shapes are equal for every call that Dynamo's guards let through."""
    return len(first) == len(second) and all(statically_known_true(a == b) for a, b in zip(first, second, strict=True))

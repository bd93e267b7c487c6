"""A traced op with its lowered arguments, and what every lowering does with them."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from soar import ops
from soar.frontend.views import Unsupported, View, layout
from soar.runtime.graph import Node

FLOATS = {torch.float64: "float32", torch.float32: "float32", torch.float16: "float16", torch.bfloat16: "bfloat16"}
MAX_VECTOR = 1 << 20  # the largest matrix that may serve as a vector, such as a gain for each head


@dataclass(frozen=True)
class RowCount:
    """The number of tokens. It may shape a view, but no value may depend on it."""

    sign: int = 1  # a slice may count from the end


@dataclass(frozen=True)
class TracedOp:
    """A traced op with lowered arguments. Each is a View, a matrix Node, a constant Tensor or a plain value."""

    traced: fx.Node
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    exact: bool = False  # whether the last bit of its result matters

    @property
    def target(self) -> Any:
        return self.traced.target

    @property
    def name(self) -> str:
        return op_name(self.traced)

    @property
    def example(self) -> Any:
        """The traced result, which has a shape and a dtype but no values."""
        return self.traced.meta["val"]

    @property
    def dtype(self) -> str:
        if self.example.dtype not in FLOATS:
            raise Unsupported(f"computes in {self.example.dtype}")
        return FLOATS[self.example.dtype]

    def arg(self, index: int, keyword: str, default: Any = None) -> Any:
        return self.args[index] if index < len(self.args) else self.kwargs.get(keyword, default)

    def leaves(self) -> list[Any]:
        """Returns the arguments, with those in lists."""
        leaves: list[Any] = []
        fx.node.map_aggregate((self.args, self.kwargs), leaves.append)
        return leaves

    def has(self, *kinds: type) -> bool:
        """Whether any argument is of one of these types."""
        return any(isinstance(leaf, kinds) for leaf in self.leaves())

    def result(self, node: Node) -> View:
        return View.of(node, *layout(self.example))

    def apply(self, function: str, *operands: Any, dtype: str | None = None) -> View:
        """Applies a pointwise function, broadcast to the shape of this op's result."""
        nodes = [as_view(operand).broadcast(*layout(self.example)) for operand in operands]
        if len({node.rows for node in nodes} - {None}) > 1:
            raise Unsupported("mixes tokens")
        return self.result(ops.pointwise(function, nodes, dtype or self.dtype))


def op_name(traced: fx.Node) -> str:
    """Returns an op's plain name, which is `add` for both aten.add.Tensor and aten.add_.Tensor."""
    return getattr(traced.target, "__name__", "").partition(".")[0].removesuffix("_")


def schema(traced: fx.Node) -> Any:
    """Returns the signature of a tensor op, through a private attribute of torch, or None for any other node."""
    return getattr(traced.target, "_schema", None)


def is_mutation(traced: fx.Node) -> bool:
    return isinstance(traced.target, torch._ops.OpOverload) and traced.target._schema.is_mutable


def readers(traced: fx.Node) -> list[fx.Node]:
    """Returns the ops that use a tensor's values, and not only its shape or dtype."""
    return [user for user in traced.users if op_name(user) not in ("sym_size", "_assert_tensor_metadata")]


def as_view(value: Any) -> View:
    if isinstance(value, View):
        return value
    if isinstance(value, Node):
        return _flatten(value)
    if torch.as_tensor(value).is_complex():
        raise Unsupported("computes with complex numbers")
    tensor = torch.as_tensor(value, dtype=torch.float64)
    return View.of(ops.constant(tensor.numpy()), tensor.shape, None)


def _flatten(matrix: Node) -> View:
    size = matrix.shape[0] * matrix.shape[1]
    if size > MAX_VECTOR or matrix.attrs.get("transposed"):
        raise Unsupported("uses a weight matrix outside a matrix product")
    return View.of(ops.weight(matrix.attrs["name"], (size,), matrix.dtype), matrix.shape, None)

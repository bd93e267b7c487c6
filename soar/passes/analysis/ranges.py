"""How large the columns of an activation can be, and how large they usually are, from the weights alone.

A norm's result has a root mean square of at most 1, whatever the tokens. So a matrix after it gives at most the length
of each of its rows, gain included, times the root of the width.
"""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from soar.runtime.graph import Node, reference

WITHIN_ONE = ("sin", "cos", "tanh", "sigmoid", "erf")
SAMPLES = 64
POSITIONS = 2**15  # far enough for rotary to turn a bias in one column into the other


class Unbounded(Exception):
    """Its message names the op."""


class Ranges:
    def __init__(self, value_of: Callable[[Node], Tensor]) -> None:
        """`value_of` gives a static node's value, in float32."""
        self._value_of = value_of
        self.bound, self._terms, self._rows = cache(self._find_bound), cache(self._find_terms), cache(self._draw_rows)
        self._generator = torch.Generator().manual_seed(0)

    def mean_square(self, node: Node) -> Tensor:
        """An estimate for each column, over tokens and positions, as if every norm gave noise."""
        return self._rows(node).square().mean(0)

    def _draw_rows(self, node: Node) -> Tensor:
        if node.op == "input":
            return torch.randint(POSITIONS, (SAMPLES, 1), dtype=torch.int32, generator=self._generator)
        if node.op in ("norm", "paged_attention"):
            return torch.randn(SAMPLES, node.width, generator=self._generator)
        operands = [self._value_of(source) if source.is_static else self._rows(source) for source in node.inputs]
        if node.op == "lookup":
            operands[1] = operands[1] % len(operands[0])
        return reference.operation(node)(*operands)

    def _find_bound(self, node: Node) -> Tensor:
        """For each column, a size that it cannot exceed."""
        if node.is_static:
            return self._value_of(node).abs()
        match node.op, node.inputs:
            case "norm", _:
                return torch.full([node.width], node.attrs["group"] ** 0.5)
            case "linear", [x, matrix]:
                rows = self._value_of(matrix)
                gains = torch.stack(self._terms(x), 1)
                return (rows.square() @ gains.square()).sqrt().sum(1) * x.width**0.5
            case "rotary", [x, angles]:  # some kinds of scaling make the cosines and sines larger than 1
                return self.bound(x).view(-1, 2).sum(1).repeat_interleave(2) * self.bound(angles).max().clamp(min=1)
            case "lookup", [table, _] if table.is_static:
                return torch.linalg.vector_norm(self._value_of(table), torch.inf, 0)
            case "take", [x]:
                return self.bound(x)[torch.from_numpy(node.attrs["columns"].index)]
            case "concat", parts:
                return torch.cat([self.bound(part) for part in parts])
            case "neg", [x]:
                return self.bound(x)
            case "to_float16" | "to_bfloat16", [x]:
                return self.bound(x) * (1 + torch.finfo(torch.bfloat16).eps)
            case "add" | "sub", [first, second]:
                return self.bound(first) + self.bound(second)
            case "mul", [first, second]:
                return self.bound(first) * self.bound(second)
            case "div" | "div_rn", [x, divisor] if divisor.is_static:
                return self.bound(x) / self.bound(divisor)
            case "max" | "min" | "maximum" | "minimum", [first, second]:
                return torch.maximum(self.bound(first), self.bound(second))
            case function, _ if function in WITHIN_ONE:
                return torch.ones(node.width)
        raise Unbounded(f"nothing bounds the {node.op} of {node.module}")

    def _find_terms(self, node: Node) -> list[Tensor]:
        """Gains, such that a row is the sum of each times some vector whose root mean square is at most 1."""
        match node.op, sorted(node.inputs, key=lambda source: source.is_static):
            case "norm", _:
                return [torch.ones(node.width)]
            case "mul", [x, gain] if gain.is_static:
                return [term * self.bound(gain) for term in self._terms(x)]
            case "add" | "sub", [first, second]:
                return [term.expand(node.width) for term in self._terms(first) + self._terms(second)]
        return [self.bound(node)]

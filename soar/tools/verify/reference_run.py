"""What a kernel should store, and how far rounding may move each value.

Kernels are given the values that the model itself computes, since its arithmetic may hold only for those. No fixed
tolerance suits them: real activations have outliers, and sums that cancel. So the reference is run a few more times,
with each value that a kernel may round moved by about one rounding, and the spread of the results is the yardstick.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from soar import ops
from soar.codegen.hooks import Fused
from soar.runtime.artifact.reader import Artifact
from soar.runtime.graph import Graph, Node, reference
from soar.runtime.graph.dtypes import FP8

HEAD_ROWS = 32
SHAKEN_RUNS = 8
FLOAT32_ROUNDING = 2.0**-17  # many of float32's own, for long sums and for the GPU's approximate functions
ROUNDINGS = {"bfloat16": 2.0**-8, "float16": 2.0**-11, FP8: 2.0**-5}  # the reference itself rounds to FP8
SMALLEST = {"float16": 2.0**-24, FP8: 2.0**-9}  # there is nothing between these and zero
TYPICAL_LIMIT, WORST_LIMIT = 0.75, 3.0  # of a row's error and of one value's, in units of the spread
ROUNDED_OPERANDS = {"linear": 0, "paged_attention": 2}  # the values stand in for the probabilities that weigh them
NEAR_TIE = 1e-5  # between scores that a kernel computes in float32

Chosen = Mapping[Node, tuple[np.ndarray, Tensor]]  # for each topk that a kernel stores: some rows, and its ids there


class Expected(NamedTuple):
    """A node's reference values, and how far rounding may move each."""

    values: Tensor
    spread: Tensor

    def excess(self, got: Tensor, rows: np.ndarray) -> float:
        """Returns the error of these rows, as a share of what is allowed."""
        errors, spread = got - self.values[rows], self.spread[rows]
        row_spread = spread.norm(dim=1, keepdim=True)
        typical = (errors.norm(dim=1, keepdim=True) / row_spread).mean()
        # So few runs may agree by chance on one value, so it is allowed its row's usual spread too.
        worst = (errors.abs() / (spread + row_spread / spread.shape[1] ** 0.5)).max()
        return max(typical.item() / TYPICAL_LIMIT, worst.item() / WORST_LIMIT)


class ReferenceRun:
    """The graph's values on some texts. The body has a row for each token, and the head one for each of `picked`."""

    def __init__(self, graph: Graph, artifact: Artifact, texts: list[list[int]], kernels: Sequence[Fused]) -> None:
        self.texts, lengths = texts, [len(text) for text in texts]
        self.starts, self.rows = np.cumsum([0, *lengths[:-1]]), sum(lengths)
        self.picked = np.linspace(0, self.rows - 1, HEAD_ROWS).astype(int)
        self._cache = reference.WholeSequences(lengths)
        self._expected: dict[tuple[Node, ...], dict[Node, Expected]] = {}
        positions = torch.cat([torch.arange(length) for length in lengths])
        inputs = dict.fromkeys(graph.inputs(), positions)  # they serve as slots too
        inputs |= {"tokens": torch.from_numpy(np.concatenate(texts)), "logit_rows": torch.from_numpy(self.picked)}
        tensors = {name: stored.to_torch() for name, stored in artifact.tensors().items()}
        keep = [source for fused in kernels for source in _sources(fused)]
        self._values = reference.evaluate(graph, inputs, tensors, self._cache, keep)

    def inputs(self, fused: Fused) -> dict[Node, Tensor]:
        """Returns all that a kernel reads, with activations rounded as they are stored."""
        known = {source: self._values[source] for source in _sources(fused)}
        for node in (node for node in known if is_activation(node) and node.dtype != "int32"):
            narrowest = fused.core if fused.core and node in fused.core.inputs[:3] else node
            known[node] = known[node].to(getattr(torch, node.dtype)).to(getattr(torch, narrowest.dtype)).float()
        return known

    def is_top(self, fused: Fused, topk: Node, rows: np.ndarray, ids: Tensor) -> bool:
        """Returns whether a kernel's ids for these rows name the largest scores in order, near ties aside."""
        if ids.min() < 0 or ids.max() >= topk.attrs["group"]:
            return False
        scores = topk.inputs[0]
        exact = reference.Routine(fused.nodes, self._cache, [scores, topk])(self.inputs(fused))
        got, wanted = (reference.gather(topk, exact[scores][rows], each) for each in (ids, exact[topk][rows]))
        groups = ids.unflatten(1, (scores.width // topk.attrs["group"], -1))
        return bool(groups.sort().values.diff().all()) and torch.allclose(got, wanted, NEAR_TIE, NEAR_TIE)

    def expected(self, fused: Fused, chosen: Chosen) -> dict[Node, Expected]:
        """Returns what a kernel should store, given the ids that it chose."""
        if (key := tuple(fused.nodes)) not in self._expected or chosen:
            known, generator = self.inputs(fused), torch.Generator().manual_seed(0)
            exact = dict(known)
            for node in fused.nodes:
                exact[node] = reference.operation(node, self._cache)(*(exact[source] for source in node.inputs))
                if node in chosen:
                    exact[node][chosen[node][0]] = chosen[node][1]
            runs = [self._shaken(fused, known, exact, generator) for _ in range(SHAKEN_RUNS)]
            self._expected[key] = {
                node: Expected(exact[node], _spread(node, exact[node].float(), [run[node] for run in runs]))
                for node in fused.stored
            }
        return self._expected[key]

    def _shaken(
        self, fused: Fused, known: dict[Node, Tensor], exact: dict[Node, Tensor], generator: torch.Generator
    ) -> dict[Node, Tensor]:
        """Runs a kernel's nodes with every value but the ids moved by a rounding."""

        def shake(value: Tensor, dtype: str) -> Tensor:
            if not value.is_floating_point():
                return value
            return value * (1 + _rounding(dtype) * torch.randn(value.shape, generator=generator))

        values = {node: shake(value, "float32") if is_activation(node) else value for node, value in known.items()}
        for node in fused.nodes:
            operands = [values[source] for source in node.inputs]
            if (index := ROUNDED_OPERANDS.get(node.op)) is not None:
                operands[index] = shake(operands[index], ops.operand_dtype(node))
            value = exact[node] if node.op == "topk" else reference.operation(node, self._cache)(*operands)
            values[node] = shake(value, node.dtype)
        return {node: values[node] for node in fused.stored}


def _sources(fused: Fused) -> list[Node]:
    return list(dict.fromkeys(source for node in fused.nodes for source in node.inputs if source not in fused.nodes))


def is_activation(node: Node) -> bool:
    return not node.is_static and node.op != "input"


def _rounding(dtype: str) -> float:
    return ROUNDINGS.get(dtype, FLOAT32_ROUNDING)


def _spread(node: Node, exact: Tensor, runs: list[Tensor]) -> Tensor:
    variance = (torch.stack(runs) - exact).square().mean(0)
    return variance.sqrt() + _rounding(node.dtype) * exact.abs() + SMALLEST.get(node.dtype, 1e-15)

"""What a kernel should store, and how far rounding may move each value.

Kernels are given the values that the model itself computes, since its arithmetic may hold only for those. No fixed
tolerance suits them: real activations have outliers, and sums that cancel. So the reference is run a few more times,
with each value that a kernel may round moved by about one rounding, and the spread of the results is the yardstick.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from soar import ops
from soar.codegen.hooks import Fused
from soar.codegen.kernels.recurrent.chunked import PRODUCTS
from soar.runtime.artifact.reader import Artifact
from soar.runtime.graph import Graph, Node, reference
from soar.runtime.graph.dtypes import FP8

HEAD_ROWS = 32
SHAKEN_RUNS = 8
FLOAT32_ROUNDING = 2.0**-17  # many of float32's own, for long sums and for the GPU's approximate functions
ROUNDINGS = {"bfloat16": 2.0**-8, "float16": 2.0**-11, FP8: 2.0**-5}  # the reference itself rounds to FP8
ROUNDINGS["tf32"] = 2.0**-10  # the tensor cores cut it short
ROUNDINGS["fp8 sums"] = 2.0**-8  # sm90's FP8 tensor cores keep 14 bits of a sum, and cut it short at every 32 columns
SMALLEST = {"float16": 2.0**-24, FP8: 2.0**-9}  # there is nothing between these and zero
TYPICAL_LIMIT, WORST_LIMIT = 0.75, 3.0  # of a row's error and of one value's, in units of the spread
NEAR_TIE = 1e-5  # between scores that a kernel computes in float32

Chosen = Mapping[Node, tuple[np.ndarray, Tensor]]  # for each topk that a kernel stores: some rows, and its ids there


class Expected(NamedTuple):
    """A node's reference values, and how far rounding may move each."""

    values: Tensor
    spread: Tensor

    @classmethod
    def around(cls, exact: Tensor, shaken: list[Tensor], dtype: str = "float32") -> "Expected":
        """Takes the spread from some shaken runs, and from the dtype in which the values are stored."""
        deviation = (torch.stack(shaken) - exact.float()).square().mean(0).sqrt()
        return cls(exact, deviation + _rounding(dtype) * exact.abs() + SMALLEST.get(dtype, 1e-15))

    def excess(self, got: Tensor, rows: np.ndarray) -> float:
        """Returns the error of these rows, as a share of what is allowed."""
        errors, spread = got - self.values[rows], self.spread[rows]
        row_spread = spread.norm(dim=1, keepdim=True)
        typical = (errors.norm(dim=1, keepdim=True) / row_spread).mean()
        # So few runs may agree by chance on one value, so it is allowed its row's usual spread too.
        worst = (errors.abs() / (spread + row_spread / spread.shape[1] ** 0.5)).max()
        return max(typical.item() / TYPICAL_LIMIT, worst.item() / WORST_LIMIT)


class Operands(NamedTuple):
    """The values of a node's inputs in the exact run, and in each shaken one."""

    exact: list[Tensor]
    shaken: list[list[Tensor]]


class Outcome(NamedTuple):
    """What a kernel should store, and what each of its nodes that keep a state is given."""

    stored: dict[Node, Expected]
    operands: dict[Node, Operands]


class ReferenceRun:
    """The graph's values on some texts. The body has a row for each token, and the head one for each of `picked`."""

    def __init__(self, artifact: Artifact, texts: list[list[int]], kernels: Mapping[Fused, Graph]) -> None:
        """`kernels` gives the graph that each is part of. Buckets that round activations have their own."""
        self.texts, lengths = texts, [len(text) for text in texts]
        self.starts, self.rows = np.cumsum([0, *lengths[:-1]]), sum(lengths)
        self.picked = np.linspace(0, self.rows - 1, HEAD_ROWS).astype(int)
        self._cache = reference.WholeSequences(lengths)
        self._outcomes: dict[tuple[object, ...], Outcome] = {}
        positions = torch.cat([torch.arange(length) for length in lengths])
        given = {"tokens": torch.from_numpy(np.concatenate(texts)), "logit_rows": torch.from_numpy(self.picked)}
        tensors = {name: stored.to_torch() for name, stored in artifact.tensors().items()}
        keep = [source for fused in kernels for source in _sources(fused)]
        self._values: dict[Node, Tensor] = {}
        for graph in {id(each): each for each in kernels.values()}.values():
            inputs = dict.fromkeys(graph.inputs(), positions) | given  # positions serve as slots too
            self._values |= reference.evaluate(graph, inputs, tensors, self._cache, keep)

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

    def outcome(self, fused: Fused, chosen: Chosen, is_chunked: bool) -> Outcome:
        """Returns what a kernel should do, given the ids that it chose and whether a recurrence runs in chunks."""
        if (key := (is_chunked, *fused.nodes)) not in self._outcomes or chosen:
            known, generator = self.inputs(fused), torch.Generator().manual_seed(0)
            exact = dict(known)
            for node in fused.nodes:
                exact[node] = reference.operation(node, self._cache)(*(exact[source] for source in node.inputs))
                if node in chosen:
                    exact[node][chosen[node][0]] = chosen[node][1]
            runs = (self._shaken(fused, known, exact, is_chunked, generator) for _ in range(SHAKEN_RUNS))
            stored, given = zip(*runs, strict=True)
            self._outcomes[key] = Outcome(
                {node: Expected.around(exact[node], [run[node] for run in stored], node.dtype) for node in stored[0]},
                {node: Operands([exact[x] for x in node.inputs], [run[node] for run in given]) for node in given[0]},
            )
        return self._outcomes[key]

    def _shaken(
        self,
        fused: Fused,
        known: dict[Node, Tensor],
        exact: dict[Node, Tensor],
        is_chunked: bool,
        generator: torch.Generator,
    ) -> tuple[dict[Node, Tensor], dict[Node, list[Tensor]]]:
        """Runs a kernel's nodes with every value but the ids moved by a rounding.

        Returns what it stores, and the operands of the nodes that keep a state.
        """

        def shake(value: Tensor, dtype: str) -> Tensor:
            if not value.is_floating_point():
                return value
            return value * (1 + _rounding(dtype) * torch.randn(value.shape, generator=generator))

        values = {node: shake(value, "float32") if is_activation(node) else value for node, value in known.items()}
        given = {}
        for node in fused.nodes:
            operands = [values[source] for source in node.inputs]
            for index, dtype in _rounded_operands(node, is_chunked).items():
                operands[index] = shake(operands[index], dtype)
            if node.traits.keeps_state:
                given[node] = operands
            value = exact[node] if node.op == "topk" else reference.operation(node, self._cache)(*operands)
            values[node] = shake(value, node.dtype)
        return {node: values[node] for node in fused.stored}, given


def _rounded_operands(node: Node, is_chunked: bool) -> dict[int, str]:
    """Returns the operands that the tensor cores take rounded, and to what. Some stand in for what they multiply."""
    if node.op == "linear" and node.inputs[0].op == "from_fp8":
        return {0: "fp8 sums"}
    if node.op == "linear":
        return {0: ops.operand_dtype(node)}
    if node.op == "paged_attention":  # the values, for the probabilities
        return {2: ops.operand_dtype(node)}
    if node.op == "recurrence" and is_chunked:  # queries and keys for the state, and values for scores and updates
        dtype, precision = PRODUCTS[node.inputs[1].dtype]
        return dict.fromkeys(range(3), "tf32" if precision == "tf32" else dtype)
    return {}


def _sources(fused: Fused) -> list[Node]:
    return list(dict.fromkeys(source for node in fused.nodes for source in node.inputs if source not in fused.nodes))


def is_activation(node: Node) -> bool:
    return not node.is_static and node.op != "input"


def _rounding(dtype: str) -> float:
    return ROUNDINGS.get(dtype, FLOAT32_ROUNDING)

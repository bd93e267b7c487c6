"""Indexed matmuls, in which each pick of a row has a matrix of its own: that of an expert, or of a head."""

from soar.codegen.hooks import Fused
from soar.codegen.kernels import matmul
from soar.codegen.kernels.indexed.problem import IndexedProblem
from soar.targets import Target


def problems(fused: Fused, stage: str, rows: int, target: Target) -> list[IndexedProblem]:
    """Returns the one problem. Its weights are never dequantised first, since a step may read few of them."""
    hooks, _ = fused.translation
    assert hooks.indexing
    return [IndexedProblem(**vars(matmul.as_stored(fused, rows, target)), indexing=hooks.indexing)]

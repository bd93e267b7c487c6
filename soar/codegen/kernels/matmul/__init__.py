"""Matmuls, with a norm fused into their loads and an epilogue into their stores."""

from dataclasses import replace

from soar.codegen.expr import RoundedStore
from soar.codegen.hooks import Fused, Hooks
from soar.codegen.kernels.matmul.problem import MatmulProblem
from soar.codegen.kernels.matmul.specialised import SpecialisedMatmul
from soar.formats.base import DENSE
from soar.targets import Target


def problems(fused: Fused, stage: str, rows: int, target: Target) -> list[MatmulProblem]:
    """Returns the one problem of a matmul. It is the dense one where the weights are dequantised first."""
    stored = as_stored(fused, rows, target)
    if stored.weight_format.is_decoded and dequantises_first(stored, target):
        return [replace(stored, weight_format=DENSE, casts_x=False)]
    return [stored]


def as_stored(fused: Fused, rows: int, target: Target) -> MatmulProblem:
    """Returns the problem of multiplying by the weights in their own format."""
    assert fused.core
    hooks, _ = fused.translation
    (n, k), weights = hooks.matrix, hooks.weight_format.on_card(target.fp8)
    casts_x = weights.is_quantised and hooks.casts_x
    normed, width = hooks.eps is not None, _rounded_width(hooks)
    return MatmulProblem(rows, n, k, hooks.dtype, normed, weights, target.deterministic, casts_x, width)


def _rounded_width(hooks: Hooks) -> int:
    """Returns the columns of a tile that holds exactly one block of each store that rounds, or 0 if none does."""
    rounded = [
        (each.columns, store) for each in hooks.sections for store in each.stores if isinstance(store, RoundedStore)
    ]
    width = max((columns.step * store.block for columns, store in rounded), default=0)
    is_summed = hooks.indexing and hooks.indexing.is_summed  # then another launch runs the hooks
    fits = all(columns.step * store.block == width and columns.start % width == 0 for columns, store in rounded)
    return width if fits and not is_summed else 0


def dequantises_first(problem: MatmulProblem, target: Target) -> bool:
    """Whether so many rows repay dequantising once, into memory. That rounds otherwise than the smaller buckets."""
    if not SpecialisedMatmul().declines(problem, target):  # it dequantises at no cost, but gathers for exceptions
        return problem.weight_format.has_exceptions and problem.rows >= 2048
    least_rows = 384 if problem.weight_format.is_packed else 1024
    return problem.rows >= least_rows and problem.dtype != "float32" and not problem.deterministic

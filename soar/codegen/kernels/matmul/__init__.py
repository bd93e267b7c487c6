"""Matmuls, with a norm fused into their loads and an epilogue into their stores."""

from dataclasses import replace

from soar.codegen.hooks import Fused
from soar.codegen.kernels.matmul.problem import MatmulProblem
from soar.codegen.kernels.matmul.specialised import SpecialisedMatmul
from soar.runtime.errors import SoarError
from soar.targets import Target, targets_with


def problems(fused: Fused, stage: str, rows: int, target: Target) -> list[MatmulProblem]:
    """Returns the one problem of a matmul. It is the dense one where the weights are dequantised first."""
    assert fused.core
    hooks, _ = fused.translation
    n, k = hooks.matrix
    dense = MatmulProblem(rows, n, k, hooks.dtype, bool(fused.prologue), deterministic=target.deterministic)
    if not hooks.weight_format.is_quantised:
        return [replace(dense, weight_format=hooks.weight_format)]
    if (feature := hooks.weight_format.needs) and not getattr(target, feature):
        remedy = f"Use --target {targets_with(feature)}, or weights in 16 bits."
        raise SoarError(f"{target.name} cannot read {feature.upper()}. {remedy}")
    stored = replace(dense, weight_format=hooks.weight_format, casts_x=fused.core.inputs[0].dtype != hooks.dtype)
    return [dense if dequantises_first(stored, target) else stored]


def dequantises_first(problem: MatmulProblem, target: Target) -> bool:
    """Whether so many rows repay dequantising once, into memory. That rounds otherwise than the smaller buckets."""
    if not SpecialisedMatmul().declines(problem, target):  # it dequantises at no cost, but gathers for exceptions
        return problem.weight_format.has_exceptions and problem.rows >= 2048
    least_rows = 384 if problem.weight_format.is_packed else 1024
    return problem.rows >= least_rows and problem.dtype != "float32" and not problem.deterministic

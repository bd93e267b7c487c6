"""The schedule for one row. It reads the weights at the memory's full speed, straight into registers."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from itertools import product
from typing import TypeVar

import sympy

from soar.codegen.hooks import Hooks
from soar.codegen.kernels.describe import name_of, pointer_parameters
from soar.codegen.kernels.matmul.printing import template_values
from soar.codegen.kernels.matmul.problem import MatmulProblem, MatmulSchedule, Product
from soar.codegen.printer import Scope
from soar.codegen.sizes import ceil_div, power_of_two
from soar.codegen.source import Call, Signature, Source, render
from soar.targets import Target

PACKED_WARP_COLUMNS = 1024  # of packed weights, a thread takes 32 columns in a step
DEPTHS_AND_WARPS = (256, 1), (512, 1), (512, 2), (1024, 2), (1024, 4), (2048, 4), (2048, 8), (4096, 8)


@dataclass(frozen=True)
class MatvecTiles:
    n: int
    k: int
    warps: int = 4
    norm_first: bool = False


T = TypeVar("T", bound=MatvecTiles)


class Matvec(MatmulSchedule[MatmulProblem, MatvecTiles]):
    name = "matvec"
    tiles_type = MatvecTiles

    def declines(self, problem: MatmulProblem, target: Target) -> str | None:
        if problem.rows > 1:
            return "it takes one row"
        if problem.weight_format.is_column_major:
            return "it reads along the rows of the weights"
        return "it adds in another order than the tensor cores" if problem.deterministic else None

    def default(self, problem: MatmulProblem, target: Target) -> MatvecTiles:
        k = problem.k
        if target.is_interpreted:
            return fit(MatvecTiles(min(power_of_two(problem.n), 1024), min(power_of_two(k), 1024)), problem)
        if problem.has_nibbles:
            return fit(_for_nibbles(problem), problem)
        if problem.weight_format.is_packed:
            warps = min(power_of_two(ceil_div(k, PACKED_WARP_COLUMNS)), 4)
            return fit(MatvecTiles(4, PACKED_WARP_COLUMNS * warps, warps), problem)
        depth = min(power_of_two(k), 2048)
        if depth > 512 and -k % depth >= depth // 2:  # the last step would be mostly padding
            depth //= 2
        is_deep = k > depth == 2048 and not problem.weight_format.is_quantised
        return fit(MatvecTiles(2 if is_deep else 4, depth), problem)

    def candidates(self, problem: MatmulProblem, target: Target) -> Iterator[MatvecTiles]:
        if problem.weight_format.is_packed:
            for n, warps in product((4, 8) if problem.has_nibbles else (2, 4, 8), (1, 2, 4, 8)):
                if problem.k <= 8192 * warps and 512 * warps < max(problem.k, 1024):
                    for norm_first in (False, True) if problem.has_nibbles else (False,):
                        yield fit(MatvecTiles(n, PACKED_WARP_COLUMNS * warps, warps, norm_first), problem)
            return
        for n, (k, warps) in product((2, 4, 8), DEPTHS_AND_WARPS):
            if k <= max(power_of_two(problem.k), 512) and n * k <= 64 * 32 * warps and problem.k <= 16 * k:
                yield fit(MatvecTiles(n, k, warps), problem)
        # Whole rows are loaded before the wait, with their scales. The assembler drops the work on their padding.
        for n, warps in product((2, 4), (1, 2, 4, 8)) if problem.weight_format.scale_block else ():
            if 64 <= n * problem.k // (32 * warps) <= 320:
                yield fit(MatvecTiles(n, power_of_two(problem.k), warps), problem)

    def emit_product(self, product: Product, problem: MatmulProblem, tiles: MatvecTiles, target: Target) -> list[Call]:
        programs = sympy.Integer(ceil_div(problem.n, tiles.n))
        return [Call(_source(product.hooks, tiles, target.pdl), programs, tuple(product.arguments))]


def _for_nibbles(problem: MatmulProblem) -> MatvecTiles:
    """Returns tiles whose warps take several steps, since adding up their lanes costs as much as one."""
    pads_little = 7 * (-problem.k % (2 * PACKED_WARP_COLUMNS)) <= problem.k
    warps = 4 if problem.k > 16384 else 2 if pads_little or problem.k > 4096 else 1
    return MatvecTiles(8, PACKED_WARP_COLUMNS * warps, warps, norm_first=True)


def fit(tiles: T, problem: MatmulProblem) -> T:
    """Returns tiles whose step takes whole groups of columns, and whole blocks that share a scale."""
    weights = problem.weight_format
    # Packed weights may meet x on the tensor cores, where a row that is not yet normalised could overflow float16.
    norm_first = tiles.norm_first or (weights.is_packed and problem.dtype == "float16")
    depth = max(tiles.k, weights.column_group, weights.scale_block or 1)
    return replace(tiles, k=depth, norm_first=problem.normed and norm_first)


@cache
def _source(hooks: Hooks, tiles: MatvecTiles, pdl: bool) -> Source:
    signature = Signature(name_of("matvec", hooks), pointer_parameters(hooks.pointers), pdl)
    values = template_values(hooks, tiles.n, tiles.k, Scope(("1", "BLOCK_N"), None))
    return render("matmul/matvec", signature, tiles.warps, tiles=tiles, streams_weights=True, **values)

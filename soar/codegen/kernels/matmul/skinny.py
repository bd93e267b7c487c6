"""The schedule for a few rows. Like the matvec, it reads weights into registers, and starts before it waits."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from itertools import product

import sympy

from soar.codegen.hooks import Hooks
from soar.codegen.kernels.describe import name_of, pointer_parameters
from soar.codegen.kernels.matmul.printing import template_values
from soar.codegen.kernels.matmul.problem import MatmulProblem, MatmulSchedule, Product
from soar.codegen.printer import Scope
from soar.codegen.sizes import ceil_div, power_of_two
from soar.codegen.source import Call, Signature, Source, render
from soar.formats.base import DENSE
from soar.targets import Target

MOST_ROWS = 8  # every program reads them all, so more would cost more than its weights
WARP_COLUMNS = 64  # that a warp loads of four rows at once
SMALL_BYTES = 16 << 20  # of a matrix whose time is mostly that of starting and ending
SHAPES = (8, 2048, 4), (8, 2048, 8), (8, 4096, 4), (16, 1024, 4), (16, 2048, 8)  # n, k and warps


@dataclass(frozen=True)
class SkinnyTiles:
    n: int
    k: int
    warps: int = 4
    norm_first: bool = False


class SkinnyMatmul(MatmulSchedule[MatmulProblem, SkinnyTiles]):
    name = "skinny_matmul"
    tiles_type = SkinnyTiles

    def declines(self, problem: MatmulProblem, target: Target) -> str | None:
        reasons = {
            f"it takes 2 to {MOST_ROWS} rows": not 1 < problem.rows <= MOST_ROWS,
            "it takes dense weights of 16 bits": problem.weight_format != DENSE or problem.dtype == "float32",
            "it takes a multiple of 8 columns": problem.k % 8,
            "it adds in another order than the larger buckets": problem.deterministic,
        }
        return next((reason for reason, holds in reasons.items() if holds), None)

    def default(self, problem: MatmulProblem, target: Target) -> SkinnyTiles | None:
        """Returns tiles where launches overlap, unless the tiled matmul would give each SM about one long program."""
        if not target.has_pdl:
            return None
        if problem.n * problem.k * problem.weight_bytes <= SMALL_BYTES:
            return fit(SkinnyTiles(8, 2048), problem)
        is_tiled_well = 24 * target.sms < problem.n < 120 * target.sms
        return None if is_tiled_well else fit(SkinnyTiles(8, 2048, 8, norm_first=True), problem)

    def candidates(self, problem: MatmulProblem, target: Target) -> Iterator[SkinnyTiles]:
        return (fit(SkinnyTiles(*shape, norm_first), problem) for shape, norm_first in product(SHAPES, (False, True)))

    def emit_product(self, product: Product, problem: MatmulProblem, tiles: SkinnyTiles, target: Target) -> list[Call]:
        hooks, arguments, count = product
        programs = sympy.Integer(ceil_div(problem.n, tiles.n))
        return [Call(_source(hooks, tiles, target.pdl), programs, (*arguments, count), MOST_ROWS)]


def fit(tiles: SkinnyTiles, problem: MatmulProblem) -> SkinnyTiles:
    """Returns tiles that are no deeper than a row needs. One that is not yet normalised could overflow float16."""
    depth = max(min(tiles.k, power_of_two(problem.k)), WARP_COLUMNS)
    norm_first = problem.normed and (tiles.norm_first or problem.dtype == "float16")
    return SkinnyTiles(tiles.n, depth, min(tiles.warps, depth // WARP_COLUMNS), norm_first)


@cache
def _source(hooks: Hooks, tiles: SkinnyTiles, pdl: bool) -> Source:
    signature = Signature(name_of("matmul", hooks), pointer_parameters(hooks.pointers) | {"count_ptr": "*i32"}, pdl)
    values = template_values(hooks, tiles.n, tiles.k, Scope(("BLOCK_M", "BLOCK_N"), "live"))
    runs = tiles.k // (tiles.warps * WARP_COLUMNS)
    return render("matmul/skinny", signature, tiles.warps, tiles=tiles, height=MOST_ROWS, runs=runs, **values)

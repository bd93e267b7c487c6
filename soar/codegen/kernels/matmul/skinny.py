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
from soar.targets import Target

MOST_ROWS = 8  # every program reads them all, so more would cost more than its weights
WARP_ROWS = 4  # that a warp loads at once, a cache line of each
LINE_BYTES = 128
SMALL_BYTES = 16 << 20  # of a matrix whose time is mostly that of starting and ending
DEEP_COLUMNS = 8192
SHAPES = (8, 1024, 4), (8, 2048, 4), (8, 2048, 8), (8, 4096, 8), (16, 1024, 4), (16, 2048, 8)  # n, k and warps
QUANTISED_SHAPES = (8, 512, 4), (8, 1024, 4), (8, 2048, 4), (8, 2048, 8), (16, 512, 4), (16, 1024, 4)


@dataclass(frozen=True)
class SkinnyTiles:
    n: int
    k: int  # the columns of a step, whose loads are on their way together
    warps: int = 4
    norm_first: bool = False


class SkinnyMatmul(MatmulSchedule[MatmulProblem, SkinnyTiles]):
    name = "skinny_matmul"
    tiles_type = SkinnyTiles

    def declines(self, problem: MatmulProblem, target: Target) -> str | None:
        weights = problem.weight_format
        reasons = {
            f"it takes 2 to {MOST_ROWS} rows": not 1 < problem.rows <= MOST_ROWS,
            "it multiplies in 16 bits": problem.dtype == "float32" or weights.has_fp8_input,
            "it reads whole weights, along their rows": weights.is_packed or weights.is_column_major,
            "it takes rows of whole 16 bytes": problem.k * problem.weight_bytes % 16,
            "it scales half a cache line at a time": (weights.scale_block or 0) % (_span(problem) // 2),
            "it adds in another order than the larger buckets": problem.deterministic,
        }
        return next((reason for reason, holds in reasons.items() if holds), None)

    def default(self, problem: MatmulProblem, target: Target) -> SkinnyTiles | None:
        """Returns tiles where launches overlap, unless the tiled matmul would give each SM about one long program."""
        if not target.has_pdl:
            return None
        if problem.weight_format.is_quantised:
            return _for_quantised(problem)
        if problem.n * problem.k * problem.weight_bytes <= SMALL_BYTES:
            return fit(SkinnyTiles(8, 2048), problem)
        is_tiled_well = 24 * target.sms < problem.n < 120 * target.sms
        return None if is_tiled_well else fit(SkinnyTiles(8, 2048, 8, norm_first=True), problem)

    def candidates(self, problem: MatmulProblem, target: Target) -> Iterator[SkinnyTiles]:
        shapes = QUANTISED_SHAPES if problem.weight_format.is_quantised else SHAPES
        return (fit(SkinnyTiles(*shape, norm_first), problem) for shape, norm_first in product(shapes, (False, True)))

    def loads_early(self) -> bool:
        return True

    def emit_product(self, product: Product, problem: MatmulProblem, tiles: SkinnyTiles, target: Target) -> list[Call]:
        hooks, arguments, count = product
        height = max(power_of_two(problem.rows), WARP_ROWS)
        source = _source(hooks, tiles, height, _span(problem), target.pdl)
        return [Call(source, sympy.Integer(ceil_div(problem.n, tiles.n)), (*arguments, count), height)]


def _for_quantised(problem: MatmulProblem) -> SkinnyTiles | None:
    """Returns tiles for weights in blocks, at each of which the tiled matmul must wait for its product."""
    if not problem.weight_format.scale_block or problem.casts_x:
        return None
    if problem.n * problem.k * problem.weight_bytes <= SMALL_BYTES:
        return fit(SkinnyTiles(8, 2048, 8), problem)
    if problem.rows > WARP_ROWS:  # x then takes twice the registers
        return fit(SkinnyTiles(8, 512, norm_first=True), problem)
    warps = 8 if problem.k > DEEP_COLUMNS else 4
    return fit(SkinnyTiles(8, 256 * warps, warps, norm_first=True), problem)


def _span(problem: MatmulProblem) -> int:
    """Returns the columns of the weights in one cache line."""
    return int(LINE_BYTES / problem.weight_bytes)


def fit(tiles: SkinnyTiles, problem: MatmulProblem) -> SkinnyTiles:
    """Returns tiles that are no deeper than a row needs. One that is not yet normalised could overflow float16."""
    span = _span(problem)
    depth = max(min(tiles.k, power_of_two(problem.k)), span)
    norm_first = problem.normed and (tiles.norm_first or problem.dtype == "float16")
    return SkinnyTiles(tiles.n, depth, min(tiles.warps, depth // span), norm_first)


@cache
def _source(hooks: Hooks, tiles: SkinnyTiles, height: int, span: int, pdl: bool) -> Source:
    signature = Signature(name_of("matmul", hooks), pointer_parameters(hooks.pointers) | {"count_ptr": "*i32"}, pdl)
    run = tiles.warps * span
    runs = ceil_div(hooks.matrix[1], run)
    values = template_values(hooks, tiles.n, run, Scope(("BLOCK_M", "BLOCK_N"), "live"))
    values |= {"height": height, "span": span, "runs": runs, "step_runs": min(ceil_div(tiles.k, run), runs)}
    return render("matmul/skinny", signature, tiles.warps, tiles=tiles, **values)

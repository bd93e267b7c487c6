"""The schedule for one row, or for so few that they seldom share an expert. Each reads the matrices that it picks."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from itertools import product

import sympy

from soar.codegen.hooks import Hooks
from soar.codegen.kernels.describe import name_of, pointer_parameters, uses_pairs
from soar.codegen.kernels.indexed import sum_picks
from soar.codegen.kernels.indexed.problem import IndexedProblem
from soar.codegen.kernels.matmul.matvec import Matvec, MatvecTiles, fit
from soar.codegen.kernels.matmul.printing import template_values
from soar.codegen.kernels.matmul.problem import MatmulSchedule, Product
from soar.codegen.printer import Scope
from soar.codegen.sizes import ceil_div, power_of_two
from soar.codegen.source import Call, Signature, Source, render
from soar.targets import Target

MOST_ROWS = 8


@dataclass(frozen=True)
class PickTiles(MatvecTiles):
    """A program takes `n` rows of one pick's matrix, or of every pick's if it adds them up."""


class IndexedMatvec(MatmulSchedule[IndexedProblem, PickTiles]):
    name = "indexed_matvec"
    tiles_type = PickTiles

    def declines(self, problem: IndexedProblem, target: Target) -> str | None:
        if problem.rows > MOST_ROWS or (problem.rows > 1 and problem.indexing.ids == "constant"):
            return "it would read a matrix again for each of many rows"
        return Matvec().declines(replace(problem, rows=1), target)

    def default(self, problem: IndexedProblem, target: Target) -> PickTiles | None:
        """Returns tiles only for one row. Whether it suits more depends on how many experts they share."""
        if problem.rows > 1:
            return None
        tiles = PickTiles(**vars(Matvec().default(problem, target)))
        if target.is_interpreted:
            return replace(tiles, n=min(tiles.n, 64))
        if problem.has_nibbles:
            return tiles
        k = power_of_two(problem.k)
        if _sums_picks(problem):  # a step takes two loads a thread, unless that would unroll over eight steps
            return fit(PickTiles(1, min(max(2048 // power_of_two(problem.indexing.picks), k // 8), k)), problem)
        if problem.k <= 256:
            return replace(tiles, n=16, warps=2)
        if problem.indexing.ids == "fresh" and not problem.weight_format.is_quantised:
            return PickTiles(2, min(k, 2048), min(k, 2048) // 256)  # nothing is loaded early, so small programs win
        return tiles

    def candidates(self, problem: IndexedProblem, target: Target) -> Iterator[PickTiles]:
        if not _sums_picks(problem):
            yield from (PickTiles(**vars(tiles)) for tiles in Matvec().candidates(problem, target))
            return
        for n, k, warps in product((1, 2, 4), (256, 512, 1024, 2048), (4, 8)):
            a_thread = power_of_two(problem.indexing.picks) * n * k // (32 * warps)
            if k <= max(power_of_two(problem.k), 256) and 8 <= a_thread <= 64 and problem.k <= 16 * k:
                yield fit(PickTiles(n, k, warps), problem)
        if problem.rows > 1 and problem.k <= 2048:  # there are programs enough for each to be one warp
            yield from (fit(PickTiles(n, 512 // n, warps=1), problem) for n in (1, 2, 4))

    def emit_product(self, product: Product, problem: IndexedProblem, tiles: PickTiles, target: Target) -> list[Call]:
        summing = []
        if problem.indexing.is_summed and not _sums_picks(problem):
            product, call = sum_picks.apart(product, problem.rows, target)
            summing.append(call)
        if any(map(uses_pairs, product.hooks.sections)):
            tiles = replace(tiles, n=max(tiles.n, 2))
        programs = ceil_div(problem.n, tiles.n) * (1 if _sums_picks(problem) else problem.indexing.picks)
        many_rows = problem.rows > 1
        source = _source(product.hooks, tiles, many_rows, target.pdl)
        arguments = [*product.arguments, product.live_rows] if many_rows else product.arguments
        return [Call(source, sympy.Integer(problem.rows * programs), tuple(arguments)), *summing]


def _sums_picks(problem: IndexedProblem) -> bool:
    """Whether a program adds up the picks. Packed weights need all of a tile's rows to share their x."""
    return problem.indexing.is_summed and not problem.weight_format.is_packed


@cache
def _source(hooks: Hooks, tiles: PickTiles, many_rows: bool, pdl: bool) -> Source:
    assert hooks.indexing
    parameters = pointer_parameters(hooks.pointers) | ({"count_ptr": "*i32"} if many_rows else {})
    signature = Signature(name_of("indexed_matvec", hooks), parameters, pdl)
    is_summed = hooks.indexing.is_summed
    values = template_values(hooks, tiles.n, tiles.k, Scope(("1", "BLOCK_OUT" if is_summed else "BLOCK_N"), None))
    if is_summed:
        values |= {"listed_rows": "picked_rows", "padded_picks": power_of_two(hooks.indexing.picks)}
    template = "indexed/summed_matvec" if is_summed else "indexed/matvec"
    return render(template, signature, tiles.warps, tiles=tiles, many_rows=many_rows, streams_weights=True, **values)

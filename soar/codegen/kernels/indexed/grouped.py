"""The schedule for any number of rows. A tile holds rows that picked the same expert, and gathers them from x."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from itertools import product

import sympy

from soar.codegen.hooks import Hooks
from soar.codegen.kernels.describe import name_of, pointer_parameters
from soar.codegen.kernels.indexed import sorting, sum_picks
from soar.codegen.kernels.indexed.problem import IndexedProblem
from soar.codegen.kernels.matmul import tile_rules
from soar.codegen.kernels.matmul.matvec import Matvec
from soar.codegen.kernels.matmul.printing import template_values
from soar.codegen.kernels.matmul.problem import MatmulSchedule, Product
from soar.codegen.printer import Scope
from soar.codegen.sizes import ceil_div, power_of_two
from soar.codegen.source import Call, Descriptor, Signature, Source, descriptor_type, render
from soar.targets import Target

MOST_SCANNED = 4096  # ids times a tile's rows. A program compares each with each, and more would spill its registers.
LARGE_TILES = (64, 128, 4, 4), (128, 128, 8, 3), (128, 256, 8, 4), (256, 128, 8, 4)  # m, n, warps and stages
NIBBLE_SHAPES = (128, 64, 4, 4), (128, 128, 4, 3), (128, 128, 4, 4), (128, 256, 4, 3)  # n, k, warps and stages
SHORT_RINGS = (64, 2), (64, 3), (128, 2)  # n and stages


@dataclass(frozen=True)
class GroupedTiles(tile_rules.BlockTiles):
    """Here `tma` is for the weights alone."""

    sorts_first: bool = False  # an earlier launch lists each expert's rows. Otherwise, each program scans the ids.


class GroupedMatmul(MatmulSchedule[IndexedProblem, GroupedTiles]):
    name = "grouped_matmul"
    tiles_type = GroupedTiles

    def declines(self, problem: IndexedProblem, target: Target) -> str | None:
        return None if Matvec().declines(problem, target) else "one row would waste the tensor cores"

    def default(self, problem: IndexedProblem, target: Target) -> GroupedTiles:
        m = _height(problem)
        if target.is_interpreted:
            n, k = (min(power_of_two(size), 1024) for size in (problem.n, problem.k))
            return fit(GroupedTiles(64, n, k, sorts_first=problem.rows > 64), problem, target)
        if problem.weight_format.has_fp8_input:
            n, stages = (64, 4) if m < 64 and problem.k > 1024 else (128, 3)
            tiles = GroupedTiles(min(m, 64), n, 128, stages=stages, flipped=m < 64, tma=True)
        elif problem.dtype == "float32":
            tiles = GroupedTiles(min(m, 64), 64, 32, stages=3)
        elif m <= 64 and problem.has_nibbles:  # each warp takes 32 rows of the weights, which share its work on x
            tiles = GroupedTiles(m, 128, 128, stages=4, flipped=True, tma=True)
        elif m <= 32 and problem.weight_format.scale_block:  # each step waits for its product, so it needs a wide one
            tiles = GroupedTiles(m, 256 if problem.k <= 512 else 128, 128, stages=3, flipped=True, tma=True)
        elif m <= 32:
            tiles = GroupedTiles(m, 64, 128, stages=4, flipped=True, tma=True)
        elif m == 64:
            tiles = GroupedTiles(m, 128, 128, stages=3, flipped=True, tma=True)
        elif target.wgmma and not problem.weight_format.is_quantised:  # those would spill
            tiles = GroupedTiles(m, 256, 64, warps=8, stages=4, tma=True)
        else:
            tiles = GroupedTiles(m, 128, 64, warps=8, stages=3, tma=True)
        return fit(replace(tiles, norm_first=True), problem, target)

    def candidates(self, problem: IndexedProblem, target: Target) -> Iterator[GroupedTiles]:
        """Yields no tiles for float32, like the tiled matmul."""
        m = _height(problem)
        if problem.dtype == "float32":
            return
        shapes = []
        if m <= 64 and problem.has_nibbles:
            heights = (
                each for each in (m // 2, m, 2 * m) if 16 <= each <= min(64, power_of_two(max(problem.rows, 16)))
            )
            shapes += [GroupedTiles(each, *shape, tma=True) for each in heights for shape in NIBBLE_SHAPES]
        elif m <= 64:
            for (n, k, stages), tma in product(
                ((64, 128, 4), (64, 256, 3), (128, 128, 3), (128, 64, 4)), (False, True)
            ):
                shapes.append(GroupedTiles(m, n, k, 4, stages, flipped=True, tma=tma))
            if problem.weight_format.scale_block:  # with fewer stages, more programs share an SM
                shapes += [GroupedTiles(m, n, 128, 4, stages, flipped=True, tma=True) for n, stages in SHORT_RINGS]
            if problem.k <= 1024:  # so shallow a tile is soon done, unless it is wide
                shapes += [GroupedTiles(m, 256, 128, warps, 3, flipped=True, tma=True) for warps in (4, 8)]
            shapes += [replace(each, m=m // 2) for each in shapes if m > 16 and each.tma]
        if m >= 64 and not problem.weight_format.has_fp8_input:
            for (height, n, warps, stages), flipped in product(LARGE_TILES, (False, True)):
                shapes.append(GroupedTiles(height, n, 64, warps, stages, flipped=flipped, tma=True))
        for tiles, sorts_first in product(shapes, (False, True) if problem.assignments >= 256 else (False,)):
            yield fit(replace(tiles, sorts_first=sorts_first, norm_first=True), problem, target)

    def rounded_width(self, tiles: GroupedTiles, problem: IndexedProblem) -> int:
        return tiles.n

    def emit_product(
        self, product: Product, problem: IndexedProblem, tiles: GroupedTiles, target: Target
    ) -> list[Call]:
        before, after = [], []
        if problem.indexing.is_summed:
            product, summing = sum_picks.apart(product, problem.rows, target)
            after.append(summing)
        hooks, arguments, count = product
        arguments = [*arguments, count]
        if tiles.tma:
            arguments[1] = Descriptor.of(arguments[1], problem.k // problem.weight_format.word_columns)
        experts, scanned = problem.indexing.experts, 0
        if problem.indexing.ids == "constant":
            row_tiles = problem.indexing.picks * ceil_div(problem.rows, tiles.m)
        elif tiles.sorts_first:
            row_tiles, ids = sorting.most_tiles(problem, tiles.m), hooks.weight_parts.stop
            sort, arguments[ids] = sorting.sort(problem, arguments[ids], count, target)
            before.append(sort)
        else:
            scanned = power_of_two(problem.assignments)
            row_tiles = min(experts, scanned)
        programs = sympy.Integer(row_tiles * ceil_div(problem.n, tiles.n))
        return [*before, Call(_source(hooks, tiles, scanned, target.pdl), programs, tuple(arguments)), *after]


def _height(problem: IndexedProblem) -> int:
    """Returns the rows of a tile that holds all of most experts' rows, so that their weights are read once."""
    usual = ceil_div(problem.assignments, problem.indexing.experts)
    most = 3 * usual // 2
    if problem.has_nibbles and usual <= 128:  # decoding some experts twice costs less than a taller tile
        most = min(most, 32 if usual <= 32 else 64)
    return max(16, min(power_of_two(min(most, problem.rows)), 128))


def fit(tiles: GroupedTiles, problem: IndexedProblem, target: Target) -> GroupedTiles:
    """Returns the nearest tiles that are legal for the problem."""
    weights = problem.weight_format
    tiles = replace(
        tiles,
        n=min(tiles.n, power_of_two(problem.n)),
        flipped=tiles.flipped or weights.is_decoded,
        tma=tiles.tma and weights.planes == 1,
        sorts_first=(tiles.sorts_first or problem.assignments * tiles.m > MOST_SCANNED)
        and problem.indexing.ids != "constant",
    )
    return tile_rules.fit(tiles, problem, target)


@cache
def _source(hooks: Hooks, tiles: GroupedTiles, scanned: int, pdl: bool) -> Source:
    """`scanned` is the number of ids that a program reads, if it reads them."""
    assert hooks.indexing
    renamed = {"ids_ptr": "lists_ptr"} if tiles.sorts_first else {}
    renamed |= {"weight_ptr": "weight_desc"} if tiles.tma else {}
    parameters = {renamed.get(name, name): kind for name, kind in pointer_parameters(hooks.pointers).items()}
    if tiles.tma:
        words = tiles.k // hooks.weight_format.word_columns
        parameters["weight_desc"] = descriptor_type(hooks.pointers[1].dtype, tiles.n, words)
    signature = Signature(name_of("grouped_matmul", hooks), parameters | {"count_ptr": "*i32"}, pdl)
    values = template_values(hooks, tiles.n, tiles.k, Scope(("BLOCK_M", "BLOCK_N"), "live"))
    values |= {"tiles": tiles, "many_row_tiles": False, "streams_weights": bool(scanned), "scanned": scanned}
    values["padded_experts"] = power_of_two(hooks.indexing.experts)
    template = "scanned" if scanned else "sorted" if tiles.sorts_first else "by_head"
    return render(f"indexed/{template}", signature, tiles.warps, tiles.stages, **values)

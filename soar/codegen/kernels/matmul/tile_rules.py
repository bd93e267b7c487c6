"""The tiles of the tiled matmul: the rule that chooses them, those that are worth timing, and which are legal."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain, product
from typing import TypeVar

from soar.codegen.kernels.matmul.problem import MatmulProblem
from soar.codegen.sizes import ceil_div, power_of_two
from soar.runtime.graph.dtypes import ITEM_BYTES
from soar.targets import Target


@dataclass(frozen=True)
class BlockTiles:
    m: int  # rows of x
    n: int
    k: int
    warps: int = 4
    stages: int = 1
    flipped: bool = False  # the weights are the first operand
    split: int = 1  # programs that share the depth of a tile
    tma: bool = False
    persistent: bool = False  # one program for each SM, looping over tiles
    halves: bool = False  # the store hooks run on half a tile at a time
    norm_first: bool = False

    @property
    def tail(self) -> int:
        """Triton's blocks are powers of two, so 160 rows are 128 and a tail of 32. It needs `flipped` and `tma`."""
        return self.m - (1 << self.m.bit_length() - 1)

    @property
    def stored_width(self) -> int:
        """The columns that the store hooks take at a time."""
        return self.n // 2 if self.halves else self.n

    def count(self, problem: MatmulProblem) -> int:
        """Returns how many tiles cover the result."""
        return ceil_div(problem.rows, self.m) * ceil_div(problem.n, self.n)


T = TypeVar("T", bound=BlockTiles)

MANY_ROW_TILES = (
    BlockTiles(128, 256, 64, warps=8, stages=4, tma=True),
    BlockTiles(128, 128, 64, warps=8, stages=6, tma=True),
    BlockTiles(128, 64, 128, warps=8, stages=4, tma=True),
    BlockTiles(64, 128, 64, stages=8, tma=True),
    BlockTiles(64, 64, 128, stages=6, tma=True),
    BlockTiles(64, 32, 128, stages=6, tma=True),
)
FP8_TILES = (
    BlockTiles(128, 256, 128, warps=8, stages=4, tma=True),
    BlockTiles(128, 128, 128, warps=8, stages=4, tma=True),
    *(BlockTiles(64, n, 128, stages=6, tma=True) for n in (128, 64, 32)),
)
NIBBLE_SHAPES = (64, 256, 4, 3), (64, 512, 4, 3), (128, 256, 4, 3)  # n, k, warps and stages
NARROW_TILES = BlockTiles(16, 16, 256, warps=2, stages=5, split=2)
TILED_SPLIT_COLUMNS = 2500  # adding up a tile's parts takes as long as loading this many


def by_rule(problem: MatmulProblem, target: Target) -> BlockTiles:
    rows, weights = problem.rows, problem.weight_format
    if _is_narrow(problem) and NARROW_TILES.count(problem) * NARROW_TILES.split <= target.sms:
        return fit(NARROW_TILES, problem, target)
    if rows <= 32 and problem.dtype != "float32" and problem.has_nibbles:
        return fit(_few_rows_of_nibbles(problem, target), problem, target)
    if weights.has_fp8_input:
        return fit(_for_fp8(problem, target), problem, target)
    if rows > 64 and problem.dtype != "float32" and not weights.is_quantised:
        return fit(_fewest_loads(problem, target), problem, target)
    m = min(power_of_two(max(rows, 16)), 64)
    if problem.dtype == "float32":
        tiles = BlockTiles(m, 64, 32, stages=3)
    elif rows > 64:
        n, warps = (128, 8) if rows > 256 else (64, 4)
        tiles = BlockTiles(128, n, 128, warps, stages=3, flipped=True, tma=True)
    elif weights.is_packed:
        tiles = BlockTiles(m, 64, 256 if m < 64 else 128, stages=4, flipped=True)
    elif weights.is_quantised and rows <= 16 and not weights.scale_block:
        tiles = BlockTiles(m, 32, 256, warps=2, stages=4, flipped=True, norm_first=True)
    else:
        depth, stages = (256, 4) if target.wgmma and m < 64 else (128, 6)
        norm_first = m > 16 or weights.is_quantised
        tiles = BlockTiles(m, 64, depth, stages=stages, flipped=True, tma=True, norm_first=norm_first)
        if depth > 128 and tiles.count(problem) > target.sms:  # so that two programs share an SM
            tiles = replace(tiles, k=128, norm_first=True)
    if not problem.normed or (weights.scale_block and 4 * tiles.count(problem) <= target.sms):
        room = target.sms * (2 if weights.is_quantised else 1)
        tiles = replace(
            tiles,
            split=max(1, min(room // tiles.count(problem), problem.k // (512 if weights.scale_block else 1024), 4)),
        )
    return fit(tiles, problem, target)


def _is_narrow(problem: MatmulProblem) -> bool:
    """Whether it has as few outputs as a router. The usual tiles would leave so long a sum to one or two programs."""
    return problem.n <= 256 and problem.k >= 1024 and not problem.weight_format.is_quantised


def _few_rows_of_nibbles(problem: MatmulProblem, target: Target) -> BlockTiles:
    """Returns tiles of which each SM gets up to three, so that some decode while others multiply."""
    m = power_of_two(max(problem.rows, 16))
    n = 128 if m > 16 and problem.n >= 128 * target.sms else 64
    tiles = BlockTiles(m, n, 256, stages=3, flipped=True, tma=True)
    return replace(tiles, split=max(1, min(3 * target.sms // tiles.count(problem), problem.k // 1024, 4)))


def _waves(tiles: BlockTiles, problem: MatmulProblem, target: Target) -> int:
    return ceil_div(tiles.count(problem) * tiles.split, target.sms)


def _loads(tiles: BlockTiles, problem: MatmulProblem, target: Target) -> int:
    """Returns how many values the busiest SM loads."""
    columns = problem.k // tiles.split + (TILED_SPLIT_COLUMNS if tiles.split > 1 else 0)
    return _waves(tiles, problem, target) * (tiles.m + tiles.n) * columns


def _fewest_loads(problem: MatmulProblem, target: Target) -> BlockTiles:
    """Returns the shape with which the busiest SM loads least. Large tiles reuse more, and small ones fill the GPU."""
    shapes = [each for each in MANY_ROW_TILES if each.n <= 128 or (target.wgmma and problem.rows > 128)]
    if problem.rows <= 128:
        shapes += [replace(each, split=2) for each in shapes]
    if target.tma:
        shapes += _with_tails(problem.rows)
    best = min(shapes, key=lambda tiles: (_loads(tiles, problem, target), tiles.m * tiles.n > 128 * 128))
    is_long = problem.rows > 128 and _waves(best, problem, target) > 3 and not best.tail
    return replace(best, persistent=True, halves=best.n > 128) if is_long else best


def _for_fp8(problem: MatmulProblem, target: Target) -> BlockTiles:
    """Returns the shape with which the busiest SM loads least. Of steps that are scaled, only one shape is fast."""
    if problem.weight_format.scale_block:
        return BlockTiles(64, 128, 128, stages=6, tma=True)
    shapes = (each for each in FP8_TILES if each.n <= 128 or target.wgmma)
    return min(shapes, key=lambda tiles: _loads(tiles, problem, target))


def _with_tails(rows: int) -> list[BlockTiles]:
    """Returns tiles that hold all the rows or half of them, where a power of two would multiply much padding."""
    shapes = (rows, 128, 64, 8, 5), (rows, 64, 64, 4, 7), (rows // 2, 64, 128, 4, 5)
    fitting = rows > 128 and rows % 32 == 0 and rows.bit_count() == 2
    return [BlockTiles(*shape, flipped=True, tma=True) for shape in shapes if fitting and shape[0] < 256]


def fit(tiles: T, problem: MatmulProblem, target: Target) -> T:
    """Returns the nearest tiles that are legal for the problem and fit the target's shared memory."""
    size, weights = ITEM_BYTES[problem.dtype], problem.weight_format
    least_k = 32 if weights.has_fp8_input else 16  # that the tensor cores take
    if problem.deterministic:
        tiles = _in_one_order(tiles, problem)
    # A step takes whole groups of columns, and stays within a block that shares a scale.
    tiles = replace(tiles, k=max(min(tiles.k, weights.scale_block or tiles.k), weights.column_group))
    if weights.is_packed:
        tiles = replace(tiles, m=power_of_two(tiles.m), flipped=True, persistent=False, norm_first=True)
    strides = (problem.k, problem.n) if weights.is_column_major else (problem.k,)
    tma = tiles.tma and target.tma and all(stride * problem.weight_bytes % 16 == 0 for stride in strides)
    # Rows that are not yet normalised could overflow float16, and each program repeats the work on them.
    norm_first = tiles.norm_first or tiles.m > 32 or tiles.split > 1 or problem.dtype == "float16"
    tiles = replace(
        tiles,
        m=tiles.m if tma else power_of_two(tiles.m),
        n=max(tiles.n, 16),
        k=max(min(tiles.k, power_of_two(problem.k)), least_k),
        tma=tma,
        persistent=tiles.persistent
        and tma
        and problem.k > tiles.k,  # or Triton pipelines the loop over tiles, and fails
        norm_first=problem.normed and norm_first,
    )
    # A persistent kernel stores one tile while it loads the next, so it needs room for both.
    spare = tiles.m * tiles.n * size // (1 + tiles.halves) if tiles.persistent else 4096
    stage_bytes = int((tiles.m * problem.x_bytes + tiles.n * problem.weight_bytes) * tiles.k)
    stages = (target.shared_bytes - spare) // stage_bytes
    if stages < min(tiles.stages, 3) and tiles.k > 64:
        return fit(replace(tiles, k=tiles.k // 2), problem, target)
    return replace(tiles, stages=max(1, min(tiles.stages, stages)))


def _in_one_order(tiles: T, problem: MatmulProblem) -> T:
    """Returns tiles that use the tensor cores, which add 16 columns at a time, first to last, whatever the tile."""
    tiles = replace(tiles, m=max(tiles.m, 16), split=1, norm_first=True)
    if problem.weight_format.is_quantised:  # smaller tiles take another instruction, for which Triton reorders columns
        tiles = replace(tiles, n=max(tiles.n, 64), warps=max(tiles.warps, 4))
    if problem.weight_format.scale_block:  # each step is scaled, and so rounded, by itself
        tiles = replace(tiles, k=64)
    return tiles


def worth_timing(problem: MatmulProblem, target: Target) -> Iterator[BlockTiles]:
    """Yields each shape of tile, with as many parts as keep the GPU between a third full and twice full."""
    shapes = _quantised_shapes(problem) if problem.weight_format.is_quantised else _dense_shapes(problem.rows)
    if problem.weight_format.has_fp8_input:
        shapes = _fp8_shapes(problem)
    if _is_narrow(problem) and problem.rows <= 1024:
        shapes = chain(shapes, [NARROW_TILES])
    for tiles, split in product(shapes, (1, 2, 4, 8)):
        programs = tiles.count(problem) * split
        room, least_steps = (4, 2) if problem.has_nibbles else (2, 4)
        fits = programs <= room * target.sms and problem.k >= least_steps * split * tiles.k and not tiles.persistent
        if (split == 1 or fits) and (3 * programs >= target.sms or tiles.n <= 32):
            yield fit(replace(tiles, split=split), problem, target)
            yield fit(replace(tiles, split=split, norm_first=True), problem, target)


def _dense_shapes(rows: int) -> Iterator[BlockTiles]:
    m = power_of_two(max(rows, 16))
    if rows <= 64:
        for (k, stages), tma in product(((128, 4), (128, 6), (256, 4), (256, 5)), (False, True)):
            yield BlockTiles(m, 64, k, 4, stages, flipped=True, tma=tma)
        yield BlockTiles(m, 128, 128, 8, 5, flipped=True, tma=True)
        yield BlockTiles(m, 32, 256, 4, 5, tma=rows > 32)
        yield BlockTiles(m, 16, 256, 4 if rows > 16 else 2, 5, tma=rows > 32)
    if 64 < rows <= 1024:
        for height, n, k, warps, stages in (
            (64, 32, 128, 4, 6),
            (64, 64, 128, 4, 6),
            (64, 128, 64, 4, 8),
            (128, 32, 128, 8, 5),
            (128, 64, 128, 8, 4),
            (128, 128, 64, 4, 3),
            (128, 128, 64, 8, 6),
            (128, 256, 64, 8, 4),
        ):
            if rows <= 256 or height * n >= 64 * 128:
                yield BlockTiles(height, n, k, warps, stages, tma=True)
    if 64 < rows <= 256:
        yield BlockTiles(m // 2, 64, 128, 4, 6, flipped=True, tma=True)
        yield BlockTiles(m // 2, 256, 64, 8, 4, flipped=True, tma=True)
        yield BlockTiles(m // 2, 128, 64, 8, 6, flipped=True, tma=True)
        yield BlockTiles(m, 64, 64, 4, 6, flipped=True, tma=True)
        yield BlockTiles(m, 128, 64, 8, 6, flipped=True, tma=True)
    for tiles in _with_tails(rows):
        yield from (tiles, replace(tiles, k=64, warps=4, stages=3))  # with the second, two programs share an SM
    if rows > 64:
        yield BlockTiles(128, 128, 64, 8, 6, tma=True, persistent=True)
        yield BlockTiles(128, 256, 64, 8, 4, tma=True, persistent=True, halves=True)
    if rows > 1024:
        yield BlockTiles(128, 256, 64, 8, 3, tma=True, persistent=True)
        yield BlockTiles(128, 256, 64, 8, 4, tma=True)
        yield BlockTiles(128, 128, 64, 4, 3, tma=True)


def _fp8_shapes(problem: MatmulProblem) -> Iterator[BlockTiles]:
    rows, is_scaled = problem.rows, bool(problem.weight_format.scale_block)
    yield from (each for each in FP8_TILES if (each.n <= 128 or not is_scaled) and (rows <= 1024 or each.m > 64))
    if rows <= 256:
        yield BlockTiles(128, 64, 128, 8, 6, tma=True)
        yield from (replace(each, k=128) for each in _with_tails(rows) if each.m < 128 or not is_scaled)
    if rows <= 256 and not is_scaled:
        yield BlockTiles(power_of_two(rows), 128, 128, 8, 4, flipped=True, tma=True)


def _quantised_shapes(problem: MatmulProblem) -> Iterator[BlockTiles]:
    """Yields only flipped tiles: weights are dequantised in registers, where only the first operand can be."""
    m = min(power_of_two(max(problem.rows, 16)), 128)
    if problem.rows <= 64 and problem.has_nibbles:
        yield from (BlockTiles(m, *shape, flipped=True, tma=tma) for shape in NIBBLE_SHAPES for tma in (False, True))
        return
    if problem.rows <= 64:
        deepest = 512 if problem.weight_format.is_packed else 256
        for (k, stages), tma in product(((256, 4), (128, 4), (deepest, 3)), (False, True)):
            yield BlockTiles(m, 64, k, 4, stages, flipped=True, tma=tma)
        yield BlockTiles(m, 32, 256, 2, 4, flipped=True)
        return
    shapes = [(128, 128, 64, 8, 4), (128, 128, 128, 8, 4), (128, 64, 128, 4, 3)]
    if problem.rows <= 256:
        shapes += [(128, 64, 64, 4, 5), (64, 64, 128, 4, 4), (64, 128, 128, 4, 3)]
    if problem.rows > 128:
        shapes += [(256, 128, 64, 8, 4), (256, 64, 64, 4, 3)]
    yield from (BlockTiles(*shape, flipped=True, tma=True) for shape in shapes)

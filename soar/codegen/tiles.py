"""Tile sizes: the rules that choose them from a kernel's shape and the target."""

from dataclasses import dataclass, replace
from itertools import product
from typing import NamedTuple

from soar.formats.exact12_codec import GROUP
from soar.runtime.graph.dtypes import ITEM_BYTES
from soar.targets import Target


@dataclass(frozen=True)
class MatmulTiles:
    m: int  # rows of x; 1 selects multiply-adds instead of tensor cores
    n: int
    k: int
    warps: int = 4
    stages: int = 1
    flipped: bool = False  # the weights are the first operand
    split: int = 1  # programs that share the depth of a tile
    tma: bool = False
    persistent: bool = False  # one program for each SM, looping over tiles
    halves: bool = False  # the store hooks run on half a tile at a time
    norm_first: bool = False  # a fused RMSNorm runs as a row kernel before the matmul
    specialised: bool = False  # some warps copy and others multiply

    @property
    def tail(self) -> int:
        """Triton's blocks are powers of two, so 160 rows are 128 and a tail of 32. It needs `flipped` and `tma`."""
        return self.m - (1 << self.m.bit_length() - 1)


@dataclass(frozen=True)
class AttentionTiles:
    keys: int
    warps: int = 4
    stages: int = 1
    tokens: int = 1  # of queries
    splits: int = 1  # programs that share a context
    tma: bool = False
    specialised: bool = False  # some warps copy and others multiply


class RowTiles(NamedTuple):
    m: int
    n: int
    warps: int


class MatmulProblem(NamedTuple):
    rows: int
    n: int
    k: int
    dtype: str
    normed: bool
    scales: int = 0  # for each row of its weights, if those are in FP8
    exact12: bool = False
    deterministic: bool = False
    casts_x: bool = False  # whether its narrow weights meet an x of another dtype

    @property
    def weight_size(self) -> float:
        return 1 if self.scales else 1.5 if self.exact12 else ITEM_BYTES[self.dtype]

    @property
    def widens(self) -> bool:
        """Whether its weights pass through registers, from where only the first operand can come."""
        return bool(self.scales or self.exact12)

    @property
    def key(self) -> str:
        fp8 = f" fp8/{self.k // self.scales}" if self.scales > 1 else " fp8" * self.scales
        kind = self.dtype + fp8 + " exact12" * self.exact12 + " deterministic" * self.deterministic
        return f"matmul {kind} {self.n}x{self.k}{' normed' * self.normed}{' cast' * self.casts_x} rows={self.rows}"


class AttentionProblem(NamedTuple):
    rows: int
    kind: str  # singles, split or chunks
    kv_heads: int
    group: int  # query heads for each KV head
    head_size: int
    dtype: str
    plain: bool = True  # with no window and no soft cap
    fp8: bool = False  # whether the pool is
    deterministic: bool = False

    @property
    def key(self) -> str:
        kind = self.kind if self.plain or self.kind != "chunks" else "limited chunks"
        dtype = self.dtype + " fp8" * self.fp8 + " deterministic" * self.deterministic
        return f"attention {dtype} {self.kv_heads}x{self.group}x{self.head_size} {kind} rows={self.rows}"


Problem = MatmulProblem | AttentionProblem
Tiles = MatmulTiles | AttentionTiles

MANY_ROW_TILES = (
    MatmulTiles(128, 256, 64, warps=8, stages=4, tma=True),
    MatmulTiles(128, 128, 64, warps=8, stages=6, tma=True),
    MatmulTiles(128, 64, 128, warps=8, stages=4, tma=True),
    MatmulTiles(64, 128, 64, stages=8, tma=True),
    MatmulTiles(64, 64, 128, stages=6, tma=True),
    MatmulTiles(64, 32, 128, stages=6, tma=True),
)
SPLIT_COLUMNS = 1400  # adding up a specialised matmul's parts takes as long as multiplying this many
# Shared memory that a specialised matmul needs beside its ring: for barriers, and to transpose an unsplit tile.
BARRIER_BYTES, TRANSPOSE_BYTES = 1 << 10, 16 << 10


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(at_least: int) -> int:
    return 1 << (max(at_least, 1) - 1).bit_length()


def widens_first(problem: MatmulProblem, target: Target) -> bool:
    """With many rows it pays to widen the weights once, into memory. That rounds otherwise than the smaller buckets."""
    if specialised_matmuls(problem, target):  # those widen at no cost, but gather for exact12's exceptions in each row
        return problem.exact12 and problem.rows >= 2048
    least_rows = 384 if problem.exact12 else 1024
    return problem.widens and problem.rows >= least_rows and problem.dtype != "float32" and not problem.deterministic


def choose(problem: Problem, target: Target) -> Tiles:
    return choose_matmul(problem, target) if isinstance(problem, MatmulProblem) else choose_attention(problem, target)


def choose_matmul(problem: MatmulProblem, target: Target) -> MatmulTiles:
    rows, n, k, *_ = problem
    if problem.key in target.tiles:
        return MatmulTiles(**target.tiles[problem.key])
    if target.capability is None:
        m = 64 if problem.deterministic else 1 if rows == 1 else min(power_of_two(max(rows, 16)), 256)
        return fit_matmul(MatmulTiles(m, min(power_of_two(n), 1024), min(power_of_two(k), 1024)), problem, target)
    if problem.deterministic:
        usual = problem._replace(rows=max(rows, 4), deterministic=False)
        tiles = choose_matmul(usual, target)
        return fit_matmul(_unspecialised(usual, target) if tiles.specialised else tiles, problem, target)
    if shapes := specialised_matmuls(problem, target):
        return min(shapes, key=lambda tiles: _specialised_cost(tiles, problem, target))
    return _unspecialised(problem, target)


def _unspecialised(problem: MatmulProblem, target: Target) -> MatmulTiles:
    rows, n, k, dtype, *_ = problem
    if rows == 1 and problem.exact12:
        warps = min(power_of_two(ceil_div(k, 1024)), 4)
        return fit_matmul(MatmulTiles(1, 4, 1024 * warps, warps), problem, target)
    if rows == 1:
        depth = min(power_of_two(k), 2048)
        depth = depth // 2 if depth > 512 and -k % depth >= depth // 2 else depth
        return fit_matmul(MatmulTiles(1, 2 if k > depth == 2048 and not problem.scales else 4, depth), problem, target)
    if rows > 64 and dtype != "float32" and not problem.widens:
        return fit_matmul(_fewest_loads(rows, n, target), problem, target)
    m = min(power_of_two(max(rows, 16)), 64)
    if dtype == "float32":
        tiles = MatmulTiles(m, 64, 32, stages=3)
    elif problem.widens and rows > 64:
        tiles = MatmulTiles(128, *((128, 128, 8) if rows > 256 else (64, 128, 4)), stages=3, flipped=True, tma=True)
    elif problem.exact12:
        tiles = MatmulTiles(m, 64, 256 if m < 64 else 128, stages=4, flipped=True)
    elif problem.scales and rows <= 16:
        tiles = MatmulTiles(m, 32, 256, warps=2, stages=4, flipped=True, norm_first=True)
    else:
        depth = 256 if target.tma and m < 64 else 128
        tiles = MatmulTiles(m, 64, depth, stages=4 if depth > 128 else 6, flipped=True, tma=True, norm_first=m > 16)
    if not problem.normed:
        programs = ceil_div(rows, tiles.m) * ceil_div(n, tiles.n)
        room = target.sms * (2 if problem.widens else 1)
        tiles = replace(tiles, split=max(1, min(room // programs, k // 1024, 4)))
    return fit_matmul(tiles, problem, target)


def _fewest_loads(rows: int, n: int, target: Target) -> MatmulTiles:
    """The shape with which the busiest SM loads least. Large tiles reuse more, and small ones fill the GPU."""

    def waves(tiles: MatmulTiles) -> int:
        return ceil_div(ceil_div(rows, tiles.m) * ceil_div(n, tiles.n), target.sms)

    shapes = [*MANY_ROW_TILES, *with_tails(rows)] if target.tma else [each for each in MANY_ROW_TILES if each.n <= 128]
    best = min(shapes, key=lambda tiles: waves(tiles) * (tiles.m + tiles.n))
    return replace(best, persistent=True, halves=best.n > 128) if waves(best) > 1 and not best.tail else best


def specialised_matmuls(problem: MatmulProblem, target: Target) -> list[MatmulTiles]:
    """Tiles that widen narrow weights beside the product. Up to 32 rows that gains nothing: reading takes longer."""
    plain = problem.scales <= 1 and ITEM_BYTES[problem.dtype] == 2 and not (problem.casts_x or problem.deterministic)
    fits = problem.k % 64 == 0 and problem.k <= 1 << 16  # the gather holds a row of x in shared memory
    if not (problem.widens and plain and fits and problem.rows > 32 and _has_warp_groups(target)):
        return []
    found = []
    for m, split in product((256, 128, 64), (1, 2, 4)):
        k = 64 if m == 256 or problem.k % 128 else 128
        jobs = ceil_div(problem.rows, m) * ceil_div(problem.n, 128) * split
        if split == 1 or (jobs <= target.sms and problem.k % (k * split) == 0):
            room = target.shared_bytes - BARRIER_BYTES - TRANSPOSE_BYTES * (split == 1)
            stages = min(room // int(k * (2 * m + 128 * problem.weight_size)), 8)
            shape = MatmulTiles(m, 128, k, 4, stages, flipped=True, split=split, tma=True, persistent=split == 1)
            found.append(replace(shape, halves=True, norm_first=problem.normed, specialised=True))
    return found


def _specialised_cost(tiles: MatmulTiles, problem: MatmulProblem, target: Target) -> int:
    """Fitted on an H200, where widening a column takes as long as multiplying it by 64 rows."""
    waves = ceil_div(ceil_div(problem.rows, tiles.m) * ceil_div(problem.n, tiles.n) * tiles.split, target.sms)
    return waves * (tiles.m + 64) * (problem.k // tiles.split + SPLIT_COLUMNS * (tiles.split > 1))


def _has_warp_groups(target: Target) -> bool:
    return target.capability == 90 and target.tma


def with_tails(rows: int) -> list[MatmulTiles]:
    """Tiles that hold all the rows or half of them, where a power of two would multiply much padding."""
    shapes = (rows, 128, 64, 8, 5), (rows, 64, 64, 4, 7), (rows // 2, 64, 128, 4, 5)
    fitting = rows > 128 and rows % 32 == 0 and rows.bit_count() == 2
    return [MatmulTiles(*shape, flipped=True, tma=True) for shape in shapes if fitting and shape[0] < 256]


def fit_matmul(tiles: MatmulTiles, problem: MatmulProblem, target: Target) -> MatmulTiles:
    """The nearest tiles that are legal for the problem and fit the target's shared memory."""
    size = ITEM_BYTES[problem.dtype]
    if problem.deterministic:
        tiles = _in_one_order(tiles, problem)
    if problem.scales > 1:  # one row takes whole blocks of columns that share a scale; more take part of one
        tiles = replace(tiles, k=(max if tiles.m == 1 else min)(tiles.k, problem.k // problem.scales))
    if problem.exact12:
        tiles = replace(tiles, k=max(tiles.k, GROUP))
    if problem.exact12 and tiles.m > 1:
        tiles = replace(tiles, m=power_of_two(tiles.m), flipped=True, persistent=False, norm_first=True)
    tma = tiles.tma and target.tma and problem.k * problem.weight_size % 16 == 0
    # Rows that are not yet normalised could overflow float16, and each program repeats the work on them.
    norm_first = tiles.norm_first or tiles.m > 32 or tiles.split > 1 or (problem.dtype == "float16" and tiles.m > 1)
    persistent = tiles.persistent and tma and problem.k > tiles.k  # or Triton pipelines the loop over tiles, and fails
    m = tiles.m if tma else power_of_two(tiles.m)
    tiles = replace(tiles, m=m, tma=tma, persistent=persistent, norm_first=problem.normed and norm_first)
    tiles = (
        replace(tiles, n=max(tiles.n, 16), k=max(min(tiles.k, power_of_two(problem.k)), 16)) if tiles.m > 1 else tiles
    )
    # A persistent kernel stores one tile while it loads the next, so it needs room for both.
    spare = tiles.m * tiles.n * size // (1 + tiles.halves) if tiles.persistent else 4096
    stages = (target.shared_bytes - spare) // int((tiles.m * size + tiles.n * problem.weight_size) * tiles.k)
    if stages < min(tiles.stages, 3) and tiles.k > 64:
        return fit_matmul(replace(tiles, k=tiles.k // 2), problem, target)
    return replace(tiles, stages=max(1, min(tiles.stages, stages)))


def _in_one_order(tiles: MatmulTiles, problem: MatmulProblem) -> MatmulTiles:
    """Tensor cores add 16 columns at a time, from first to last, whatever the tile. So all must go through them."""
    tiles = replace(tiles, m=max(tiles.m, 16), split=1, norm_first=True)
    if problem.widens:  # smaller tiles take another instruction, for which Triton reorders widened columns
        tiles = replace(tiles, n=max(tiles.n, 64), warps=max(tiles.warps, 4))
    return replace(tiles, k=64) if problem.scales > 1 else tiles  # each step is scaled, and so rounded, by itself


def choose_attention(problem: AttentionProblem, target: Target) -> AttentionTiles:
    if problem.key in target.tiles:
        return AttentionTiles(**target.tiles[problem.key])
    programs = problem.rows * problem.kv_heads
    if problem.deterministic:
        tiles = AttentionTiles(64, stages=5, tma=problem.kind == "chunks")
    elif problem.kind == "chunks" and problem.head_size == 128 and can_specialise(problem, target):
        tiles = specialised(problem, target)
    elif problem.kind == "chunks":
        tall = programs * problem.group >= 128 * 2 * target.sms and 64 < problem.head_size <= 128
        tokens = max(1, (32 if problem.dtype == "float32" else 128 if tall else 64) // power_of_two(problem.group))
        tiles = AttentionTiles(64, stages=3, tokens=min(tokens, target.span_tokens), tma=True)
    elif problem.kind == "split":
        tiles = AttentionTiles(64, stages=3, splits=min(max(power_of_two(2 * target.sms // programs), 2), 64))
    elif programs <= target.sms:
        tiles = AttentionTiles(256, warps=8)
    elif problem.fp8 and problem.head_size <= 128:  # widening takes many instructions, and one warp has fewest others
        tiles = AttentionTiles(64, stages=5) if programs <= 4 * target.sms else AttentionTiles(32, 1, 5, tma=True)
    else:
        tiles = AttentionTiles(64, stages=3) if programs <= 8 * target.sms else AttentionTiles(32, warps=2, stages=3)
    return fit_attention(tiles, problem, target)


def can_specialise(problem: AttentionProblem, target: Target) -> bool:
    fits = problem.head_size in (64, 128) and problem.group <= 128 and ITEM_BYTES[problem.dtype] == 2
    return fits and problem.plain and not problem.fp8 and _has_warp_groups(target)


def specialised(problem: AttentionProblem, target: Target, stages: int = 2) -> AttentionTiles:
    """Always two pages of keys for 128 rows of queries."""
    tokens = min(128 // power_of_two(problem.group), target.span_tokens)
    return AttentionTiles(128, stages=stages, tokens=tokens, tma=True, specialised=True)


def fit_attention(tiles: AttentionTiles, problem: AttentionProblem, target: Target) -> AttentionTiles:
    if problem.deterministic:  # a single token is padded to a prompt's tile, so that it gets the same sums
        tokens = max(1, (32 if problem.dtype == "float32" else 64) // power_of_two(problem.group))
        tiles = AttentionTiles(64, stages=tiles.stages, tokens=min(tokens, target.span_tokens), tma=tiles.tma)
    if tiles.specialised:
        return tiles
    size = ITEM_BYTES[problem.dtype]
    tma = tiles.tma and target.tma and size == 2 and problem.head_size % (16 if problem.fp8 else 8) == 0
    row_bytes = power_of_two(problem.head_size) * size
    room = target.shared_bytes - 2 * power_of_two(max(16, tiles.tokens * problem.group)) * row_bytes
    while 2 * tiles.keys * row_bytes * tiles.stages > room and tiles.keys > 16:
        tiles = replace(tiles, stages=2) if tiles.stages > 2 else replace(tiles, keys=tiles.keys // 2)
    return replace(tiles, tma=tma)


def choose_rows(rows: int, width: int, group: int | None, target: Target) -> RowTiles:
    n = power_of_two(max(group or min(width, 1024), 2))
    if target.capability is None:
        return RowTiles(min(power_of_two(rows), max(1, 65536 // n)), n, 4)
    m = max(1, 1024 // n) if rows > 32 or target.deterministic else 1
    return RowTiles(m, n, min(max(m * n // 256, 1), 16))

"""The schedule for any attention: a program folds tile after tile of keys into a running softmax."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from itertools import permutations, product

from soar.codegen.hooks import Fused
from soar.codegen.kernels.attention.problem import (
    SHORT_WINDOW,
    AttentionProblem,
    Layer,
    input_arguments,
    prefill_jobs,
    rounds_each_head,
)
from soar.codegen.kernels.schedule import Schedule
from soar.codegen.sizes import ceil_div, power_of_two
from soar.codegen.source import (
    ROWS,
    Call,
    Scratch,
    Signature,
    Source,
    at_most,
    count_of,
    descriptor_type,
    pointer_type,
    render,
)
from soar.runtime.artifact.plan import Argument
from soar.runtime.artifact.state import Step
from soar.runtime.cache.spec import PAGE_TOKENS
from soar.runtime.graph.dtypes import FP8, ITEM_BYTES
from soar.targets import Target

# Keys, warps and stages. A page's number is loaded a stage ahead of its keys, so two buffers take five stages.
SPLIT_LOOPS = (128, 4, 1), (128, 4, 3), (64, 4, 3), (64, 4, 5), (32, 2, 3), (32, 2, 5)
DECODE_LOOPS = (256, 8, 1), (256, 4, 1), *SPLIT_LOOPS, (64, 2, 3), (32, 4, 3), (32, 1, 3)
# Dequantising takes many instructions, and these spend fewer on the rest.
FP8_LOOPS = (32, 1, 3), (32, 1, 5), (64, 1, 3), (64, 2, 3), (64, 2, 5), (64, 4, 5)
MOST_RESULTS = 64 * 512  # of a tile, which take half the registers of eight warps
MERGED_COLUMNS = 128  # by one program
FIXED_SPLITS, FIXED_RUN = 32, 512  # that a deterministic context has, and the keys that each takes in its turn


@dataclass(frozen=True)
class KeyTiles:
    keys: int
    warps: int = 4
    stages: int = 1
    tokens: int = 1  # of queries
    splits: int = 1  # programs that share a context
    tma: bool = False
    heads: int = 0  # of queries, if not all that share a KV head. It divides their number.
    early: bool = False  # the first tile of keys is loaded before the wait. A step must have no other token.


class TiledAttention(Schedule[AttentionProblem, KeyTiles]):
    name = "tiled_attention"
    tiles_type = KeyTiles

    def declines(self, problem: AttentionProblem, target: Target) -> None:
        return None

    def default(self, problem: AttentionProblem, target: Target) -> KeyTiles:
        programs = problem.rows * problem.kv_heads
        if problem.deterministic:
            is_split = problem.phase == "split" and programs < 2 * target.sms
            tiles = KeyTiles(64, stages=5, splits=FIXED_SPLITS if is_split else 1, tma=problem.phase == "prefill")
        elif problem.is_wide:
            tiles = _wide_default(problem, target)
        elif problem.phase == "prefill":
            tiles = _prefill_default(problem, target)
        elif problem.phase == "split":
            splits = _splits(problem, target, least=2)
            tiles = KeyTiles(32 if problem.value_size > 128 and splits >= 32 else 64, stages=3, splits=splits)
        elif programs <= target.sms:
            tiles = KeyTiles(256, warps=8, early=True)
        elif problem.fp8 and problem.head_size <= 128:
            tiles = KeyTiles(64, stages=5) if programs <= 4 * target.sms else KeyTiles(32, 1, 5, tma=True)
        else:
            tiles = KeyTiles(64, stages=3) if programs <= 8 * target.sms else KeyTiles(32, warps=2, stages=3)
        return fit(tiles, problem, target)

    def candidates(self, problem: AttentionProblem, target: Target) -> Iterator[KeyTiles]:
        return (fit(tiles, problem, target) for tiles in _worth_timing(problem, target))

    def rounds(self, fused: Fused, problem: AttentionProblem, tiles: KeyTiles) -> bool:
        return rounds_each_head(fused, problem)

    def emit(self, fused: Fused, problem: AttentionProblem, tiles: KeyTiles, target: Target) -> list[Call]:
        is_prefill, fixed = problem.phase == "prefill", FIXED_RUN if problem.deterministic else 0
        source, merge = _sources(Layer.of(fused, problem), tiles, is_prefill, target.span_tokens, target.pdl, fixed)
        inputs = input_arguments(fused, problem, tiles.tma)
        slices = problem.group // (tiles.heads or problem.group)
        if is_prefill:
            return [Call(source, prefill_jobs(problem, tiles.tokens, target) * slices, (*inputs, *fused.stored))]
        programs = at_most(ROWS, target.decode_buckets[-1]) * problem.kv_heads * slices * tiles.splits
        if merge is None:
            return [Call(source, programs, (*inputs, *fused.stored))]
        heads = ROWS * problem.kv_heads * problem.group
        shares = [Scratch(heads * tiles.splits * width * 4) for width in (problem.value_size, 1, 1)]
        merges = heads * ceil_div(problem.value_size, MERGED_COLUMNS)
        return [
            Call(source, programs, (*inputs, *shares)),
            Call(merge, merges, (*shares, Argument("positions"), count_of(Step.TOKENS), *fused.stored)),
        ]


def _prefill_default(problem: AttentionProblem, target: Target) -> KeyTiles:
    tall_tiles, is_16_bits = problem.rows * problem.kv_heads * problem.group // 128, problem.dtype != "float32"
    if problem.value_size > 128 and is_16_bits and target.wgmma and not problem.fp8 and tall_tiles >= target.sms:
        return KeyTiles(64, 8, 3, problem.tokens_in(128, target), tma=True)
    is_tall = tall_tiles >= 2 * target.sms and 64 < problem.head_size <= 128
    height = (128 if is_tall else 64) if is_16_bits else 32
    stages = 2 if 0 < problem.window <= SHORT_WINDOW else 3
    return KeyTiles(64, stages=stages, tokens=problem.tokens_in(height, target), tma=True)


def _wide_default(problem: AttentionProblem, target: Target) -> KeyTiles:
    """Returns tiles of which an SM has room for one. Where that leaves SMs idle, they share out contexts or heads."""
    if problem.phase == "prefill":
        heads = math.gcd(problem.group, 64)
        stages = 1 if problem.head_size > 256 and target.wgmma else 3  # one buffer of 64 keys beats two of 32
        return KeyTiles(64, 8, stages, problem.tokens_in(64, target, heads), tma=True, heads=heads)
    many, few = _most_heads(problem.group, 64), _most_heads(problem.group, 16)
    queries = problem.rows * problem.kv_heads * problem.group
    if problem.phase == "decode":
        return KeyTiles(64, 8, 5, heads=few if queries // few <= target.sms else many)
    # In a tile too short for wgmma each warp reads every query, so few heads and few warps win.
    is_copied_by_tma = target.tma and _suits_tma(problem) and not problem.fp8
    if many <= 32 and is_copied_by_tma and 2 * queries // few <= target.sms:
        return KeyTiles(64, 4, 5, splits=_wide_splits(queries // few, target), tma=True, heads=few)
    splits = _wide_splits(queries // many, target)
    return KeyTiles(32 if splits >= 32 else 64, 8, 5, splits=splits, heads=many)


def _wide_splits(programs: int, target: Target) -> int:
    spare = target.sms // programs  # SMs for each program
    return min(max(power_of_two(spare + 1) // 2, 2), 64) if spare else 1


def _splits(problem: AttentionProblem, target: Target, least: int) -> int:
    """Returns how many programs should share a context, for each SM to have about two."""
    return min(max(power_of_two(2 * target.sms // (problem.rows * problem.kv_heads)), least), 64)


def _worth_timing(problem: AttentionProblem, target: Target) -> list[KeyTiles]:
    if problem.deterministic:  # only how the keys are loaded may differ
        usual = TiledAttention().default(problem, target)
        return [replace(usual, stages=stages, tma=tma) for stages, tma in product((2, 3, 5, 7), (False, True))]
    if problem.is_wide:
        usual = _wide_default(problem, target)
        counts = {usual.splits, min(2 * usual.splits, 64)} if problem.phase == "split" else {1}
        choices = product((32, 64), (3, 5), (False, True), sorted(counts))
        return [replace(usual, keys=keys, stages=stages, tma=tma, splits=count) for keys, stages, tma, count in choices]
    if problem.phase == "prefill":
        shapes = product((64, 128), (2, 3))
        return [KeyTiles(64, 4, stages, problem.tokens_in(height, target), tma=True) for height, stages in shapes]
    loops = [KeyTiles(*loop) for loop in (DECODE_LOOPS if problem.phase == "decode" else SPLIT_LOOPS)]
    if problem.fp8:
        loops += [KeyTiles(*loop, tma=tma) for loop, tma in product(FP8_LOOPS, (False, True))]
    if problem.phase == "decode":
        return [*loops, KeyTiles(256, 8, early=True)]
    splits = _splits(problem, target, least=4)
    return [replace(tiles, splits=count) for tiles, count in product(loops, (splits // 2, splits))]


def fit(tiles: KeyTiles, problem: AttentionProblem, target: Target) -> KeyTiles:
    """Returns the nearest tiles that are legal for the problem and fit the target's registers and shared memory."""
    size = ITEM_BYTES[problem.dtype]
    block_d, block_v = power_of_two(problem.head_size), power_of_two(problem.value_size)
    key_bytes, query_bytes = (block_d + block_v) * size, (block_d + block_v * problem.latent) * size
    results = MOST_RESULTS // (4 if problem.dtype == "float32" else 1)  # whose operands take registers too
    in_half_the_memory = power_of_two(target.shared_bytes // query_bytes + 1) // 4
    tallest = max(16, min(results // block_v, in_half_the_memory))
    heads = _most_heads(problem.group, min(tiles.heads or problem.group, tallest))
    if problem.deterministic:  # a single token is padded to a prompt's tile, so that it gets the same sums
        tokens = problem.tokens_in(32 if problem.dtype == "float32" else 64, target, heads)
        keys, warps = (32, 8) if problem.is_wide else (64, 4)
        tiles = KeyTiles(keys, warps, tiles.stages, tokens, FIXED_SPLITS if tiles.splits > 1 else 1, tiles.tma)
    tiles = replace(tiles, tokens=min(tiles.tokens, tallest // heads), heads=heads % problem.group)
    queries = power_of_two(max(16, tiles.tokens * heads)) * query_bytes
    if problem.is_wide or (problem.phase == "prefill" and tiles.warps == 8):  # the build drops stages that do not fit
        while min(tiles.stages, 2) * tiles.keys * key_bytes + queries > target.shared_bytes and tiles.keys > 16:
            tiles = replace(tiles, keys=tiles.keys // 2)
    else:
        while tiles.keys * key_bytes * tiles.stages + 2 * queries > target.shared_bytes and tiles.keys > 16:
            tiles = replace(tiles, stages=2) if tiles.stages > 2 else replace(tiles, keys=tiles.keys // 2)
    tma = tiles.tma and target.tma and tiles.keys <= PAGE_TOKENS and _suits_tma(problem)
    # With more rows, one may be a draft after another, or share a page that another is filling.
    is_alone = (problem.rows, problem.phase) == (1, "decode") and not problem.latent
    return replace(tiles, tma=tma, early=tiles.early and is_alone and target.has_pdl and not tma)


def _most_heads(group: int, limit: int) -> int:
    return max(heads for heads in range(1, limit + 1) if group % heads == 0)


def _suits_tma(problem: AttentionProblem) -> bool:
    """Whether a layer is a matrix of keys and also one of values, each with rows of whole 16 bytes."""
    sizes = problem.head_size, problem.value_size
    are_whole_rows = all(problem.kv_heads * PAGE_TOKENS * one % other == 0 for one, other in permutations(sizes))
    return ITEM_BYTES[problem.dtype] == 2 and are_whole_rows and math.gcd(*sizes) % (16 if problem.fp8 else 8) == 0


def _constants(layer: Layer, tiles: KeyTiles, block_d: int, block_v: int) -> dict[str, float]:
    block_h, heads = tiles.heads or layer.group, layer.kv_heads * layer.group
    constants: dict[str, float] = {"HEADS": heads, "HEAD_SIZE": layer.head_size, "VALUE_SIZE": layer.value_size}
    constants["PAGE"] = PAGE_TOKENS
    if layer.head_size == layer.value_size:
        constants["KV_HEADS"] = layer.kv_heads
    else:
        constants["PAGE_STRIDE"] = layer.kv_heads * PAGE_TOKENS * (layer.head_size + layer.value_size)
        constants["VALUES_OFFSET"] = layer.kv_heads * PAGE_TOKENS * layer.head_size
    constants |= {"BLOCK_H": block_h, "HEAD_TILES": heads // block_h}
    constants |= {"BLOCK_M": power_of_two(max(tiles.tokens * block_h, 16)), "BLOCK_T": tiles.keys}
    constants |= {"BLOCK_D": block_d, "BLOCK_V": block_v, "SCALE": (layer.softcap or layer.scale) / math.log(2)}
    return constants | ({"SPLITS": tiles.splits} if tiles.splits > 1 else {})


@cache
def _sources(
    layer: Layer, tiles: KeyTiles, prefill: bool, span_tokens: int, pdl: bool, fixed: int
) -> tuple[Source, Source | None]:
    """Returns the kernel, and the one that merges its splits, if it has any. Splits may take runs of `fixed` keys."""
    block_d, block_v = (power_of_two(max(size, 16)) for size in (layer.head_size, layer.value_size))
    constants = _constants(layer, tiles, block_d, block_v)
    if fixed:
        constants |= {"SPLITS": FIXED_SPLITS, "RUN": fixed}
    if prefill:
        constants |= {"TOKENS": tiles.tokens, "TILES": ceil_div(span_tokens, tiles.tokens)}
    values = {
        "layer": layer,
        "tiles": tiles,
        "prefill": prefill,
        "fixed": fixed,
        "peels": prefill or (tiles.tma and layer.value_size > 128),  # only the last tile of keys is masked
        "constants": constants,
        "block_h": constants["BLOCK_H"],
        "block_d": block_d,
        "block_v": block_v,
        "fp8": layer.pool_dtype == FP8,
        "log2_e": 1 / math.log(2),
    }
    pool = {"kv_ptr": pointer_type(layer.pool_dtype)}
    if tiles.tma:
        pool = {"kv_desc": descriptor_type(layer.pool_dtype, tiles.keys, block_d)}
    if tiles.tma and layer.value_size != layer.head_size:
        pool["values_desc"] = descriptor_type(layer.pool_dtype, tiles.keys, block_v)
    inputs = layer.input_parameters(pool)
    out = layer.output_parameters
    if tiles.splits == 1:
        signature = Signature("attend_prefill" if prefill else "attend", inputs | out, pdl)
        return render("attention/tiled", signature, tiles.warps, tiles.stages, **values), None
    shares = dict.fromkeys(("partial_ptr", "maxima_ptr", "sums_ptr"), "*fp32")
    merge = Signature("merge_splits", shares | {"positions_ptr": "*i32", "count_ptr": "*i32"} | out, pdl)
    columns = min(block_v, MERGED_COLUMNS)
    merging = values | {"columns": columns, "col_tiles": ceil_div(layer.value_size, columns)}
    return (
        render("attention/tiled", Signature("attend_split", inputs | shares, pdl), tiles.warps, tiles.stages, **values),
        render("attention/merge_splits", merge, 4 if tiles.splits * columns > 1024 else 1, **merging),
    )

"""A small target whose buckets each use another variant of the templates."""

from contextlib import contextmanager
from dataclasses import replace
from unittest.mock import patch

import soar
from soar.codegen import schedules
from soar.codegen.kernels import rowwise
from soar.codegen.kernels.attention import tiled as attention
from soar.codegen.kernels.attention.specialised import KeyRingTiles, SpecialisedAttention
from soar.codegen.kernels.attention.tiled import KeyTiles
from soar.codegen.kernels.indexed import grouped
from soar.codegen.kernels.indexed.grouped import GroupedTiles
from soar.codegen.kernels.indexed.matvec import PickTiles
from soar.codegen.kernels.matmul import matvec, skinny, tile_rules
from soar.codegen.kernels.matmul.skinny import SkinnyMatmul, SkinnyTiles
from soar.codegen.kernels.matmul.specialised import SpecialisedMatmul
from soar.codegen.kernels.matmul.tile_rules import BlockTiles
from soar.codegen.kernels.recurrent import stepped
from soar.codegen.kernels.recurrent.chunked import ChunkedRecurrence, ChunkTiles
from soar.codegen.kernels.recurrent.conv import ConvTiles
from soar.codegen.sizes import power_of_two
from soar.targets import TARGETS

FEW = replace(TARGETS["cpu"], decode_buckets=(1, 16), mixed_buckets=(64,))

MATMULS = {  # by the rows of the bucket
    2: BlockTiles(16, 64, 32, stages=3, flipped=True),
    3: BlockTiles(16, 64, 32, stages=3, flipped=True, split=2, tma=True),
    5: BlockTiles(16, 128, 64, stages=2, tma=True),
    20: BlockTiles(16, 64, 16, stages=2, split=3),
    40: BlockTiles(32, 64, 32, stages=3, tma=True, persistent=True, norm_first=True),
    48: BlockTiles(48, 128, 64, stages=3, flipped=True, tma=True),
    60: BlockTiles(48, 64, 32, stages=3, flipped=True, split=2, tma=True),
    96: BlockTiles(96, 256, 128, stages=2, flipped=True, split=2, tma=True),
    150: BlockTiles(64, 128, 32, stages=3, tma=True, persistent=True, halves=True),
}
GROUPED = {
    2: GroupedTiles(16, 64, 32, stages=3, flipped=True),
    3: GroupedTiles(16, 32, 32, stages=3, flipped=True, tma=True, norm_first=True),
    5: GroupedTiles(16, 128, 64, stages=2, sorts_first=True),
    20: GroupedTiles(16, 64, 16, stages=2, flipped=True),
    40: GroupedTiles(16, 64, 32, stages=3, tma=True, norm_first=True),
    48: GroupedTiles(32, 128, 64, stages=3, flipped=True, tma=True, sorts_first=True),
    60: GroupedTiles(16, 64, 64, stages=3, flipped=True, sorts_first=True),
    96: GroupedTiles(16, 256, 128, stages=2, flipped=True, sorts_first=True),
    150: GroupedTiles(64, 128, 32, stages=3, tma=True, sorts_first=True),
}
PICKED_ROWS = 4  # of a bucket in which each row reads its own experts
SMALL = replace(
    TARGETS["sm90"],
    sms=3,
    decode_buckets=(1, 2, 3, 5),
    mixed_buckets=(20, 40, 48, 60, 150),
    span_tokens=32,
    split_context=64,
)
LIMITS = {"max_num_batched_tokens": 150, "max_num_seqs": 32, "kv_cache_tokens": 8192}


def _choose(problem, target):
    if problem.op == "indexed_linear" and problem.rows in (1, PICKED_ROWS):
        return matvec.fit(PickTiles(16, 32), problem)
    if problem.op == "indexed_linear":
        return grouped.fit(GROUPED[problem.rows], problem, target)
    if problem.op == "linear" and problem.rows == 1:
        return matvec.fit(matvec.MatvecTiles(32, 32), problem)
    if problem.op == "linear" and problem.rows == 2 and not SkinnyMatmul().declines(problem, target):
        return skinny.fit(SkinnyTiles(16, 64, warps=1), problem)
    if problem.op == "linear":
        return tile_rules.fit(MATMULS[problem.rows], problem, target)
    if problem.op == "causal_conv":
        return ConvTiles(1 if problem.phase == "decode" else 16, 32)
    if problem.op == "recurrence":
        return _recurrence(problem, target)
    if problem.rows > 20 and not SpecialisedAttention().declines(problem, target):
        return KeyRingTiles(2 if problem.rows == 40 else 3)
    if problem.phase == "prefill":
        chosen = KeyTiles(32 if problem.rows == 40 else 64, stages=2, tokens=16, tma=problem.rows != 20)
    else:
        chosen = KeyTiles(128 if problem.rows == 1 else 32, splits=2 if problem.phase == "split" else 1, early=True)
    if problem.rows in (3, 60):
        chosen = replace(chosen, heads=max(problem.group // 2, 1))
    return attention.fit(chosen, problem, target)


def _recurrence(problem, target):
    if problem.rows > 20 and not ChunkedRecurrence().declines(problem, target):
        return ChunkTiles(16, stages=2 if problem.rows == 40 else 3)
    return stepped.fit(stepped.StepTiles(16 if problem.rows in (3, 20) else 32, apart=problem.rows == 2), problem)


@contextmanager
def every_variant():
    def rows(rows, width, group, target):
        return rowwise.RowTiles(min(power_of_two(rows), 32), power_of_two(max(group or min(width, 32), 2)), 4)

    with patch.object(schedules, "choose", _choose), patch.object(rowwise, "choose_tiles", rows):
        yield


SPECIALISED = {40: (64, 1), 48: (64, 4), 140: (128, 2), 300: (256, 1)}  # by the rows of the bucket: m and split


def compile_specialised(folder, output, **options):
    """Compiles quantised weights. With 3 SMs, a persistent program takes many tiles."""
    rule, specialised = schedules.choose, SpecialisedMatmul()

    def choose(problem, target):
        if problem.op != "linear" or specialised.declines(problem, target):
            return rule(problem, target)
        m, split = SPECIALISED[problem.rows]
        fitting = [each for each in specialised.candidates(problem, TARGETS["sm90"]) if each.m == m]
        return [each for each in fitting if each.split <= split][-1]

    target = replace(SMALL, decode_buckets=(48,), mixed_buckets=(40, 140, 300))
    with patch.object(schedules, "choose", choose):
        return soar.compile(folder, output, target=target, **options)


def compile_variants(folder, output, cubins=False, **options):
    with every_variant():
        return soar.compile(folder, output, target=SMALL if cubins else replace(SMALL, capability=None), **options)

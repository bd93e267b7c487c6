"""A small target whose buckets each use another variant of the templates."""

from contextlib import contextmanager
from dataclasses import replace
from unittest.mock import patch

import soar
from soar.codegen import tiles
from soar.codegen.tiles import AttentionTiles, MatmulTiles, RowTiles
from soar.targets import TARGETS

FEW = replace(TARGETS["cpu"], decode_buckets=(1, 16), mixed_buckets=(64,))

MATMULS = {  # by the rows of the bucket
    1: MatmulTiles(1, 32, 32),
    2: MatmulTiles(16, 64, 32, stages=3, flipped=True),
    3: MatmulTiles(16, 64, 32, stages=3, flipped=True, split=2, tma=True),
    5: MatmulTiles(16, 128, 64, stages=2, tma=True),
    20: MatmulTiles(16, 64, 16, stages=2, split=3),
    40: MatmulTiles(32, 64, 32, stages=3, tma=True, persistent=True, norm_first=True),
    48: MatmulTiles(48, 128, 64, stages=3, flipped=True, tma=True),
    60: MatmulTiles(48, 64, 32, stages=3, flipped=True, split=2, tma=True),
    150: MatmulTiles(64, 128, 32, stages=3, tma=True, persistent=True, halves=True),
}
SMALL = replace(
    TARGETS["sm90"],
    sms=3,
    decode_buckets=(1, 2, 3, 5),
    mixed_buckets=(20, 40, 48, 60, 150),
    span_tokens=32,
    split_context=64,
)
LIMITS = {"max_num_batched_tokens": 150, "max_num_seqs": 32, "kv_cache_tokens": 8192}


def _attention(problem, target):
    if problem.kind == "chunks" and problem.rows > 20 and tiles.can_specialise(problem, target):
        chosen = tiles.specialised(problem, target, stages=2 if problem.rows == 40 else 3)
    elif problem.kind == "chunks":
        chosen = AttentionTiles(32 if problem.rows == 40 else 64, stages=2, tokens=16, tma=problem.rows != 20)
    else:
        chosen = AttentionTiles(128 if problem.rows == 1 else 32, splits=2 if problem.kind == "split" else 1)
    return tiles.fit_attention(chosen, problem, target)


@contextmanager
def every_variant():
    def rows(rows, width, group, target):
        return RowTiles(min(tiles.power_of_two(rows), 32), tiles.power_of_two(max(group or min(width, 32), 2)), 4)

    with (
        patch.object(tiles, "choose_matmul", lambda each, target: tiles.fit_matmul(MATMULS[each.rows], each, target)),
        patch.object(tiles, "choose_attention", _attention),
        patch.object(tiles, "choose_rows", rows),
    ):
        yield


SPECIALISED = {40: (64, 1), 48: (64, 4), 140: (128, 2), 300: (256, 1)}  # by the rows of the bucket: m and split


def compile_specialised(folder, output, **options):
    """For narrow weights. With 3 SMs, a persistent program takes many tiles."""
    rule = tiles.choose_matmul

    def choose(problem, target):
        m, split = SPECIALISED.get(problem.rows, (0, 0))
        fitting = [each for each in tiles.specialised_matmuls(problem, TARGETS["sm90"]) if each.m == m]
        return [each for each in fitting if each.split <= split][-1] if fitting else rule(problem, target)

    target = replace(SMALL, decode_buckets=(48,), mixed_buckets=(40, 140, 300))
    with patch.object(tiles, "choose_matmul", choose):
        return soar.compile(folder, output, target=target, **options)


def compile_variants(folder, output, cubins=False, **options):
    with every_variant():
        return soar.compile(folder, output, target=SMALL if cubins else replace(SMALL, capability=None), **options)

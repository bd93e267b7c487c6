"""The tile sizes that are worth timing for a problem."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product

from soar.codegen.tiles import (
    AttentionProblem,
    AttentionTiles,
    MatmulProblem,
    MatmulTiles,
    Problem,
    Tiles,
    can_specialise,
    ceil_div,
    fit_attention,
    fit_matmul,
    power_of_two,
    specialised,
    specialised_matmuls,
    with_tails,
)
from soar.targets import Target


def candidates(problem: Problem, target: Target) -> list[Tiles]:
    if isinstance(problem, AttentionProblem):
        return list(dict.fromkeys(fit_attention(tiles, problem, target) for tiles in _attention(problem, target)))
    if problem.dtype == "float32" and problem.rows > 1:
        return []  # no tensor cores, and nobody serves it for speed
    found = _matvec(problem) if problem.rows == 1 and not problem.deterministic else _matmul(problem, target)
    return [
        *dict.fromkeys(fit_matmul(tiles, problem, target) for tiles in found),
        *specialised_matmuls(problem, target),
    ]


def _matvec(problem: MatmulProblem) -> Iterator[MatmulTiles]:
    if problem.exact12:  # a thread takes 8 words of each plane, which are 32 columns
        wide = [warps for warps in (1, 2, 4, 8) if problem.k <= 8192 * warps and 512 * warps < max(problem.k, 1024)]
        yield from (MatmulTiles(1, n, 1024 * warps, warps) for n, warps in product((2, 4, 8), wide))
        return
    for n, (k, warps) in product(
        (2, 4, 8), ((256, 1), (512, 1), (512, 2), (1024, 2), (1024, 4), (2048, 4), (2048, 8), (4096, 8))
    ):
        if k <= max(power_of_two(problem.k), 512) and n * k <= 64 * 32 * warps and problem.k <= 16 * k:
            yield MatmulTiles(1, n, k, warps)


def _matmul(problem: MatmulProblem, target: Target) -> Iterator[MatmulTiles]:
    """Each shape of tile, with as many parts as keep the GPU between a third full and twice full."""
    for tiles in _widening_shapes(problem) if problem.widens else _shapes(problem.rows):
        programs = ceil_div(problem.rows, tiles.m) * ceil_div(problem.n, tiles.n)
        for split in 1, 2, 4, 8:
            fits = programs * split <= 2 * target.sms and problem.k >= 4 * split * tiles.k and not tiles.persistent
            if (split == 1 or fits) and (3 * programs * split >= target.sms or tiles.n <= 32):
                yield replace(tiles, split=split)
                yield replace(tiles, split=split, norm_first=True)


def _shapes(rows: int) -> Iterator[MatmulTiles]:
    m = power_of_two(max(rows, 16))
    if rows <= 64:
        for (k, stages), tma in product(((128, 4), (128, 6), (256, 4), (256, 5)), (False, True)):
            yield MatmulTiles(m, 64, k, 4, stages, flipped=True, tma=tma)
        yield MatmulTiles(m, 128, 128, 8, 5, flipped=True, tma=True)
        yield MatmulTiles(m, 32, 256, 4, 5, tma=rows > 32)
        yield MatmulTiles(m, 16, 256, 4 if rows > 16 else 2, 5, tma=rows > 32)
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
                yield MatmulTiles(height, n, k, warps, stages, tma=True)
    if 64 < rows <= 256:
        yield MatmulTiles(m // 2, 64, 128, 4, 6, flipped=True, tma=True)
        yield MatmulTiles(m // 2, 256, 64, 8, 4, flipped=True, tma=True)
        yield MatmulTiles(m // 2, 128, 64, 8, 6, flipped=True, tma=True)
        yield MatmulTiles(m, 64, 64, 4, 6, flipped=True, tma=True)
        yield MatmulTiles(m, 128, 64, 8, 6, flipped=True, tma=True)
    for tiles in with_tails(rows):
        yield from (tiles, replace(tiles, k=64, warps=4, stages=3))  # with the second, two programs share an SM
    if rows > 64:
        yield MatmulTiles(128, 128, 64, 8, 6, tma=True, persistent=True)
        yield MatmulTiles(128, 256, 64, 8, 4, tma=True, persistent=True, halves=True)
    if rows > 1024:
        yield MatmulTiles(128, 256, 64, 8, 3, tma=True, persistent=True)
        yield MatmulTiles(128, 256, 64, 8, 4, tma=True)
        yield MatmulTiles(128, 128, 64, 4, 3, tma=True)


def _widening_shapes(problem: MatmulProblem) -> Iterator[MatmulTiles]:
    """Weights are widened in registers, and only the first operand can come from there."""
    m = min(power_of_two(max(problem.rows, 16)), 128)
    if problem.rows <= 64:
        for (k, stages), tma in product(((256, 4), (128, 4), (256, 3) if problem.scales else (512, 3)), (False, True)):
            yield MatmulTiles(m, 64, k, 4, stages, flipped=True, tma=tma)
        yield MatmulTiles(m, 32, 256, 2, 4, flipped=True)
        return
    shapes = [(128, 128, 64, 8, 4), (128, 128, 128, 8, 4), (128, 64, 128, 4, 3)]
    if problem.rows <= 256:
        shapes += [(128, 64, 64, 4, 5), (64, 64, 128, 4, 4), (64, 128, 128, 4, 3)]
    if problem.rows > 128:
        shapes += [(256, 128, 64, 8, 4), (256, 64, 64, 4, 3)]
    yield from (MatmulTiles(*shape, flipped=True, tma=True) for shape in shapes)


def _attention(problem: AttentionProblem, target: Target) -> Iterator[AttentionTiles]:
    if problem.deterministic:  # only how the keys are loaded may differ
        yield from (AttentionTiles(64, 4, stages, tma=tma) for stages, tma in product((2, 3, 5, 7), (False, True)))
        return
    if problem.kind == "chunks":
        for (height, warps), stages in product(((64, 4), (128, 4)), (2, 3)):
            tokens = min(max(1, height // power_of_two(problem.group)), target.span_tokens)
            yield AttentionTiles(64, warps, stages, tokens, tma=True)
        if can_specialise(problem, target):
            yield from (specialised(problem, target, stages) for stages in (2, 3))
        return
    # A page's number is loaded a stage ahead of its keys, so two buffers take five stages.
    loops = [
        (256, 8, 1),
        (256, 4, 1),
        (128, 4, 1),
        (128, 4, 3),
        (64, 4, 3),
        (64, 4, 5),
        (32, 2, 3),
        (32, 2, 5),
        (32, 1, 3),
    ]
    shapes = [AttentionTiles(*loop) for loop in (loops if problem.kind == "singles" else loops[2:-1])]
    if problem.fp8:  # widening takes many instructions, and these spend fewer on the rest
        lean = (32, 1, 3), (32, 1, 5), (64, 1, 3), (64, 2, 3), (64, 2, 5), (64, 4, 5)
        shapes += [AttentionTiles(*loop, tma=tma) for loop, tma in product(lean, (False, True))]
    if problem.kind == "singles":
        yield from shapes
        return
    splits = min(max(power_of_two(2 * target.sms // (problem.rows * problem.kv_heads)), 4), 64)
    yield from (replace(tiles, splits=count) for tiles, count in product(shapes, (splits // 2, splits)))

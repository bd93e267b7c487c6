"""Carries the scales of a checkpoint in FP8 through the merging, reordering and splitting of its matrices.

In a recipe, a published matrix's own name stands for its dequantised values, so every recipe is right as it is. Its
codes and its scales have names of their own, and this module rewrites a recipe to keep them.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace

from soar import ops
from soar.formats.fp8 import MIN_BLOCK, Fp8
from soar.runtime.graph import Node, in_order
from soar.runtime.graph.dtypes import FP8

Published = Mapping[str, Fp8]  # the format of each matrix that a checkpoint has in FP8
CODES, SCALES = ":codes", ":scales"  # after the matrix's name. The scales have a row for each of its rows.
MOVES_ROWS = ("weight", "take", "concat", "shard", "shard_inputs")


def published_format(width: int, blocks: Iterable[int], ranks: int) -> Fp8:
    """Returns the format of rows of this width, in whose parts so many columns share a scale.

    Kernels need whole blocks. So if a row or a rank's share of it ends within one, each block becomes several.
    """
    if not (blocks := [block for block in blocks if block < width]):
        return Fp8()
    block = math.gcd(*blocks, width, 1 << width.bit_length())  # a power of two
    on_a_rank = math.gcd(block, width // math.gcd(width, ranks))
    return Fp8(on_a_rank if on_a_rank >= MIN_BLOCK else block)


def published_formats(recipe: Node, published: Published) -> set[Fp8 | None]:
    """Returns the formats of the weights that a recipe reads, with None for any that is not in FP8."""
    return {published.get(name) for name in ops.weight_names(recipe)}


def published_parts(recipe: Node, published: Published) -> tuple[Fp8, list[Node]] | str:
    """Returns the format of a matrix that is made of published ones and the recipe of each part, or why it has none."""
    weight_format, *others = published_formats(recipe, published)
    if others or weight_format is None:
        return "it is merged with matrices that are not quantised alike"
    steps, block = in_order([recipe]), weight_format.block
    if any(step.op not in MOVES_ROWS or step.attrs.get("transposed") for step in steps):
        return "it is transposed"
    if block and (block < MIN_BLOCK or recipe.shape[1] % block):
        return f"its rows of {recipe.shape[1]} cannot be cut into blocks of {MIN_BLOCK} or more that share a scale"
    return weight_format, [_codes(recipe), _scales(recipe, block)]


def _codes(recipe: Node) -> Node:
    if recipe.op == "weight":
        return ops.weight(recipe.attrs["name"] + CODES, recipe.shape, FP8)
    return replace(recipe, inputs=[_codes(source) for source in recipe.inputs], dtype=FP8)


def _scales(recipe: Node, block: int | None) -> Node:
    """Returns the scales, merged, reordered and split as the matrix is."""
    shape = recipe.width, recipe.shape[1] // block if block else 1
    if recipe.op == "weight":
        return ops.weight(recipe.attrs["name"] + SCALES, shape, "float32")
    parts = [_scales(source, block) for source in recipe.inputs]
    if recipe.op == "shard_inputs" and not block:  # every rank needs the row's one scale
        return parts[0]
    return replace(recipe, inputs=parts, shape=shape, dtype="float32")

"""Carries the scales of a checkpoint in FP8 through the merging, reordering and splitting of its matrices."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from soar import ops
from soar.formats.fp8 import Fp8
from soar.runtime.errors import SoarError
from soar.runtime.graph import Node
from soar.runtime.graph.dtypes import FP8

Grids = Mapping[str, tuple[int, int]]  # for each matrix that a checkpoint has in FP8, the shape of its scales


def scales_name(matrix: str) -> str:
    """Returns the name by which recipes know a published matrix's scales."""
    return Fp8().tensor_names(matrix)[1]


def is_published(recipe: Node, grids: Grids) -> bool:
    return any(name in grids for name in ops.weight_names(recipe))


def published_parts(matrix: Node, recipe: Node, users: list[Node], grids: Grids) -> tuple[Fp8, list[Node]]:
    """Returns the format of a matrix that is made of published ones, and a recipe for each of its parts."""
    if any(user.op != "linear" for user in users):
        name = matrix.attrs["name"]
        raise SoarError(f"{name} is in FP8, which SOAR reads only in a matrix product. Use the unquantised model.")
    scales = _scales(recipe, grids)
    return Fp8.with_scales(recipe.shape[1], scales.shape[1]), [replace(recipe, dtype=FP8), scales]


def _scales(recipe: Node, grids: Grids) -> Node:
    """Returns the scales, with a row for each of the matrix's, merged and reordered as those are."""
    if recipe.op == "weight":
        name = recipe.attrs["name"]
        if name not in grids or recipe.attrs.get("transposed"):
            raise _mixed(recipe)
        grid = ops.weight(scales_name(name), grids[name], "float32")
        return ops.take(grid, np.arange(recipe.width) // (recipe.width // grid.width))
    parts = [_scales(source, grids) for source in recipe.inputs]
    if recipe.op == "shard_inputs":
        return _split_scales(recipe, parts[0])
    if len({part.shape[1] for part in parts}) > 1:
        raise _mixed(recipe)
    return replace(recipe, inputs=parts, shape=(recipe.width, parts[0].shape[1]), dtype="float32")


def _split_scales(shard: Node, scales: Node) -> Node:
    ranks, blocks = shard.inputs[0].shape[1] // shard.shape[1], scales.shape[1]
    if blocks > 1 and blocks % ranks:
        raise SoarError(
            f"A row of {ops.weight_names(shard)[0]} has {blocks} blocks of FP8, which {ranks} ranks cannot share. "
            "Lower tensor_parallel_size, or use the unquantised model."
        )
    return scales if blocks == 1 else ops.shard_inputs(scales, ranks)


def _mixed(recipe: Node) -> SoarError:
    name = ops.weight_names(recipe)[0]
    remedy = "Use --disable-pass merge_projections, or the unquantised model."
    return SoarError(f"{name} is transposed, or is not quantised like the matrices that it is merged with. {remedy}")

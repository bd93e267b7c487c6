"""Stores matrices in FP8, each with scales: the checkpoint's own, or one for each row.

Rounding a matrix here is the one thing by which a pass changes the results. The head and the embedding are never
rounded: they are a small share of a large model, and errors in them cost the most.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from soar import ops
from soar.passes.pack_weights import PackedGraph
from soar.passes.rewrite import Report
from soar.runtime.errors import SoarError
from soar.runtime.graph import TOKENS, Graph, Node
from soar.runtime.graph.dtypes import FP8

Grids = Mapping[str, tuple[int, int]]  # for each matrix that a checkpoint has in FP8, the shape of its scales


def quantise_weights(graph: Graph, report: Report, grids: Grids) -> Graph:
    """With a checkpoint that has FP8 of its own, it rounds nothing more."""
    assert isinstance(graph, PackedGraph)
    for matrix, users in graph.users().items():
        if matrix.op != "weight":
            continue
        name = matrix.attrs["name"]
        recipe, is_product = graph.recipes[name], all(user.op == "linear" for user in users)
        if any(source in grids for source in ops.weight_names(recipe)):
            if not is_product:
                raise SoarError(
                    f"{name} is in FP8, which SOAR reads only in a matrix product. Use the unquantised model."
                )
            recipes = replace(recipe, dtype=FP8), _own_scales(recipe, grids)
        elif is_product and users[0].rows == TOKENS and not grids:
            recipes = ops.to_fp8(recipe), ops.fp8_scales(recipe)
        else:
            continue
        report.record("to_fp8", users[0], None)
        named = dict(zip((name, ops.scales_name(name)), recipes, strict=True))
        graph.recipes |= named
        weights = [ops.weight(key, each.shape, each.dtype) for key, each in named.items()]
        for user in users:
            user.inputs[1:], user.attrs = weights, user.attrs | {"operands": matrix.dtype}
    return graph


def _own_scales(recipe: Node, grids: Grids) -> Node:
    """The checkpoint's scales, with a row for each of the matrix's, merged and reordered as those are."""
    if recipe.op == "weight":
        name = recipe.attrs["name"]
        if name not in grids or recipe.attrs.get("transposed"):
            raise _mixed(recipe)
        grid = ops.weight(ops.scales_name(name), grids[name], "float32")
        return ops.take(grid, np.arange(recipe.width) // (recipe.width // grid.width))
    parts = [_own_scales(source, grids) for source in recipe.inputs]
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

"""Marks the matmuls whose input may be rounded to FP8 in steps of many rows. `round_activations` does that."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from soar import ops
from soar.formats.fp8 import ACTIVATION_BLOCK, MIN_BLOCK, Fp8
from soar.passes.pack_weights import PackedGraph
from soar.passes.published_weights import parameter_of
from soar.passes.rewrite import Report
from soar.runtime.errors import SoarError
from soar.runtime.graph import ALLOWS_FP8_INPUT, TOKENS, Graph, Node


class PublishedFp8(NamedTuple):
    """What a checkpoint says of an FP8 parameter, beyond its format."""

    has_fp8_input: bool  # whether its config declares FP8 activations
    block_rows: int  # that share their scales


def allow_fp8_activations(graph: Graph, report: Report, is_asked: bool, published: Mapping[str, PublishedFp8]) -> Graph:
    """Marks each FP8 matmul of the body if that `is_asked` for, and otherwise those that the checkpoint declares."""
    assert isinstance(graph, PackedGraph)
    for matmul in (node for node in graph.nodes() if node.op == "linear" and node.rows == TOKENS):
        matrix = matmul.inputs[1]
        if isinstance(weight_format := ops.weight_format(matrix), Fp8):
            recipe = graph.recipes[matrix.inputs[0].attrs["name"]]
            sources = [published.get(parameter_of(name)) for name in ops.weight_names(recipe)]
            is_wanted = is_asked or all(each and each.has_fp8_input for each in sources)
            if is_wanted and report.record("fp8_input", matmul, _obstacle(matmul, weight_format, recipe, published)):
                matmul.attrs = matmul.attrs | {ALLOWS_FP8_INPUT: True}
    if is_asked and not report.fired:
        remedy = "Add --weight-format fp8, or leave out --fp8-activations."
        if report.declined:
            remedy = f"Leave it out. For the first, {next(iter(report.declined.values()))}."
        raise SoarError(
            f"fp8_activations needs matrices in FP8 that the tensor cores take, and there is none. {remedy}"
        )
    return graph


def _obstacle(matmul: Node, weights: Fp8, recipe: Node, published: Mapping[str, PublishedFp8]) -> str | None:
    if matmul.inputs[1].shape[1] % MIN_BLOCK:
        return f"its columns are no multiple of {MIN_BLOCK}"
    if ops.is_indexed(matmul) and matmul.inputs[2].is_static:
        return "each head has a matrix of its own"
    if weights.block is None:
        return None
    if weights.block != ACTIVATION_BLOCK:
        return f"its blocks have {weights.block} columns, not {ACTIVATION_BLOCK}"
    height = matmul.inputs[1].width // matmul.attrs.get("experts", 1)
    if height % ACTIVATION_BLOCK or np.ptp(_blocks(recipe, published).reshape(-1, ACTIVATION_BLOCK // 2, 2), 1).any():
        return f"within {ACTIVATION_BLOCK} of its rows, the even ones or the odd ones do not share their scales"
    return None


def _blocks(recipe: Node, published: Mapping[str, PublishedFp8]) -> np.ndarray:
    """Returns a number [rank, row] for each of a matrix's rows. Those with equal numbers have the same scales."""
    if recipe.op == "weight":
        name = parameter_of(recipe.attrs["name"])
        return (np.arange(recipe.width) // published[name].block_rows)[None]
    sources = [_blocks(source, published) for source in recipe.inputs]
    if recipe.op == "concat":
        ranks, apart = max(map(len, sources)), 1 + max(each.max() for each in sources)
        return np.hstack([np.resize(each + apart * i, (ranks, each.shape[1])) for i, each in enumerate(sources)])
    if recipe.op in ("take", "shard"):
        return np.take_along_axis(sources[0], np.atleast_2d(recipe.attrs["columns"].index), 1)
    return sources[0]

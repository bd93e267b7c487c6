"""Makes the artifact's weights from the checkpoint's, a block of rows at a time."""

import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import torch

from soar.formats import format_of
from soar.passes.recipes import Checkpoint, blocks
from soar.runtime.artifact.reader import RandomWeight
from soar.runtime.artifact.tensor_file import encode_header
from soar.runtime.errors import SoarError
from soar.runtime.graph import Graph, Node
from soar.runtime.graph.columns import Columns
from soar.runtime.graph.dtypes import ITEM_BYTES
from soar.runtime.progress import progress


def write_weights(path: Path, recipes: Mapping[str, Node], checkpoint: Checkpoint, rank: int = 0) -> None:
    ordered = dict(sorted(recipes.items(), key=lambda item: -ITEM_BYTES[item[1].dtype]))  # keeps each one aligned
    total = sum(math.prod(recipe.shape) for recipe in recipes.values())
    with path.open("wb") as file, progress("Writing weights", total) as advance:
        file.write(encode_header({name: (recipe.dtype, recipe.shape) for name, recipe in ordered.items()}))
        for name, recipe in ordered.items():
            for block in blocks(_on_rank(recipe, rank), checkpoint):
                stored = block.to(getattr(torch, recipe.dtype)).contiguous()
                if stored.dtype == torch.float16 != block.dtype and (stored.isinf() & block.isfinite()).any():
                    raise SoarError(f"{name} has values too large for float16. Use --dtype bfloat16.")
                file.write(stored.view(torch.uint8).numpy().data)
                advance(block.numel())


def _on_rank(recipe: Node, rank: int) -> Node:
    """The recipe with each of its shards settled."""
    settled = replace(recipe, inputs=[_on_rank(source, rank) for source in recipe.inputs])
    if recipe.op == "shard":
        own = recipe.attrs["columns"].index.reshape(-1, recipe.width)[rank]
        settled.op, settled.attrs = "take", {"columns": Columns(own)}
    if recipe.op == "shard_inputs":
        settled.attrs = {"first": rank * recipe.shape[1]}
    return settled


def random_weights(graph: Graph) -> dict[str, RandomWeight]:
    """Returns fills that keep activations near unit size, as trained weights do: gains near 1, biases near 0."""
    weights: dict[str, RandomWeight] = {}
    for node, users in graph.users().items():
        if node.op == "dequantise":
            fills = format_of(node.attrs).random_fills(node.shape, [part.shape for part in node.inputs])
            for part, fill in zip(node.inputs, fills, strict=True):
                weights[part.attrs["name"]] = RandomWeight(part.dtype, part.shape, *fill)
        elif node.op == "weight" and users[0].op != "dequantise":
            mean, deviation = _distribution(node, users[0])
            weights[node.attrs["name"]] = RandomWeight(node.dtype, node.shape, mean, deviation * math.sqrt(3))
    return weights


def _distribution(weight: Node, user: Node) -> tuple[float, float]:
    if user.op == "write_kv":  # the scales of an FP8 cache
        return 1.0, 0.0
    if len(weight.shape) == 2:
        return 0.0, weight.shape[1] ** -0.5
    return float(user.op == "mul"), 0.1

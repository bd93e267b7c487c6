"""Makes the artifact's weights from the checkpoint's, a block of rows at a time."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from soar.runtime.artifact.reader import RandomWeight
from soar.runtime.artifact.tensor_file import StoredTensor, encode_header
from soar.runtime.errors import SoarError
from soar.runtime.graph import Graph, Node, in_order, reference
from soar.runtime.graph.columns import Columns
from soar.runtime.graph.dtypes import FP8, ITEM_BYTES
from soar.runtime.progress import progress

BLOCK_VALUES = 8 << 20
FP8_DEVIATION = 128.0  # of a random matrix, before its scales
CODE_DEVIATION = 0.44 * 2.0**-112  # of random codes of 12 bits
Checkpoint = Mapping[str, StoredTensor | Tensor]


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


def blocks(recipe: Node, checkpoint: Checkpoint) -> Iterator[Tensor]:
    if recipe.op == "literal":
        yield recipe.attrs["tensor"]
        return
    if recipe.op in ("to_fp8", "fp8_scales", "to_words"):
        yield from (reference.operation(recipe)(block.float()) for block in blocks(recipe.inputs[0], checkpoint))
        return
    if len(recipe.shape) == 1:
        steps = in_order([recipe])
        known = {step: _stored(step, checkpoint).float() for step in steps if step.op == "weight"}
        yield reference.Routine([step for step in steps if step not in known])(known)[recipe]
        return
    height = max(1, BLOCK_VALUES // recipe.shape[1])
    for first in range(0, recipe.width, height):
        yield _rows(recipe, np.arange(first, min(first + height, recipe.width)), checkpoint)


def _rows(matrix: Node, index: np.ndarray, checkpoint: Checkpoint) -> Tensor:
    if matrix.op == "weight":
        return _stored(matrix, checkpoint)[torch.from_numpy(index)]
    if matrix.op == "take":
        return _rows(matrix.inputs[0], matrix.attrs["columns"].index[index], checkpoint)
    if matrix.op == "shard_inputs":
        return _rows(matrix.inputs[0], index, checkpoint).narrow(1, matrix.attrs["first"], matrix.shape[1])
    assert matrix.op == "concat"
    block, first = torch.empty(len(index), matrix.shape[1], dtype=torch.float32), 0
    for part in matrix.inputs:
        own = (index >= first) & (index < first + part.width)
        block[torch.from_numpy(own)] = _rows(part, index[own] - first, checkpoint).float()
        first += part.width
    return block


def _stored(weight: Node, checkpoint: Checkpoint) -> Tensor:
    """Mapped afresh each time, so that what has been read does not stay resident."""
    name = weight.attrs["name"]
    tensor = checkpoint[name]
    value = tensor.detach().cpu() if isinstance(tensor, Tensor) else reference.as_tensor(tensor)
    return reference.weight_value(weight, {name: value})


def random_weights(graph: Graph) -> dict[str, RandomWeight]:
    """Values that keep activations near unit size, as trained ones do: gains near 1, biases near 0."""
    weights: dict[str, RandomWeight] = {}
    for node, users in graph.users().items():
        if node.op == "unpack":
            weights |= zip((part.attrs["name"] for part in node.inputs), _random_exact12(node), strict=True)
        elif node.op == "weight" and users[0].op != "unpack":
            mean, deviation = _distribution(node, users[0])
            weights[node.attrs["name"]] = RandomWeight(node.dtype, node.shape, mean, deviation * math.sqrt(3))
    return weights


def _random_exact12(matrix: Node) -> list[RandomWeight]:
    """Any bits are codes. The exceptions are zeros, which cost a kernel as much as any others."""
    (rows, width), listed = matrix.shape, matrix.inputs[-1].width
    scale = 2.0 ** round(math.log2(width**-0.5 / CODE_DEVIATION))
    spreads = (0, 2**15 - 1), (scale, 0), (0, 0, (listed - 1) / rows), (width / 2 - 0.5, width / 2 - 0.5), (0, 0)
    return [RandomWeight(part.dtype, part.shape, *spread) for part, spread in zip(matrix.inputs, spreads, strict=True)]


def _distribution(weight: Node, user: Node) -> tuple[float, float]:
    if user.op == "linear" and weight in user.inputs[2:]:  # the scales of an FP8 matrix
        scale = user.inputs[0].width ** -0.5 / FP8_DEVIATION
        return scale, 0.1 * scale
    if user.op == "write_kv":  # the scales of an FP8 cache
        return 1.0, 0.0
    if len(weight.shape) == 2:
        return 0.0, FP8_DEVIATION if weight.dtype == FP8 else weight.shape[1] ** -0.5
    return float(user.op == "mul"), 0.1

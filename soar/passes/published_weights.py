"""Carries the parts of a quantised checkpoint through the merging, reordering and splitting of its matrices.

In a recipe, a published matrix's own name stands for its dequantised values, so every recipe is right as it is. Its
plain parts have names of their own, and this module rewrites a recipe to keep them.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from soar import ops
from soar.formats.base import PlainPart, QuantisedFormat
from soar.runtime.graph import Node, in_order

MOVES_ROWS = ("weight", "take", "concat", "shard", "shard_inputs")


class Reading(NamedTuple):
    """A checkpoint's matrix, the way round in which a graph reads it."""

    name: str
    is_transposed: bool = False

    @classmethod
    def of(cls, weight: Node) -> "Reading":
        return cls(weight.attrs["name"], bool(weight.attrs.get("transposed")))

    def part_name(self, role: str) -> str:
        """Returns the name of a plain part, which has a row for each row that the graph reads."""
        return f"{self.name}:{role}{'.T' * self.is_transposed}"


Published = Mapping[Reading, QuantisedFormat | str]  # each quantised matrix's format, or why it cannot keep one


def is_part(name: str) -> bool:
    return ":" in name


def parameter_of(name: str) -> str:
    """Returns the name of the checkpoint's parameter that a weight is, or is a plain part of."""
    return name.partition(":")[0]


def parameter_sizes(recipes: Mapping[str, Node]) -> dict[str, int]:
    """Returns the number of values in each of the checkpoint's parameters that some recipes read."""
    sizes = {}
    for node in (node for node in in_order(recipes.values()) if node.op == "weight"):
        name, _, role = node.attrs["name"].partition(":")
        if role.removesuffix(".T") in ("", "weight"):  # there is a code for each value
            sizes[name] = math.prod(node.shape)
    return sizes


def published_formats(recipe: Node, published: Published) -> set[QuantisedFormat | str | None]:
    """Returns the formats of the weights that a recipe reads, with None for any that is not quantised."""
    return {published.get(Reading.of(step)) for step in in_order([recipe]) if step.op == "weight"}


def published_parts(recipe: Node, published: Published) -> tuple[QuantisedFormat, list[Node]] | str:
    """Returns the format of a matrix that is made of published ones and the recipe of each part, or why it has none."""
    weight_format, *others = published_formats(recipe, published)
    if others or weight_format is None:
        return "it is merged with matrices that are not quantised alike"
    if isinstance(weight_format, str):
        return weight_format
    if any(step.op not in MOVES_ROWS for step in in_order([recipe])):
        return "it is transposed"
    parts = weight_format.parts(recipe.shape, None)
    if isinstance(parts, str):
        return parts
    # Packing pads and interleaves columns, so it comes after every other step.
    return weight_format, [
        ops.pack(_plain_part(recipe, role, plain), weight_format, role, part)
        for (role, plain), part in zip(weight_format.plain_parts.items(), parts, strict=True)
    ]


def _plain_part(recipe: Node, role: str, plain: PlainPart) -> Node:
    """Returns a plain part, merged, reordered and split as the matrix is."""
    shape = recipe.width, recipe.shape[1] // plain.span if plain.span else 1
    if recipe.op == "weight":
        return ops.weight(Reading.of(recipe).part_name(role), shape, plain.dtype)
    sources = [_plain_part(source, role, plain) for source in recipe.inputs]
    if recipe.op == "shard_inputs" and not plain.span:  # every rank needs the row's one number
        return sources[0]
    return replace(recipe, inputs=sources, shape=shape, dtype=plain.dtype)

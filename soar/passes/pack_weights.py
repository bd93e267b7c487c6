"""Replaces each computation on weights alone by the tensor that the artifact will store."""

from dataclasses import dataclass
from itertools import count

from soar import ops
from soar.passes.rewrite import Report
from soar.runtime.graph import Graph, Node, reference


@dataclass(slots=True)
class PackedGraph(Graph):
    """A graph whose weights are the tensors that will be stored."""

    recipes: dict[str, Node]  # how each stored weight is made from the checkpoint's


def pack_weights(graph: Graph, report: Report) -> PackedGraph:
    packed: dict[Node, Node] = {}
    recipes: dict[str, Node] = {}
    for node in graph.nodes():
        if node.is_static:
            continue
        for source in node.inputs:
            if source.is_static and source not in packed:
                packed[source] = _pack(source, recipes)
                if source.inputs:
                    report.record("precompute", node, None)
        node.inputs = [packed.get(source, source) for source in node.inputs]
    return PackedGraph(graph.outputs, recipes)


def _pack(recipe: Node, recipes: dict[str, Node]) -> Node:
    sources = ops.weight_names(recipe)
    if not sources:
        return ops.constant(reference.static_value(recipe, {}).numpy()) if recipe.inputs else recipe
    stem = _joint_name(sources)
    name = next(name for part in count(1) if (name := f"{stem}.{part}" if part > 1 else stem) not in recipes)
    recipes[name] = recipe
    return ops.weight(name, recipe.shape, recipe.dtype)


def _joint_name(names: list[str]) -> str:
    """Joins the names of some weights, as a.q.weight and a.k.weight make a.q+k.weight."""
    paths = [name.split(".") for name in names]
    if len({len(path) for path in paths}) > 1:
        return "+".join(names)
    return ".".join("+".join(dict.fromkeys(parts)) for parts in zip(*paths, strict=True))

"""Says which layer each node belongs to, and writes sets of layers briefly."""

import re
from collections.abc import Iterable, Sequence

from soar.runtime.graph import Graph, Node

NUMBER = re.compile(r"(?<![^.\s])\d+(?![^.\s])")  # a whole part of a dotted path

Layer = int | None  # None for what lies outside the layers


def layer_of(path: str) -> Layer:
    """Returns the layer of a module or a weight, which is the first number in its path."""
    found = NUMBER.search(path)
    return int(found[0]) if found else None


def with_layer(path: str, text: str) -> str:
    """Returns the path with `text` in place of its layer's number."""
    return NUMBER.sub(text, path, count=1)


def homes(graph: Graph) -> dict[Node, Layer]:
    """Returns each node's layer. Equal work on positions is merged across layers, so it belongs where it is read."""
    nodes = graph.nodes()
    users = graph.users()
    from_tokens: set[Node] = set()
    for node in nodes:
        if (node.op == "input" and node.attrs["name"] == "tokens") or not from_tokens.isdisjoint(node.inputs):
            from_tokens.add(node)
    home: dict[Node, Layer] = {}
    for node in reversed(nodes):
        home[node] = layer_of(node.module)
        if node not in from_tokens and home[node] is not None:
            readers = {home[user] for user in users[node]}
            home[node] = readers.pop() if len(readers) == 1 else None
    return home


def lead(kernel: Sequence[Node]) -> Node:
    """Returns the node that decides a kernel's layer, since a kernel may finish a layer and start the next."""
    return next((node for node in kernel if node.op == "linear"), kernel[0])


def spans(layers: Iterable[int]) -> str:
    """Writes layer numbers as `0-15`, `0,2,...,24` or `0-2,4-6`."""
    numbers = sorted(set(layers))
    step = numbers[1] - numbers[0] if len(numbers) > 3 else 1
    if step > 1 and numbers == list(range(numbers[0], numbers[-1] + 1, step)):
        return f"{numbers[0]},{numbers[1]},...,{numbers[-1]}"
    firsts = [number for number in numbers if number - 1 not in numbers]
    lasts = [number for number in numbers if number + 1 not in numbers]
    return ",".join(
        str(first) if first == last else f"{first}-{last}" for first, last in zip(firsts, lasts, strict=True)
    )


def layers_text(layers: Sequence[int]) -> str:
    return f"{'layers' if len(layers) > 1 else 'layer'} {spans(layers)}"

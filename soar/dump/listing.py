"""Writes a graph as text, one op a line, with equal layers written once."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from itertools import count

from soar import ops
from soar.dump.layers import Layer, homes, layer_of, lead, spans, with_layer
from soar.frontend.origins import brief
from soar.passes.analysis.fusion import Fusion
from soar.runtime.graph import Graph, Node
from soar.runtime.graph.dtypes import STORED_DTYPES

Kernels = list[list[Node]]  # before fusion, each node is alone in its list


class Names:
    """Names nodes. One keeps its name from pass to pass, and a new one takes the first that is free in its layer."""

    def __init__(self) -> None:
        self._names: dict[tuple[Node, Layer], str] = {}

    def assign(self, home: dict[Node, Layer], nodes: list[Node]) -> dict[Node, str]:
        self._names = {key: self._names[key] for key in home.items() if key in self._names}
        taken = {(layer, name) for (_, layer), name in self._names.items()}
        for node in nodes:
            if (node, home[node]) not in self._names:
                stem = _stem(node, home[node])
                candidates = (f"{stem}_{number}" if number > 1 else stem for number in count(1))
                name = next(name for name in candidates if (home[node], name) not in taken)
                self._names[node, home[node]] = name
                taken.add((home[node], name))
        return {node: name for (node, _), name in self._names.items()}


def _stem(node: Node, home: Layer) -> str:
    if home is None and layer_of(node.module) is not None:
        return f"shared.{node.op}"
    last = with_layer(node.module, "").rpartition(".")[2]
    return f"{last}.{node.op}" if last else node.op


@dataclass(frozen=True)
class Block:
    """Layers that are equal, with the kernels of the first."""

    layers: list[int]
    kernels: Kernels
    lines: list[str]

    @property
    def mixers(self) -> frozenset[str]:
        """The ops by which its tokens meet. A hybrid's layers differ in these."""
        cores = (node for kernel in self.kernels for node in kernel if node.traits.kind == "core")
        return frozenset(node.op for node in cores if node.op != "linear")


def _prominence(block: Block) -> tuple[int, bool]:
    """Ranks a kind of layer by how common it is, and then by whether it has experts."""
    return len(block.layers), any(node.op == "topk" for kernel in block.kernels for node in kernel)


class Listing:
    """A graph as text, by kernel and layer. The next pass may change the nodes, and only `lines` outlasts that."""

    def __init__(self, graph: Graph, names: Names | None = None) -> None:
        self.nodes = [node for node in graph.nodes() if node.inputs and node.op != "dequantise"]
        self.home = homes(graph)
        self._users = graph.users()
        writes = (node for node in self.nodes if node.op == "write_kv")
        self._cache_owners = {node.attrs["layer"]: self.home[node] for node in writes}  # a hybrid's are not in step
        self._names = (names or Names()).assign(self.home, self.nodes)
        self.is_fused = any(node.kernel is not None for node in self.nodes)
        self.kernels = Fusion(graph).kernels() if self.is_fused else [[node] for node in self.nodes]
        before, self.layers, after = self._divide()
        self.kinds = self._fold()
        self.lines = [
            *(["before the layers:" if self.layers else "the model:", *self._body(before)] if before else []),
            *(line for block in self.kinds for line in (f"for L in {spans(block.layers)}:", *block.lines)),
            *(["after the layers:", *self._body(after)] if after else []),
        ]

    def typical(self) -> list[Block]:
        """Returns the commonest kind of layer with each set of mixers; with no numbered layers, the whole model."""
        blocks: dict[frozenset[str], Block] = {}
        for block in sorted(self.kinds, key=_prominence, reverse=True):
            blocks.setdefault(block.mixers, block)
        return list(blocks.values()) or [Block([], self.kernels, [])]

    def _divide(self) -> tuple[Kernels, dict[int, Kernels], Kernels]:
        before: Kernels = []
        after: Kernels = []
        layers: dict[int, Kernels] = defaultdict(list)
        late: set[Node] = set()
        for kernel in self.kernels:
            layer = self.home[lead(kernel)]
            if layer is None and not any(source in late for node in kernel for source in node.inputs):
                before.append(kernel)
            else:
                (after if layer is None else layers[layer]).append(kernel)
                late.update(kernel)
        return before, dict(sorted(layers.items())), after

    def _fold(self) -> list[Block]:
        equal: dict[tuple[tuple[str, ...], Hashable], list[int]] = defaultdict(list)
        entries = {layer: self._entry(layer) for layer in self.layers}
        for layer, kernels in self.layers.items():
            # A line abridges constants and column maps, so they are compared apart.
            parts = (each for kernel in kernels for node in kernel for each in (node, *node.inputs) if each.attrs)
            own = (each for each in parts if not each.inputs or self.home[each] == layer)
            abridged = tuple(each.attrs.get("values") or each.attrs.get("columns") for each in own)
            equal[tuple(self._body(kernels, layer, entries[layer])), tuple(filter(None, abridged))].append(layer)
        return [
            Block(
                layers, self.layers[layers[0]], [*self._entry_lines(layers, entries), *self._table_lines(layers), *body]
            )
            for (body, _), layers in equal.items()
        ]

    def _entry(self, layer: int) -> Node | None:
        """Returns the value that a layer takes over, from the layer before it or from the embedding."""
        inside = {node: None for kernel in self.layers[layer] for node in kernel}
        sources = (source for node in inside for source in node.inputs if source.inputs and source not in inside)
        for source in sources:
            if not source.is_static and self._homes_of_users(source) <= {layer, self.home[source]}:
                return source
        return None

    def _homes_of_users(self, node: Node) -> set[Layer]:
        return {self.home.get(user) for user in self._users[node]}

    def _entry_lines(self, layers: list[int], entries: dict[int, Node | None]) -> list[str]:
        readers = defaultdict(list)
        for layer in layers:
            if entry := entries[layer]:
                readers[self.name(entry, layer)].append(layer)
        return _definition("%in", readers)

    def _table_lines(self, layers: list[int]) -> list[str]:
        writers = defaultdict(list)
        for layer in layers:
            nodes = (node for kernel in self.layers[layer] for node in kernel if "table" in node.attrs)
            if tables := dict.fromkeys(str(node.attrs["table"]) for node in nodes):
                writers[" and ".join(tables)].append(layer)
        return _definition("table", writers)

    def _body(self, kernels: Kernels, layer: Layer = None, entry: Node | None = None) -> Iterator[str]:
        for kernel in kernels:
            if self.is_fused:
                yield "  kernel:"
            yield from (f"    {self.line(node, layer, entry)}" for node in kernel)

    def line(self, node: Node, layer: Layer, entry: Node | None = None) -> str:
        """Writes the node as seen from a layer, which is called L."""
        arguments = ["%in" if source is entry else self.name(source, layer) for source in node.inputs]
        roles = ("ids", "shares")[: len(arguments) - 2] if ops.is_indexed(node) else node.attrs.get("extras", ())
        for place, role in enumerate(roles, len(arguments) - len(roles)):
            arguments[place] = f"{role}={arguments[place]}"
        settings = {key: value for key, value in node.attrs.items() if key != "extras"}
        if layer is not None and settings.pop("table", None) is not None:  # it is all that sets many layers apart
            arguments[1] = "slots[table]"
        texts = {key: repr(value) for key, value in settings.items() if value is not None}
        if layer is not None and "layer" in texts and (owner := self._cache_owners[settings["layer"]]) is not None:
            texts["layer"] = _relative(owner, layer)
        if layer is not None and "state" in texts:  # each has its own
            texts["state"] = "L"
        arguments += [f"{key}={text}" for key, text in texts.items()]
        home = self.home[node]
        module = node.module if home is None else with_layer(node.module, _relative(home, layer))
        origin = f"{module} {brief(node.lines)}".strip()
        return f"{self.name(node, layer)}: {type_text(node)} = {op_name(node)}({', '.join(arguments)})  # {origin}"

    def name(self, node: Node, layer: Layer) -> str:
        if node.op == "constant":
            value = ops.scalar_value(node)
            return f"constants[{node.width}]" if value is None else f"{value:g}"
        if node.op == "dequantise":
            return f"{node.attrs['format']}({self.name(node.inputs[0], layer)})"
        if not node.inputs:
            name = node.attrs["name"] + (".T" if node.attrs.get("transposed") else "")
            return name if (own := layer_of(name)) is None else with_layer(name, _relative(own, layer))
        home = self.home[node]
        return f"%{self._names[node]}" if home is None else f"%{_relative(home, layer)}.{self._names[node]}"


def op_name(node: Node) -> str:
    return "indexed_linear" if ops.is_indexed(node) else node.op


def picks_text(node: Node) -> str:
    """Says what a `topk` chooses, or among which matrices an indexed matmul does."""
    if node.op == "topk":
        return f"top {node.width * node.attrs['group'] // node.inputs[0].width} of {node.attrs['group']}"
    ids, count = node.inputs[2], node.attrs["experts"]
    return f"{count} heads" if ids.is_static else f"{ids.width} of {count} experts"


def type_text(node: Node) -> str:
    return f"{STORED_DTYPES[node.dtype].triton_name}[{', '.join(map(str, node.shape))}]"


def _definition(name: str, layers_by_value: dict[str, list[int]]) -> list[str]:
    """Returns the line that says what a name stands for in each of some folded layers, if it stands for anything."""
    is_alone = len(layers_by_value) == 1
    cases = [value if is_alone else f"{value} in {spans(layers)}" for value, layers in layers_by_value.items()]
    return [f"    {name} = {'; '.join(cases)}"] if cases else []


def _relative(number: int, layer: Layer) -> str:
    return str(number) if layer is None else {-1: "L-1", 0: "L", 1: "L+1"}.get(number - layer, str(number))

"""Translates the nodes of one fused kernel into the expression IR."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from soar import ops
from soar.codegen.expr import (
    CacheStore,
    Constant,
    Expr,
    Half,
    Interleave,
    Load,
    Pointer,
    Reduce,
    RoundedStore,
    Section,
    Store,
    Tile,
    apply,
    walk,
)
from soar.codegen.names import Names
from soar.formats.base import DENSE, WeightFormat
from soar.formats.fp8 import Fp8
from soar.passes.fuse_epilogues import section_of
from soar.runtime.graph import Node
from soar.runtime.graph.columns import Columns, Strided

INPUT, ACCUMULATOR = Tile("x"), Tile("acc")

Operand = Node | Columns  # what a pointer points to: a value of the graph, or the table of an irregular take
# A matmul's ids are settled if an earlier matmul that it depends on has waited for them, and else fresh.
IdsAge = Literal["constant", "settled", "fresh"]


@dataclass(frozen=True)
class Indexing:
    """How an indexed matmul picks its matrices. See `ops.indexed_linear`."""

    experts: int
    picks: int  # of each row
    x_per_pick: bool  # whether each pick has its own part of x
    is_summed: bool
    ids: IdsAge

    @classmethod
    def of(cls, matmul: Node) -> "Indexing":
        x, matrix, ids, *shares = matmul.inputs
        age: IdsAge = "constant" if ids.is_static else "settled" if _follows_matmul_by(ids, x) else "fresh"
        return cls(matmul.attrs["experts"], ids.width, x.width > matrix.shape[1], bool(shares), age)


def _follows_matmul_by(ids: Node, node: Node) -> bool:
    """Whether a node's first operands lead back to a matmul with these ids."""
    while node.traits.kind == "row":
        node = next(source for source in node.inputs if not source.is_static)
    return ops.is_indexed(node) and node.inputs[2] is ids


@dataclass(frozen=True)
class Hooks:
    """All that a matmul or row template needs to know of a kernel, tile sizes apart."""

    pointers: tuple[Pointer, ...]  # a matmul's start with its input, its weights, and any ids and shares
    sections: tuple[Section, ...]
    origin: tuple[str, ...]  # module paths, with * for the layer
    matrix: tuple[int, ...] = ()  # the shape of a matmul's weights, or one expert's
    load: Expr = INPUT  # what is multiplied
    eps: float | None = None  # of the RMSNorm that scales each row of the product
    dtype: str = ""  # in which a matmul multiplies
    weight_format: WeightFormat = DENSE
    x_is_padded: bool = True  # whether a matmul may read its input up to a whole tile of rows
    indexing: Indexing | None = None

    @property
    def weight_parts(self) -> slice:
        """Where the parts of a matmul's weights are among the pointers."""
        return slice(1, 1 + len(self.weight_format.roles))

    @property
    def casts_x(self) -> bool:
        """Whether a matmul's input is stored in another dtype than it is multiplied in."""
        return self.pointers[0].dtype != self.dtype and not self.weight_format.has_fp8_input


class Fused:
    """The nodes of one kernel, in order."""

    def __init__(self, nodes: Sequence[Node], users: dict[Node, list[Node]]) -> None:
        self.nodes, self._users = list(nodes), users
        self.core = next((node for node in reversed(nodes) if node.traits.kind == "core"), None)  # the last, if two
        self.stored = [node for node in nodes if any(user not in nodes for user in users[node])]

    def is_callers(self, node: Node) -> bool:
        """Whether a value is in memory of the graph's caller, as an input or an output is."""
        return node.op == "input" or any(user.op == "output" for user in self._users[node])

    @cached_property
    def prologue(self) -> list[Node]:
        """The nodes that compute the core's inputs."""
        wanted = set(self.core.inputs if self.core else ())
        for node in reversed(self.nodes):
            wanted.update(node.inputs if node in wanted else ())
        return [node for node in self.nodes if node in wanted]

    @cached_property
    def apart(self) -> "tuple[Fused, Fused]":
        """The prologue as a kernel of its own, and the rest."""
        rest = [node for node in self.nodes if node not in self.prologue]
        return self.part(self.prologue), self.part(rest)

    @cached_property
    def rounding(self) -> list[Node]:
        """The nodes that round some of its results to FP8."""
        return [node for node in self.nodes if node.op in ("fp8_scales", "to_fp8")]

    @cached_property
    def unrounded(self) -> "Fused":
        """The kernel without those nodes."""
        return self.part([node for node in self.nodes if node not in self.rounding])

    def part(self, nodes: Sequence[Node]) -> "Fused":
        """Returns some of the nodes as a kernel of their own."""
        return Fused(nodes, self._users)

    @cached_property
    def origin(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(any_layer(node.module) for node in self.nodes))

    @cached_property
    def translation(self) -> tuple[Hooks, list[Operand]]:
        """The hooks, and what each of their pointers points to."""
        translator = Translator(self)
        hooks = translator.matmul(self.core) if self.core else translator.rowwise()
        return hooks, translator.operands


class Translator:
    """Gives a kernel's operands their pointers, and its nodes their expressions."""

    def __init__(self, fused: Fused) -> None:
        self.fused, self.operands = fused, list[Operand]()
        self._pointers: dict[object, Pointer] = {}
        self._names = Names()

    @property
    def pointers(self) -> tuple[Pointer, ...]:
        return tuple(self._pointers.values())

    def rowwise(self) -> Hooks:
        sections = []
        for node in (node for node in self.fused.stored if node not in self.fused.rounding):
            offset = 0
            for part in node.inputs if node.op == "concat" else [node]:
                store = self.store(node, self.value(part, node), offset)
                width = part.inputs[0].width if isinstance(store.value, Reduce) else part.width
                sections.append(Section(range(width), (store,), _group(store.value)))
                offset += part.width
        for node in (node for node in self.fused.rounding if node.op == "to_fp8"):
            store = self.store(node, self.value(node, node))
            sections.append(Section(range(node.width), (store,), _group(store.value) or node.inputs[1].attrs["group"]))
        return Hooks(self.pointers, tuple(sections), self.fused.origin)

    def matmul(self, core: Node) -> Hooks:
        first = self.fused.prologue[0] if self.fused.prologue else core
        x, matrix, norm = first.inputs[0], core.inputs[1], first if first.op == "norm" else None
        self.pointer(x, "x", key="input")  # no hook shares it, since it may become a descriptor
        weight_format, parts = ops.weight_format(matrix), matrix.inputs or [matrix]
        if first.op == "from_fp8":
            assert isinstance(weight_format, Fp8)
            block = first.inputs[1].attrs["group"]
            weight_format = weight_format.with_fp8_input(block if block < matrix.shape[1] else None)
            parts = [*parts, first.inputs[1]]
        for part, role in zip(parts, weight_format.roles, strict=True):
            self.pointer(part, role)
        for operand, role in zip(core.inputs[2:], ("ids", "shares"), strict=False):
            self.pointer(operand, role, key=role)  # no hook shares them, since a schedule may replace them
        load: Expr = INPUT
        for gain in (source for node in self.fused.prologue for source in node.inputs if source.is_static):
            load = apply("mul", load, self._load(gain, "gain", paired=False))
        ranges, stores = {core: range(core.width)}, defaultdict(list)
        for node in self.fused.nodes:
            if not ranges.keys().isdisjoint(node.inputs):
                section = ranges[node.inputs[0]] if node in self.fused.rounding else section_of(node, ranges)
                assert isinstance(section, range), section
                ranges[node] = section
        for node in (node for node in self.fused.stored if node.op != "fp8_scales"):
            stores[ranges[node]].append(self.store(node, self.value(node, node, ranges[node].step == 2)))
        sections = tuple(Section(columns, tuple(each)) for columns, each in stores.items())
        return Hooks(
            self.pointers,
            sections,
            self.fused.origin,
            (matrix.width // core.attrs.get("experts", 1), matrix.shape[1]),
            load,
            eps=norm.attrs["eps"] if norm else None,
            dtype=matrix.dtype,
            weight_format=weight_format,
            x_is_padded=not self.fused.is_callers(x),
            indexing=Indexing.of(core) if ops.is_indexed(core) else None,
        )

    def pointer(self, operand: Operand, role: str, key: object = None) -> Pointer:
        # Keys and values of a layer are one buffer. Other operands have a pointer for each role that they play.
        key = key or (
            ("kv", operand.attrs["layer"])
            if isinstance(operand, Node) and operand.op == "write_kv"
            else (operand, role)
        )
        if key not in self._pointers:
            self._pointers[key] = Pointer(self._names.fresh(role), dtype_of(operand))
            self.operands.append(operand)
        return self._pointers[key]

    def store(self, node: Node, value: Expr, offset: int = 0) -> Store | CacheStore:
        if node.op == "to_fp8":
            codes, scales = self.pointer(node, "codes"), self.pointer(node.inputs[1], "scales")
            return RoundedStore(value, codes, node.width, scales=scales, block=node.inputs[1].attrs["group"])
        if node.op != "write_kv":
            return Store(value, self.pointer(node, "out"), node.width, offset)
        slots = self.pointer(node.inputs[1], "slots")
        layout = (node.attrs[name] for name in ("part", "head_size", "slot_width"))
        return CacheStore(value, self.pointer(node, "kv"), slots, *layout)

    def value(self, node: Node, reader: Node, paired: bool = False) -> Expr:
        if node not in self.fused.nodes:
            return self._load(node, _role(node, reader), paired)
        match node.op:
            case "linear" | "causal_conv" | "recurrence":
                return ACCUMULATOR
            case "take" if node.inputs[0] is self.fused.core:
                return Half(ACCUMULATOR, bool(node.attrs["columns"].index[0] % 2)) if paired else ACCUMULATOR
            case "take" if node.inputs[0] in self.fused.nodes and node.inputs[0].op == "lookup":
                return self._lookup(node.inputs[0], paired, node.attrs["columns"])
            case "take":
                return self._load(node.inputs[0], _role(node.inputs[0], reader), paired, node.attrs["columns"])
            case "lookup":
                return self._lookup(node, paired)
            case "to_fp8":  # its store rounds it
                return self.value(node.inputs[0], node, paired)
            case "write_kv":
                value, scales = self.value(node.inputs[0], node, paired), node.inputs[2:]
                return apply("div", value, self._load(scales[0], "kv_scale", paired)) if scales else value
            case "mean" | "sum" | "amax":
                return Reduce(
                    node.op,
                    self.value(node.inputs[0], node, paired),
                    node.attrs["group"],
                    "largest" if node.op == "amax" else node.op + "s",
                )
            case "norm":
                return _norm(self.value(node.inputs[0], node, paired), **node.attrs)
            case "rotary":
                return self._rotary(node, self.value(node.inputs[0], node, paired))
        return apply(node.op, *(self.value(source, node, paired) for source in node.inputs))

    def _load(self, node: Node, role: str, paired: bool, columns: Columns | None = None) -> Expr:
        if (value := ops.scalar_value(node)) is not None and repr(value) != "-0.0":  # which would pass for 0.0
            return Constant(value)
        pointer = self.pointer(node, role)
        index = self._columns(node, columns)
        name = "value" + pointer.role[1:] if role == "x" else pointer.role
        return Load(name, pointer, index, None if node.is_static else node.width, paired)

    def _lookup(self, node: Node, paired: bool, columns: Columns | None = None) -> Expr:
        table, index = map(ops.stored_as, node.inputs)
        pointer = self.pointer(table, "table")
        if (own := self._of_own_expert(node, columns)) is not None:
            ids = self._pointers["ids"]
            return Load("entry", pointer, self._columns(node, own), table.shape[1], paired, ids, is_own_expert=True)
        rows = self.pointer(index, index.attrs.get("name", "index"))
        return Load("entry", pointer, self._columns(node, columns), table.shape[1], paired, rows, None, index.width)

    def _of_own_expert(self, lookup: Node, columns: Columns | None) -> Columns | None:
        """Returns the columns within a pick, if each pick of the matmul reads its own expert's row, as of biases."""
        core = self.fused.core
        if not (core and ops.is_indexed(core) and ops.picks_apart(core) > 1):
            return None
        if lookup.inputs[1] is not core.inputs[2] or lookup.width != core.width:
            return None
        within = ops.columns_of_one_pick(core, np.arange(lookup.width) if columns is None else columns.index)
        return None if within is None else Columns(within)

    def _columns(self, source: Node, columns: Columns | None) -> Strided | Pointer:
        return _in_order(source.width) if columns is None else columns.strided or self.pointer(columns, "columns")

    def _rotary(self, node: Node, x: Expr) -> Expr:
        angles, pairs = node.inputs[1], node.attrs["head_size"] // 2
        pointer, count, loops = (
            self.pointer(angles, "angles"),
            angles.width // 2,
            ((node.width // (2 * pairs), 0), (pairs, 1)),
        )
        cos, sin = (
            Load(
                name,
                pointer,
                Strided(offset, loops),
                angles.width,
                True,
                padding=(count, rest) if count < pairs else None,
            )
            for name, offset, rest in (("cos", 0, 1.0), ("sin", count, 0.0))
        )
        even, odd = Half(x, odd=False), Half(x, odd=True)
        return Interleave(
            apply("sub", apply("mul", even, cos), apply("mul", odd, sin)),
            apply("add", apply("mul", odd, cos), apply("mul", even, sin)),
        )


def dtype_of(operand: Operand) -> str:
    return operand.dtype if isinstance(operand, Node) else "int32"


def any_layer(module: str) -> str:
    """Returns the path with * for its numbers, and nothing that could end a docstring."""
    return re.sub(r"[^\w.*]", "_", re.sub(r"\b\d+\b", "*", module))


def _norm(x: Expr, group: int, eps: float, centred: bool) -> Expr:
    if centred:
        x = apply("sub", x, Reduce("mean", x, group, "mean"), name="centred")
    variance = Reduce("mean", apply("square", x), group, "mean_square")
    return apply("mul", x, apply("rsqrt", apply("add", variance, eps)), name="normed")


def _group(value: Expr) -> int | None:
    """Returns the columns over which a value is reduced, if it is."""
    return next((expr.group for expr in walk(value) if isinstance(expr, Reduce)), None)


def _in_order(width: int) -> Strided:
    return Strided(0, ((width, 1),))


def _role(node: Node, reader: Node) -> str:
    if node.op == "input":
        return node.attrs["name"]
    if node.is_static:
        return {"mul": "gain", "add": "bias"}.get(reader.op, "factor") if node.op == "weight" else "constants"
    return "residual" if reader.op == "add" else "x"

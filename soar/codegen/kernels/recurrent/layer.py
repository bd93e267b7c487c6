"""Translates a kernel that keeps a state into what its templates read. Equal layers give equal values."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from soar import ops
from soar.codegen.expr import Expr, Load, Pointer, Section, walk
from soar.codegen.hooks import Fused, Translator
from soar.codegen.kernels.describe import pointer_parameters
from soar.codegen.printer import Printer, Scope, formula, strides
from soar.codegen.source import Value, pointer_type
from soar.runtime.artifact.plan import Argument
from soar.runtime.cache.state_spec import ConvState, RecurrentState, state_buffer, state_spec
from soar.runtime.graph import Node

OPERANDS = "q", "k", "v", "log_decay"  # of a recurrence, before its extras


class Place(NamedTuple):
    """Where an operand of a recurrence lies: in a range of columns of a buffer, or of the kernel's own convolution."""

    pointer: Pointer | None
    stride: int
    offset: int


class Conv(NamedTuple):
    spec: ConvState
    dilation: int
    x: Pointer
    taps: Pointer
    value: Expr  # what its epilogue makes of the sum


class Recurrence(NamedTuple):
    spec: RecurrentState
    form: ops.Recurrence
    places: tuple[tuple[str, Place], ...]  # by the operand's name


class Epilogue(NamedTuple):
    """The code that stores the result of the tile `acc`."""

    loads: str  # which do not need the tile
    rest: str

    @property
    def loaded(self) -> list[str]:
        """The variables that the loads define."""
        return [line.partition(" = ")[0] for line in self.loads.splitlines()]

    def __str__(self) -> str:
        return f"{self.loads}\n{self.rest}"


@dataclass(frozen=True)
class Layer:
    """A convolution, a recurrence or both, with the arithmetic that is fused with them."""

    pointers: tuple[Pointer, ...]
    conv: Conv | None
    recurrence: Recurrence | None
    section: Section  # stores the result
    origin: tuple[str, ...]

    @property
    def parameters(self) -> dict[str, str]:
        conv = {"inputs_ptr": pointer_type(self.conv.spec.dtype)} if self.conv else {}
        return pointer_parameters(self.pointers) | conv | ({"states_ptr": "*fp32"} if self.recurrence else {})

    def template_values(self) -> dict[str, Any]:
        values: dict[str, Any] = {"layer": self, "conv": self.conv}
        values["strides"] = strides([self.section], [self.conv.value] if self.conv else [])
        if self.recurrence:
            spec, form, places = self.recurrence
            values |= {"spec": spec, "form": form, "places": dict(places)}
        return values

    def formula(self, result: str) -> str:
        """Returns what the kernel stores, as mathematics, given the name of its op's result."""
        return formula(self.section.stores[0].value, {"acc": result})

    def epilogue(self, shape: tuple[str, str], live: str | None, inside: str | None) -> Epilogue:
        (store,) = self.section.stores
        printer = Printer(
            Scope(shape, live, "col", inside, first_block="head + tl.zeros([1, 1], tl.int32)"), [store.value]
        )
        for load in (expr for expr in walk(store.value) if isinstance(expr, Load)):
            printer.text(load)
        loads = len(printer.lines)
        printer.store(store, self.section)
        return Epilogue("\n".join(printer.lines[:loads]), "\n".join(printer.lines[loads:]))

    def finish_conv(self, name: str, inside: str | None) -> str:
        """Returns the code that applies the convolution's epilogue to the variable `name`."""
        assert self.conv
        printer = Printer(Scope(("", ""), None, f"{name}_col", inside, None, name, f"{name}_"), [self.conv.value])
        text = printer.text(self.conv.value)
        return "\n".join([*printer.lines, *([f"{name} = {text}"] if text != name else [])])


class Parts(NamedTuple):
    """A recurrence's kernel as up to three, which run in this order."""

    conv: Fused | None
    core: Fused
    epilogue: Fused | None


@lru_cache(maxsize=1024)  # every bucket asks again
def parts_of(fused: Fused) -> Parts:
    assert fused.core
    operands = [node for node in fused.prologue if node.op == "take" and node in fused.core.inputs]
    conv = [node for node in fused.prologue if node not in operands]
    epilogue = [node for node in fused.nodes if node is not fused.core and node not in fused.prologue]
    before, after = (fused.part(nodes) if nodes else None for nodes in (conv, epilogue))
    return Parts(before, fused.part([*operands, fused.core]), after)


@lru_cache(maxsize=1024)
def translate(fused: Fused) -> tuple[Layer, list[Value]]:
    """Returns the layer, and the arguments for its `parameters`."""
    assert fused.core
    translator, cores = Translator(fused), [node for node in fused.nodes if node.traits.keeps_state]
    result, conv, recurrence = fused.stored[-1], None, None  # any scales come before their codes
    if cores[0].op == "causal_conv":
        own = parts_of(fused).conv if len(cores) > 1 else fused
        assert own
        conv = _conv(cores[0], own.stored[0], translator)
    if fused.core.op == "recurrence":
        recurrence = _recurrence(fused.core, translator)
    section = Section(range(result.width), (translator.store(result, translator.value(result, result)),))
    states = [Argument(state_buffer(core.attrs["state"])) for core in cores]
    return Layer(translator.pointers, conv, recurrence, section, fused.origin), [*translator.operands, *states]


def _conv(core: Node, result: Node, translator: Translator) -> Conv:
    spec, (x, taps) = state_spec(core), core.inputs
    assert isinstance(spec, ConvState)
    pointers = translator.pointer(x, "x", key="input"), translator.pointer(taps, "taps")
    return Conv(spec, core.attrs["dilation"], *pointers, translator.value(result, result))


def _recurrence(core: Node, translator: Translator) -> Recurrence:
    spec, nodes = state_spec(core), translator.fused.nodes
    assert isinstance(spec, RecurrentState)

    def place(name: str, operand: Node) -> Place:
        source, offset = operand, 0
        if operand in nodes:  # a take of a range
            source, offset = operand.inputs[0], int(operand.attrs["columns"].index[0])
        return Place(None if source in nodes else translator.pointer(source, name), source.width, offset)

    operands = zip((*OPERANDS, *core.extras), core.inputs, strict=True)
    form = ops.Recurrence._make(core.attrs[name] for name in ops.Recurrence._fields)
    return Recurrence(spec, form, tuple((name, place(name, operand)) for name, operand in operands))

"""The routing kernel. A program holds whole rows in registers, so one launch can rank scores and renormalise them.

Its values are float32, which holds any index exactly, and their widths are padded to a power of two. Padding lanes hold
anything, so each op that crosses lanes masks them.
"""

import math
from functools import cache

import sympy

from soar import ops
from soar.codegen.expr import Pointer
from soar.codegen.hooks import Fused, Operand, dtype_of
from soar.codegen.kernels.describe import pointer_parameters
from soar.codegen.names import Names
from soar.codegen.printer import column_formula, number_text, pointwise_text
from soar.codegen.sizes import power_of_two
from soar.codegen.source import ROWS, Call, Signature, Source, count_of_rows, mask_arguments, render
from soar.runtime.graph import Node
from soar.runtime.graph.columns import Columns, Strided
from soar.targets import Target

NAMES = {"topk": "ids", "gather": "chosen", "scatter": "marked", "take": "moved", "amax": "largest", "sum": "total"}
WARP_COLUMNS = 512  # within one warp, a search for the largest needs no shared memory


def emit(fused: Fused, rows: int, target: Target) -> Call:
    printer = _Printer()
    for node in fused.nodes:
        printer.compute(node)
    for node in fused.stored:
        printer.store(node)
    widest = power_of_two(max(each.width for node in fused.nodes for each in (node, *node.inputs)))
    height = min(power_of_two(rows), 64) if target.is_interpreted else 1
    warps = min(max(widest // WARP_COLUMNS, 1), 16)
    body = tuple(printer.lines), tuple(printer.pointers.values()), fused.origin
    source, programs = _source(*body, height, rows == 1, warps, target.pdl)
    return Call(source, programs, (*printer.pointers, count_of_rows(fused.nodes[0])))


@cache
def _source(
    lines: tuple[str, ...],
    pointers: tuple[Pointer, ...],
    origin: tuple[str, ...],
    height: int,
    is_one_row: bool,
    warps: int,
    pdl: bool,
) -> tuple[Source, sympy.Expr]:
    signature = Signature("route", pointer_parameters(pointers) | {"count_ptr": "*i32"}, pdl)
    source = render("routing", signature, warps, lines=lines, origin=origin, height=height, is_one_row=is_one_row)
    return source, sympy.ceiling(ROWS / height)


class _Printer:
    """Prints a kernel's nodes, each as a variable."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.pointers: dict[Operand, Pointer] = {}
        self._variables: dict[Node, str] = {}
        self._names, self._pointer_names = Names(), Names()

    def compute(self, node: Node) -> None:
        self._variables[node] = self._bind(NAMES.get(node.op, "y"), self._expression(node))

    def store(self, node: Node) -> None:
        cast = "" if node.dtype == "float32" else f".to(tl.{node.dtype})"
        at, masks = self._addresses(node, "out")
        self.lines.append(f"tl.store({at}, {self._variables[node]}{cast}{mask_arguments(*masks)})")

    def _expression(self, node: Node) -> str:
        x, *others = map(self._value, node.inputs)
        width = node.inputs[0].width
        if node.op == "take":
            return self._take(x, width, node.attrs["columns"])
        if node.op == "scatter":
            return f"scatter({x}, {', '.join(others)}, {node.inputs[1].width}, {power_of_two(width)})"
        if "group" not in node.attrs:
            return pointwise_text(node.op, [x, *others])
        size = node.attrs["group"]
        groups = width // size
        x, count = self._grouped(x, groups, size), node.width // groups
        if node.op == "topk":
            return self._ungrouped(f"topk({x}, {size}, {count}, {power_of_two(count)})", groups, count)
        if node.op == "gather":
            return self._ungrouped(f"gather({x}, {self._grouped(others[0], groups, count)})", groups, count)
        if node.op == "amax":
            return f"amax({x}, {size})"
        return f"add_up({x}, {size})" + (f" / {size}" if node.op == "mean" else "")

    def _value(self, node: Node) -> str:
        """Returns a node's variable, loading it if it is not the kernel's own."""
        if node not in self._variables:
            if (number := ops.scalar_value(node)) is not None:
                return f"tl.full([1, 1], {number_text(number)}, tl.float32)"
            role = "factor" if node.is_static else "scores"
            at, masks = self._addresses(node, role)
            loaded = f"tl.load({at}{mask_arguments(*masks, other=0)}).to(tl.float32)"
            self._variables[node] = self._bind(role, loaded)
        return self._variables[node]

    def _take(self, x: str, width: int, columns: Columns) -> str:
        lanes = _lanes(len(columns))
        if columns.strided:
            index = column_formula(columns.strided, lanes)
        else:
            index = f"tl.load({self._pointer(columns, 'columns')} + {lanes}, mask={lanes} < {len(columns)}, other=0)"
        return f"take({x}, {index if lanes in index else f'{index} + 0 * {lanes}'})"

    def _grouped(self, x: str, groups: int, size: int) -> str:
        """Returns a value as [rows, groups, size], with both padded."""
        padded = power_of_two(groups), power_of_two(size)
        if groups > 1 and padded[1] > size:
            spread = Strided(0, ((padded[0], size), (padded[1], 1)))
            x = f"take({x}, {column_formula(spread, _lanes(math.prod(padded)))})"
        return f"in_groups({x}, {padded[0]})"

    def _ungrouped(self, x: str, groups: int, size: int) -> str:
        x = f"in_a_row({x})"
        if groups > 1 and power_of_two(size) > size:
            packed = Strided(0, ((groups, power_of_two(size)), (size, 1)))
            x = f"take({x}, {column_formula(packed, _lanes(groups * size))})"
        return x

    def _addresses(self, node: Node, role: str) -> tuple[str, list[str | None]]:
        """Returns where a node's values are in memory, and the masks of those that exist."""
        pointer, lanes = self._pointer(node, role), _lanes(node.width)
        inside = f"{lanes} < {node.width}" if power_of_two(node.width) > node.width else None
        if node.is_static:
            return f"{pointer} + {lanes}", [inside]
        return f"{pointer} + rows * {node.width} + {lanes}", ["live", inside]

    def _pointer(self, operand: Operand, role: str) -> Pointer:
        if operand not in self.pointers:
            self.pointers[operand] = Pointer(self._pointer_names.fresh(role), dtype_of(operand))
        return self.pointers[operand]

    def _bind(self, role: str, text: str) -> str:
        name = self._names.fresh(role)
        self.lines.append(f"{name} = {text}")
        return name


def _lanes(width: int) -> str:
    return f"lanes({power_of_two(width)})"

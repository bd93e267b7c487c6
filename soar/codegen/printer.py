"""Prints the expression IR as lines of Triton."""

import ast
import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from soar.codegen.expr import (
    Apply,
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
    operands_of,
    walk,
)
from soar.codegen.names import Names
from soar.codegen.source import mask_arguments
from soar.formats.fp8 import FP8_MAX, LEAST_REACH
from soar.runtime.cache.spec import PAGE_TOKENS
from soar.runtime.graph.columns import Strided
from soar.runtime.graph.dtypes import FP8
from soar.runtime.graph.pointwise import POINTWISE

# A hook may not rebind a template's variable: Triton would take it for a change of type.
TEMPLATE_NAMES = (
    *("acc", "x", "weights", "rows", "live", "col", "pair", "tile", "k", "squares", "part", "lane", "half"),
    *("word", "begin", "end", "exceptions", "pick", "expert", "share", "place", "product"),
)


@dataclass(frozen=True)
class Scope:
    """What a template has defined where a hook runs, besides `rows` [M, 1]. Masks are None where all is valid."""

    shape: tuple[str, str]  # of the tile
    live: str | None  # the mask of rows
    column: str = "col"
    inside: str | None = None  # the mask of columns
    pair_inside: str | None = None  # the same for `pair`
    accumulator: str = "acc"
    prefix: str = ""  # of its variables, where a hook is printed for a second shape
    gluon: bool = False  # then a tile has the layout TILE, and its pairs have PAIRS, `pair_rows` and `pair_live`
    first_block: str = ""  # the number of the tile's first block that is rounded to FP8
    blocks: int = 1  # how many such it holds

    def lanes(self, paired: bool) -> str:
        """Returns code that numbers the tile's columns, or its pairs."""
        count = f"{self.shape[1]} // 2" if paired else self.shape[1]
        if self.gluon:
            return f"gl.arange(0, {count}, gl.SliceLayout(0, {'PAIRS' if paired else 'TILE'}))[None, :]"
        return f"tl.arange(0, {count})[None, :]"


class Printer:
    """Gathers the lines that compute some expressions, with a variable for each that is shared."""

    def __init__(self, scope: Scope, roots: list[Expr]) -> None:
        self.scope, self.lines = scope, list[str]()
        self._text: dict[object, str] = {}
        self._names = Names(TEMPLATE_NAMES)
        self._uses = Counter(roots) + Counter(operand for expr in walk(*roots) for operand in operands_of(expr))
        products = (expr for expr in walk(*roots) if isinstance(expr, Apply) and expr.function == "mul")
        self._factors = {operand for product in products for operand in product.operands}

    def text(self, expr: Expr) -> str:
        """Returns an expression for the value, after adding the lines that it needs."""
        if expr not in self._text:
            self._text[expr] = self._print(expr)
        return self._text[expr]

    def _print(self, expr: Expr) -> str:
        match expr:
            case Constant(value):
                return number_text(value)
            case Tile(name):
                return self.scope.accumulator if name == "acc" else self.scope.prefix + name
            case Load():
                return self._bind(expr.name, self._load(expr))
            case Apply():
                text = self._call(expr)
                return self._bind(expr.name or "y", text) if expr.name or self._uses[expr] > 1 else text
            case Reduce():
                return self._bind(expr.name, self._reduce(expr))
            case Half():
                return self._halves(expr.operand)[expr.odd]
            case Interleave():
                even, odd = (self._named(half, name) for half, name in ((expr.even, "first"), (expr.odd, "second")))
                joined = f"tl.reshape(tl.join({even}, {odd}), [{', '.join(self.scope.shape)}])"
                return self._bind("rotated", f"gl.convert_layout({joined}, TILE)" if self.scope.gluon else joined)

    def _bind(self, role: str, text: str) -> str:
        name = self._fresh(role)
        self.lines.append(f"{name} = {text}")
        return name

    def _fresh(self, role: str) -> str:
        return self.scope.prefix + self._names.fresh(role)

    def _named(self, expr: Expr, role: str) -> str:
        if not self.text(expr).isidentifier():
            self._text[expr] = self._bind(role, self.text(expr))
        return self._text[expr]

    def _call(self, expr: Apply) -> str:
        formula = POINTWISE[expr.function].triton
        operands = [
            self._named(operand, "y") if formula.count(f"{{{i}}}") > 1 else self.text(operand)
            for i, operand in enumerate(expr.operands)
        ]
        return pointwise_text(expr.function, operands)

    def _reduce(self, expr: Reduce) -> str:
        values = self.text(expr.operand)
        if self.scope.inside:
            nothing = self.text(Constant(-math.inf if expr.function == "amax" else 0.0))
            values = f"tl.where({self.scope.inside}, {values}, {nothing})"
        elif _is_one_column(expr.operand):
            values = f"tl.broadcast_to({values}, [{', '.join(self.scope.shape)}])"
        if expr.function == "amax":  # tl.max passes over a NaN, which the sum brings back
            each = self._bind("compared", values)
            return f"(tl.max({each}, 1) + tl.sum(tl.where({each} != {each}, {each}, 0.0), 1))[:, None]"
        total = f"tl.sum({values}, 1)[:, None]"
        return f"{total} / {expr.group}" if expr.function == "mean" else total

    def _halves(self, expr: Expr) -> list[str]:
        if ("halves", expr) not in self._text:
            rows, columns = self.scope.shape
            whole, names = self.text(expr), ", ".join(map(self._fresh, self._half_names(expr)))
            self.lines.append(f"{names} = tl.split(tl.reshape({whole}, [{rows}, {columns} // 2, 2]))")
            if self.scope.gluon:
                self.lines += [f"{name} = gl.convert_layout({name}, PAIRS)" for name in names.split(", ")]
            self._text["halves", expr] = names
        return self._text["halves", expr].split(", ")

    def _half_names(self, expr: Expr) -> tuple[str, str]:
        """Names the even and the odd columns. In a gated MLP, `up` only multiplies the other's activation."""
        halves = Half(expr, odd=False), Half(expr, odd=True)
        even_is_up, odd_is_up = (self._uses[half] == 1 and half in self._factors for half in halves)
        if even_is_up == odd_is_up:
            return "even", "odd"
        return ("up", "gate") if even_is_up else ("gate", "up")

    def _lane(self, paired: bool) -> tuple[str, str | None]:
        return ("pair", self.scope.pair_inside) if paired else (self.scope.column, self.scope.inside)

    def _rows(self, paired: bool) -> tuple[str, str | None]:
        return ("pair_rows", "pair_live") if paired and self.scope.gluon else ("rows", self.scope.live)

    def _row_values(self, pointer: Pointer, role: str, paired: bool) -> str:
        """Returns one 64-bit integer for each row."""
        rows, live = self._rows(paired)
        if (pointer, rows) not in self._text:
            loaded = f"tl.load({pointer} + {rows}{mask_arguments(live, other=0)}).to(tl.int64)"
            self._text[pointer, rows] = self._bind(role, loaded)
        return self._text[pointer, rows]

    def _load(self, load: Load) -> str:
        (rows, live), (lane, inside) = self._rows(load.paired), self._lane(load.paired)
        if load.is_own_expert:
            rows, live, lane = "expert", None, f"own_{lane}"
        if isinstance(load.columns, Pointer):
            column = self._bind("source_col", f"tl.load({load.columns} + {lane}{mask_arguments(inside, other=0)})")
        else:
            column = column_formula(load.columns, lane)
        masks, other = [inside if lane in column or "source_col" in column else None], 0.0
        if load.padding and isinstance(load.columns, Strided):
            masks.append(f"{lane} % {load.columns.loops[-1][0]} < {load.padding[0]}")
            other = load.padding[1]
        row = rows
        if load.row_index and load.index_width > 1:
            column = self._bind("source_col", column)
            at = f"{load.row_index} + {rows} * {load.index_width} + {column} // {load.stride}"
            row = self._bind(load.row_index.role, f"tl.load({at}{mask_arguments(live, *masks, other=0)})")
            column = f"{column} % {load.stride}"
        elif load.row_index and not load.is_own_expert:
            row = self._row_values(load.row_index, load.row_index.role, load.paired)
        terms = [str(load.pointer), column]
        if load.stride is not None:
            terms.insert(1, _row_start(row, load.pointer, load.stride))
            masks.insert(0, live)
        cast = "" if load.pointer.dtype == "float32" else ".to(tl.float32)"
        return f"tl.load({_sum(terms)}{mask_arguments(*masks, other=other)}){cast}"

    def store(self, store: Store | CacheStore, section: Section) -> None:
        paired = section.columns.step == 2
        (rows, live), (lane, inside) = self._rows(paired), self._lane(paired)
        value = self._named(store.value, "result")
        if isinstance(store, RoundedStore):
            value = self._round(store, value, paired)
        if isinstance(store, CacheStore):
            slot = self._row_values(store.slots, "slot", paired)
            page_stride, values_offset, head_stride, head_size = _pool_strides(store, section)
            token_at = self._bind("token_at", f"{slot} // PAGE * {page_stride} + {slot} % PAGE * {head_size}")
            part = values_offset if store.part else "0"
            head = f"{lane} // {head_size} * {head_stride}" if len(section.columns) > store.head_size else "0"
            terms = [token_at, f"({_sum([part, head, f'{lane} % {head_size}'])})"]
        elif isinstance(store.value, Reduce):
            terms, inside = [_row_start(rows, store.pointer, store.stride), "tile"], None
        else:
            terms = [_row_start(rows, store.pointer, store.stride), str(store.offset), lane]
        dtype = "float8e4nv" if store.pointer.dtype == FP8 else store.pointer.dtype
        cast = "" if dtype == "float32" else f".to(tl.{dtype})"
        self.lines.append(
            f"tl.store({_sum([str(store.pointer), *terms])}, {value}{cast}{mask_arguments(live, inside)})"
        )

    def _round(self, store: RoundedStore, value: str, paired: bool) -> str:
        """Stores the scale of each block, and returns the values over their scales."""
        (rows, live), (_, inside) = self._rows(paired), self._lane(paired)
        (height, width), block, in_row = self.scope.shape, self.scope.first_block, None
        if self.scope.blocks == 1:
            size = f"tl.where({inside}, tl.abs({value}), 0.0)" if inside else f"tl.abs({value})"
            reach = self._bind("reach", f"tl.maximum(tl.max({size}, 1), {LEAST_REACH})[:, None]")
            scaled = f"({value} * ({FP8_MAX} / {reach}))"
        else:
            whole = f"tl.broadcast_to({value}, [{height}, {width}])"
            blocks = self._bind("blocks", f"{whole}.reshape({height}, {width} // {store.block}, {store.block})")
            reach = self._bind("reach", f"tl.maximum(tl.max(tl.abs({blocks}), 2), {LEAST_REACH})")
            scaled = f"({blocks} * ({FP8_MAX} / {reach})[:, :, None]).reshape({height}, {width})"
            own = self._bind("own_block", f"tl.arange(0, {width} // {store.block})[None, :]")
            block, in_row = f"{block} + {own}", f"{own} < {self.scope.blocks}"
        at = f"{store.scales} + {rows} * {store.stride // store.block} + {block}"
        self.lines.append(f"tl.store({at}, {reach} * {1 / FP8_MAX}{mask_arguments(live, in_row)})")
        return scaled


def print_stores(section: Section, scope: Scope) -> list[str]:
    printer = Printer(scope, [store.value for store in section.stores])
    for store in section.stores:
        printer.store(store, section)
    return printer.lines


def strides(sections: Iterable[Section], others: Iterable[Expr] = ()) -> dict[str, int]:
    """Returns the value of each constant by which the sections, and any other expressions, name a stride."""
    found = [("PAGE", PAGE_TOKENS), *_load_strides(*others)]
    for section in sections:
        for store in section.stores:
            found += _load_strides(store.value)
            if isinstance(store, Store):
                found.append((_stride_name(store.pointer), store.stride))
            else:
                found += _pool_strides(store, section).items()
    assert len(dict(found)) == len(set(found)), "a name has one value"
    return dict(found)


def _load_strides(*roots: Expr) -> list[tuple[str, int]]:
    return [
        (_stride_name(each.pointer), each.stride) for each in walk(*roots) if isinstance(each, Load) and each.stride
    ]


def _pool_strides(store: CacheStore, section: Section) -> dict[str, int]:
    """Returns the sizes of a layer of the pool. If a kernel writes several, they are numbered as its pointers are."""
    width = len(section.columns)
    key_width = store.slot_width - width if store.part else width
    head = "VALUE" if width != key_width else "HEAD"
    sizes = {"PAGE_STRIDE": PAGE_TOKENS * store.slot_width, "VALUES_OFFSET": PAGE_TOKENS * key_width}
    sizes |= {f"{head}_STRIDE": PAGE_TOKENS * store.head_size, f"{head}_SIZE": store.head_size}
    return {name + store.pointer.role.removeprefix("kv"): size for name, size in sizes.items()}


def _stride_name(pointer: Pointer) -> str:
    return f"{pointer.role.upper()}_STRIDE"


def _row_start(row: str, pointer: Pointer, stride: int) -> str:
    return row if stride == 1 else f"{row} * {_stride_name(pointer)}"


def formula(expr: Expr, names: dict[str, str]) -> str:
    """Returns the value as mathematics, for a kernel's header. `names` spells out the template's tiles."""
    inner = [formula(operand, names) for operand in operands_of(expr)]
    match expr:
        case Constant(value):
            return f"{value:g}"
        case Tile(name):
            return names[name]
        case Load():
            return f"{expr.name}[{expr.row_index.role}]" if expr.row_index else expr.name
        case Apply(name="normed"):
            return f"norm({formula(_normalised(expr), names)})"
        case Apply(function="add" | "sub" | "mul" | "div"):
            return pointwise_text(expr.function, inner)
        case Apply() | Reduce():
            return f"{expr.function}({', '.join(inner)})"
        case Half():
            return f"{'odd' if expr.odd else 'even'}({inner[0]})"
        case Interleave():
            return f"rotary({formula(next(e.operand for e in reversed(walk(expr)) if isinstance(e, Half)), names)})"


def _is_one_column(expr: Expr) -> bool:
    """Whether Triton holds the value as one number a row, which stands for all columns of the tile."""
    match expr:
        case Load(columns=Strided() as columns):
            return "col" not in column_formula(columns, "col")
        case Apply():
            return all(map(_is_one_column, expr.operands))
    return isinstance(expr, Constant | Reduce)


def _normalised(normed: Apply) -> Expr:
    x = normed.operands[0]
    return x.operands[0] if isinstance(x, Apply) and x.name == "centred" else x


def number_text(value: float) -> str:
    return repr(value) if math.isfinite(value) else f'float("{value}")'


def pointwise_text(function: str, operands: Iterable[str]) -> str:
    """Returns a function of `POINTWISE` as code, with only the parentheses that it needs."""
    return ast.unparse(ast.parse(POINTWISE[function].triton.format(*(f"({text})" for text in operands))))


def column_formula(columns: Strided, lane: str) -> str:
    """Returns code for the source of the column `lane`."""
    terms, inner = list[str](), 1
    for depth, (size, stride) in reversed(list(enumerate(columns.loops))):
        if stride and size > 1:
            digit = (lane if inner == 1 else f"{lane} // {inner}") + (f" % {size}" if depth else "")
            terms.insert(0, _times(digit, stride))
        inner *= size
    return _sum([str(columns.offset), *terms])


def _times(text: str, factor: int) -> str:
    return text if factor == 1 else f"{text} * {factor}"


def _sum(terms: list[str]) -> str:
    return " + ".join(term for term in terms if term != "0") or "0"

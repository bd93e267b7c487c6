"""The expression IR: the arithmetic that a template's load and store hooks do on one tile, in float32.

It holds role names and sizes but nothing of the graph, so equal layers give equal values and share a kernel.
"""

from dataclasses import dataclass, field
from typing import Literal

from soar.runtime.graph.columns import Strided


@dataclass(frozen=True)
class Pointer:
    role: str
    dtype: str

    def __str__(self) -> str:
        return f"{self.role}_ptr"


@dataclass(frozen=True)
class Constant:
    value: float


@dataclass(frozen=True)
class Tile:
    """A variable of the template, such as the matmul's accumulator."""

    name: str


@dataclass(frozen=True)
class Load:
    name: str
    pointer: Pointer
    columns: Strided | Pointer  # a formula, or a table for an irregular map
    stride: int | None  # between rows; None for a vector that all rows share
    paired: bool = False  # whether there is one column for each pair of the tile's
    row_index: Pointer | None = None  # the row to read for each of the tile's
    padding: tuple[int, float] | None = None  # the innermost loop has only so many values, and then this one
    index_width: int = 1  # the rows that `row_index` names for each of the tile's. Columns run through them in turn.
    is_own_expert: bool = False  # whether the row is that of the tile's expert. Columns then count within its pick.


@dataclass(frozen=True)
class Apply:
    """A pointwise function of its operands."""

    function: str  # a row of POINTWISE
    operands: "tuple[Expr, ...]"
    name: str = ""  # for its variable, if it is to have one


@dataclass(frozen=True)
class Reduce:
    """A mean, a sum or a maximum over the columns of the tile."""

    function: Literal["mean", "sum", "amax"]
    operand: "Expr"
    group: int
    name: str


@dataclass(frozen=True)
class Half:
    """The even or the odd columns."""

    operand: "Expr"
    odd: bool


@dataclass(frozen=True)
class Interleave:
    """A tile made of its even and its odd columns."""

    even: "Expr"
    odd: "Expr"


Expr = Constant | Tile | Load | Apply | Reduce | Half | Interleave


@dataclass(frozen=True)
class Store:
    value: Expr
    pointer: Pointer
    stride: int
    offset: int = 0


@dataclass(frozen=True)
class RoundedStore(Store):
    """A store of FP8 codes, and of a scale for each `block` columns. A tile must hold whole blocks."""

    scales: Pointer = field(kw_only=True)
    block: int = field(kw_only=True)


@dataclass(frozen=True)
class CacheStore:
    """A store into a layer of the KV pool, which is [page, keys or values, head, token, head size]."""

    value: Expr
    pointer: Pointer
    slots: Pointer
    part: int
    head_size: int
    slot_width: int  # of a token's keys and values together


@dataclass(frozen=True)
class Section:
    """Stores that cover the same columns. A step of 2 means that they store one column for each pair."""

    columns: range
    stores: tuple[Store | CacheStore, ...]
    group: int | None = None  # a tile must hold exactly this many columns, to reduce over them


def apply(function: str, *operands: Expr | float, name: str = "") -> Apply:
    return Apply(function, tuple(Constant(each) if isinstance(each, int | float) else each for each in operands), name)


def operands_of(expr: Expr) -> tuple[Expr, ...]:
    match expr:
        case Apply():
            return expr.operands
        case Reduce() | Half():
            return (expr.operand,)
        case Interleave():
            return expr.even, expr.odd
    return ()


def walk(*roots: Expr) -> list[Expr]:
    """Returns each distinct expression under the roots, operands first."""
    seen: dict[Expr, None] = {}

    def visit(expr: Expr) -> None:
        if expr not in seen:
            for operand in operands_of(expr):
                visit(operand)
            seen[expr] = None

    for root in roots:
        visit(root)
    return list(seen)

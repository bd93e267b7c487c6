"""A matmul's problem, and what all its schedules do before their own launch."""

from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple, Protocol, TypeVar

from soar.codegen.expr import Pointer
from soar.codegen.hooks import Fused, Hooks
from soar.codegen.kernels import dequantise, rowwise
from soar.codegen.kernels.schedule import Schedule
from soar.codegen.source import Call, Value, count_of_rows
from soar.formats.base import DENSE, WeightFormat
from soar.runtime.artifact.plan import Argument
from soar.runtime.graph.dtypes import ITEM_BYTES
from soar.targets import Target


@dataclass(frozen=True)
class MatmulProblem:
    """x [rows, k] times the transpose of weights [n, k]."""

    op: ClassVar[str] = "linear"

    rows: int
    n: int
    k: int
    dtype: str  # in which it multiplies
    normed: bool  # whether an RMSNorm of x is fused with it
    weight_format: WeightFormat = DENSE
    deterministic: bool = False
    casts_x: bool = False  # whether its quantised weights meet an x of another dtype
    rounded_width: int = 0  # the columns of the product that make one block, if its result is rounded to FP8

    @property
    def x_bytes(self) -> int:
        """The size of one value of x as it is multiplied."""
        return 1 if self.weight_format.has_fp8_input else ITEM_BYTES[self.dtype]

    @property
    def weight_bytes(self) -> float:
        """The size of one weight as it is stored."""
        return self.weight_format.bits / 8 if self.weight_format.bits else ITEM_BYTES[self.dtype]

    @property
    def has_nibbles(self) -> bool:
        """Whether the weights take 4 bits. Decoding them takes longer than reading them."""
        return self.weight_format.bits == 4

    @property
    def key(self) -> str:
        """The problem's name in tables of tiles."""
        words = {
            f"matmul {self.dtype}": True,
            self.weight_format.label: self.weight_format != DENSE,
            "deterministic": self.deterministic,
            f"{self.n}x{self.k}": True,
            "normed": self.normed,
            "cast": self.casts_x,
            f"rounded={self.rounded_width}": bool(self.rounded_width),
            f"rows={self.rows}": True,
        }
        return " ".join(word for word, applies in words.items() if applies)


class Product(NamedTuple):
    """The matmul that is left once the launches before it have run."""

    hooks: Hooks
    arguments: list[Value]  # one for each of the hooks' pointers: x, the parts of the weights, and then the hooks' own
    live_rows: Argument  # where their number is


class MatmulTiles(Protocol):
    @property
    def norm_first(self) -> bool:
        """Whether a fused RMSNorm runs as a row kernel before the matmul."""


P = TypeVar("P", bound=MatmulProblem)
T = TypeVar("T", bound=MatmulTiles)


class MatmulSchedule(Schedule[P, T]):
    def rounds(self, fused: Fused, problem: P, tiles: T) -> bool:
        return 0 < problem.rounded_width == self.rounded_width(tiles, problem)

    def rounded_width(self, tiles: T, problem: P) -> int:
        """Returns the columns that the store hooks take at a time, if those can round to FP8."""
        return 0

    def loads_early(self) -> bool:
        """Returns whether it loads weights before it waits, and so gains by starting before a norm has run."""
        return False

    def emit(self, fused: Fused, problem: P, tiles: T, target: Target) -> list[Call]:
        calls = []
        if problem.normed and tiles.norm_first:
            norm, fused = fused.apart
            calls.append(rowwise.emit(norm, problem.rows, target, releases_first=self.loads_early()))
        assert fused.core
        hooks, operands = fused.translation
        arguments = list[Value](operands)
        if hooks.weight_format.is_quantised and not problem.weight_format.is_quantised:
            call, dense = dequantise.emit_whole(fused.core.inputs[1], hooks.origin, target)
            calls.append(call)
            arguments[hooks.weight_parts] = [dense]
        product = Product(_with_weights_in(problem.weight_format, hooks), arguments, count_of_rows(fused.nodes[0]))
        return calls + self.emit_product(product, problem, tiles, target)

    @abstractmethod
    def emit_product(self, product: Product, problem: P, tiles: T, target: Target) -> list[Call]: ...


def _with_weights_in(weight_format: WeightFormat, hooks: Hooks) -> Hooks:
    """Returns the hooks of a kernel that finds its weights dequantised, or in its card's variant of their format."""
    if weight_format == hooks.weight_format:
        return hooks
    pointers = list(hooks.pointers)
    others = pointers[hooks.weight_parts][1 : len(weight_format.roles)]
    pointers[hooks.weight_parts] = [Pointer("weight", weight_format.loaded_dtype or hooks.dtype), *others]
    return replace(hooks, pointers=tuple(pointers), weight_format=weight_format)

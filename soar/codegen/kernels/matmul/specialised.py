"""The schedule whose warps are specialised, so that quantised weights are decoded while the tensor cores work."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from itertools import product
from typing import ClassVar

import sympy

from soar.codegen.expr import Pointer
from soar.codegen.hooks import Hooks
from soar.codegen.kernels.describe import name_of, pointer_parameters
from soar.codegen.kernels.matmul.printing import template_values
from soar.codegen.kernels.matmul.problem import MatmulProblem, MatmulSchedule, Product
from soar.codegen.printer import Scope
from soar.codegen.sizes import ceil_div, power_of_two
from soar.codegen.source import (
    ROWS,
    Call,
    Descriptor,
    Scratch,
    Signature,
    Source,
    Value,
    at_most,
    descriptor_type,
    pointer_type,
    render,
)
from soar.runtime.artifact.plan import Argument
from soar.runtime.graph import Node
from soar.runtime.graph.dtypes import ITEM_BYTES
from soar.targets import Target

PIECE_ROWS = 32  # that the store hooks take at a time
SPLIT_COLUMNS = 1400  # adding up a tile's parts takes as long as multiplying this many
# Shared memory that it needs beside its ring: for barriers, and to transpose an unsplit tile.
BARRIER_BYTES, TRANSPOSE_BYTES = 1 << 10, 16 << 10


@dataclass(frozen=True)
class RingTiles:
    m: int
    k: int
    stages: int  # of the ring
    split: int = 1  # programs that share the depth of a tile. With one, programs are persistent.
    n: ClassVar[int] = 128
    norm_first: ClassVar[bool] = True

    def jobs(self, problem: MatmulProblem) -> int:
        return ceil_div(problem.rows, self.m) * ceil_div(problem.n, self.n) * self.split


class SpecialisedMatmul(MatmulSchedule[MatmulProblem, RingTiles]):
    name = "specialised_matmul"
    tiles_type = RingTiles

    def declines(self, problem: MatmulProblem, target: Target) -> str | None:
        reasons = {
            "the weights are dense": not problem.weight_format.is_quantised,
            f"{target.name} has no warp groups": not target.wgmma or target.is_interpreted,
            "it takes one scale a row": problem.weight_format.scale_block,
            "it takes a 16-bit input": ITEM_BYTES[problem.dtype] != 2 or problem.casts_x,
            "it adds in another order than the smaller buckets": problem.deterministic,
            "it takes a multiple of 64 columns": problem.k % 64,
            "a row of x would not fit shared memory": problem.k > 1 << 16,
            "up to 32 rows, reading the weights takes longer than decoding them": problem.rows <= 32,
        }
        return next((reason for reason, holds in reasons.items() if holds), None)

    def default(self, problem: MatmulProblem, target: Target) -> RingTiles:
        def cost(tiles: RingTiles) -> int:
            """Estimates the time. On an H200, decoding a column takes as long as multiplying it by 64 rows."""
            columns = problem.k // tiles.split + (SPLIT_COLUMNS if tiles.split > 1 else 0)
            return ceil_div(tiles.jobs(problem), target.sms) * (tiles.m + 64) * columns

        return min(self.candidates(problem, target), key=cost)

    def candidates(self, problem: MatmulProblem, target: Target) -> Iterator[RingTiles]:
        for m, split in product((256, 128, 64), (1, 2, 4)):
            k = 64 if m == 256 or problem.k % 128 else 128
            room = target.shared_bytes - BARRIER_BYTES - (TRANSPOSE_BYTES if split == 1 else 0)
            stages = min(room // int(k * (2 * m + RingTiles.n * problem.weight_bytes)), 8)
            tiles = RingTiles(m, k, stages, split)
            if split == 1 or (tiles.jobs(problem) <= target.sms and problem.k % (k * split) == 0):
                yield tiles

    def emit_product(self, product: Product, problem: MatmulProblem, tiles: RingTiles, target: Target) -> list[Call]:
        """Returns the matmul, after a launch that gathers the columns of x which any exceptions multiply."""
        hooks, count = product.hooks, product.live_rows
        operands = {pointer.role: value for pointer, value in zip(hooks.pointers, product.arguments, strict=True)}
        x, weights = operands["x"], operands["weight"]
        assert isinstance(weights, Node) and problem.k % (tiles.k * tiles.split) == 0
        calls = []
        arguments: list[Value] = [Descriptor.of(x, problem.k), Descriptor(weights, weights.shape[1])]
        if hooks.weight_format.has_exceptions:
            starts, columns = operands["starts"], operands["columns"]
            assert isinstance(columns, Node)
            gathered = Scratch(2 * ROWS * ceil_div(columns.width, tiles.k) * tiles.k)
            calls.append(Call(_gather_source(hooks, tiles.k, target.pdl), ROWS, (x, starts, columns, gathered, count)))
            arguments.append(Descriptor(gathered, tiles.k))
        arguments += [*(operands[pointer.role] for pointer in _pointers(hooks)), count]
        jobs = sympy.ceiling(ROWS / tiles.m) * ceil_div(problem.n, tiles.n) * tiles.split
        if tiles.split > 1:  # a tile has two counters, and the plan gives each of its programs one
            arguments += [Scratch(jobs * tiles.m * tiles.n * 4), Argument("arrivals")]
        programs = jobs if tiles.split > 1 else at_most(jobs, target.sms)
        return [*calls, Call(_source(hooks, tiles, target.pdl), programs, tuple(arguments), tiles.m)]


def _pointers(hooks: Hooks) -> list[Pointer]:
    """Returns the operands that the matmul reads with no descriptor. Only the gather reads the exceptions' columns."""
    parts = [pointer for pointer in hooks.pointers[hooks.weight_parts][1:] if pointer.role != "columns"]
    return [*parts, *hooks.pointers[hooks.weight_parts.stop :]]


@cache
def _gather_source(hooks: Hooks, width: int, pdl: bool) -> Source:
    n, k = hooks.matrix
    values = pointer_type(hooks.dtype)
    parameters = {"x_ptr": values, "starts_ptr": "*i32", "columns_ptr": "*i32", "out_ptr": values, "count_ptr": "*i32"}
    sizes = {"N": n, "K": k, "block": power_of_two(k), "width": width}
    return render("matmul/gather_exceptions", Signature("gather_exceptions", parameters, pdl), 8, hooks=hooks, **sizes)


@cache
def _source(hooks: Hooks, tiles: RingTiles, pdl: bool) -> Source:
    n, k = hooks.matrix
    weights, stored = hooks.weight_format, hooks.pointers[1].dtype
    assert weights.bits
    weight_bytes = tiles.n * tiles.k * weights.bits // 8
    words = tiles.k // weights.word_columns  # of one plane, in a step
    descriptors = {"x_desc": _block(hooks.dtype, tiles.m, tiles.k), "weight_desc": _block(stored, tiles.n, words)}
    if weights.has_exceptions:
        descriptors["gathered_desc"] = descriptors["x_desc"]
    parameters = descriptors | pointer_parameters(_pointers(hooks)) | {"count_ptr": "*i32"}
    if tiles.split > 1:
        parameters |= {"partial_ptr": "*fp32", "arrivals_ptr": "*i32"}
    constants = {"N": n, "K": k, "BLOCK_M": tiles.m, "BLOCK_N": tiles.n, "BLOCK_K": tiles.k}
    constants |= {"PIECE_M": PIECE_ROWS, "HALF_N": tiles.n // 2, "COL_TILES": ceil_div(n, tiles.n)}
    constants |= {"SPLIT": tiles.split, "PART_K": k // tiles.split, "STAGES": tiles.stages}
    constants |= {"X_BYTES": 2 * tiles.m * tiles.k, "WEIGHT_BYTES": weight_bytes}
    scope = Scope(("PIECE_M", "HALF_N"), "live", accumulator="half", gluon=True)
    values = template_values(hooks, tiles.n, tiles.k, scope)
    values |= {"tiles": tiles, "descriptors": list(descriptors), "constants": constants}
    return render("matmul/specialised", Signature(name_of("matmul", hooks), parameters, pdl), 4, **values)


def _block(dtype: str, rows: int, columns: int) -> str:
    """Returns the type of a descriptor whose blocks are swizzled as widely as their rows allow."""
    size = ITEM_BYTES[dtype]
    return descriptor_type(dtype, rows, columns, f"NVMMASharedLayout({min(columns * size, 128)}, {8 * size}, rank=2)")

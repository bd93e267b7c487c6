"""The schedule whose warps are specialised, so that copying, decoding and scaling run beside the tensor cores."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, partial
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
from soar.formats.base import WeightFormat
from soar.runtime.artifact.plan import Argument
from soar.runtime.graph import Node
from soar.runtime.graph.dtypes import ITEM_BYTES
from soar.targets import Target

PIECE_ROWS = 32  # that the store hooks take at a time
STEP_BYTES = 128  # of a row of x, which are swizzled together
MOST_GATHERED = 16384  # exceptions, at a time
SPLIT_COLUMNS = 1400  # adding up a tile's parts takes as long as multiplying this many
# Shared memory that it needs beside its ring: for barriers, and to share out an unsplit tile for its store hooks.
BARRIER_BYTES, TRANSPOSE_BYTES = 1 << 10, 16 << 10


@dataclass(frozen=True)
class RingTiles:
    m: int
    k: int
    stages: int  # of the ring
    split: int = 1  # programs that share the depth of a tile. With one, programs are persistent.
    n: int = 128
    norm_first: ClassVar[bool] = True

    def jobs(self, problem: MatmulProblem) -> int:
        return ceil_div(problem.rows, self.m) * ceil_div(problem.n, self.n) * self.split


class SpecialisedMatmul(MatmulSchedule[MatmulProblem, RingTiles]):
    name = "specialised_matmul"
    tiles_type = RingTiles

    def declines(self, problem: MatmulProblem, target: Target) -> str | None:
        is_few = "up to 32 rows, reading the weights takes longer than decoding them" if problem.rows <= 32 else None
        return obstacle(problem, target) or is_few

    def default(self, problem: MatmulProblem, target: Target) -> RingTiles | None:
        if problem.weight_format.is_decoded:
            return min(self.candidates(problem, target), key=partial(_decoding_cost, problem, target))
        tiles = min(self.candidates(problem, target), key=partial(_direct_cost, problem, target))
        return tiles if 2 * tiles.jobs(problem) > target.sms or tiles.split > 1 else None

    def candidates(self, problem: MatmulProblem, target: Target) -> Iterator[RingTiles]:
        for (m, n), split in product(shapes(problem), (1, 2, 4)):
            k = 64 if problem.weight_format.is_decoded and (m == 256 or problem.k % 128) else 128
            tiles = RingTiles(m, k, most_stages(problem, m, n, k, split, target), split, n)
            if split == 1 or (tiles.jobs(problem) <= target.sms and problem.k % (k * split) == 0):
                yield tiles

    def rounded_width(self, tiles: RingTiles, problem: MatmulProblem) -> int:
        return half_width(tiles, problem.weight_format)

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
            at_once = min(max(power_of_two(columns.width), 2048), MOST_GATHERED)
            calls.append(
                Call(_gather_source(hooks, tiles.k, at_once, target.pdl), ROWS, (x, starts, columns, gathered, count))
            )
            arguments.append(Descriptor(gathered, tiles.k))
        arguments += [*(operands[pointer.role] for pointer in _pointers(hooks)), count]
        jobs = sympy.ceiling(ROWS / tiles.m) * ceil_div(problem.n, tiles.n) * tiles.split
        if tiles.split > 1:  # a tile has two counters, and the plan gives each of its programs one
            arguments += [Scratch(jobs * tiles.m * tiles.n * 4), Argument("arrivals")]
        programs = jobs if tiles.split > 1 else at_most(jobs, target.sms)
        return [*calls, Call(source(hooks, tiles, target.pdl), programs, tuple(arguments), tiles.m)]


def _decoding_cost(problem: MatmulProblem, target: Target, tiles: RingTiles) -> int:
    """Estimates the time. On an H200, decoding a column takes as long as multiplying it by 64 rows."""
    columns = problem.k // tiles.split + (SPLIT_COLUMNS if tiles.split > 1 else 0)
    return ceil_div(tiles.jobs(problem), target.sms) * (tiles.m + 64) * columns


def _direct_cost(problem: MatmulProblem, target: Target, tiles: RingTiles) -> int:
    """Estimates the time. FP8 multiplies so fast that adding up parts costs more."""
    columns = problem.k // tiles.split + (SPLIT_COLUMNS * tiles.split * tiles.n // 128 if tiles.split > 1 else 0)
    return ceil_div(tiles.jobs(problem), target.sms) * (tiles.m + 3 * tiles.n // 2) * columns


def obstacle(problem: MatmulProblem, target: Target) -> str | None:
    """Returns the reason why the template cannot run a problem of any number of rows, if there is one."""
    weights, step = problem.weight_format, STEP_BYTES // problem.x_bytes
    reasons = {
        "the weights are dense": not weights.is_quantised,
        f"{target.name} has no warp groups": not target.wgmma or target.is_interpreted,
        "it decodes one scale a row": weights.is_decoded and weights.scale_block,
        "it takes an input of 8 or 16 bits": problem.x_bytes > 2 or problem.casts_x,
        "it adds in another order than the smaller buckets": problem.deterministic,
        f"it takes a multiple of {step} columns": problem.k % step,
        "a row of x would not fit shared memory": problem.k > 1 << 16,
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


def shapes(problem: MatmulProblem) -> list[tuple[int, int]]:
    """Returns each tile's rows of x and of the weights, the largest first. The first operand has 64 for each group."""
    return [(256, 128), (128, 128), (64, 128)] if problem.weight_format.is_decoded else [(128, 256), (128, 128)]


def most_stages(problem: MatmulProblem, m: int, n: int, k: int, split: int, target: Target) -> int:
    room = target.shared_bytes - BARRIER_BYTES - (TRANSPOSE_BYTES if split == 1 else 0)
    return min(room // int(k * (m * problem.x_bytes + n * problem.weight_bytes)), 8)


def half_width(tiles: RingTiles, weights: WeightFormat) -> int:
    """Returns the columns of a group's half of a tile."""
    return tiles.n // 2 if weights.is_decoded else tiles.n


def _pointers(hooks: Hooks) -> list[Pointer]:
    """Returns the operands that the matmul reads with no descriptor. Only the gather reads the exceptions' columns."""
    parts = [pointer for pointer in hooks.pointers[hooks.weight_parts][1:] if pointer.role != "columns"]
    return [*parts, *hooks.pointers[hooks.weight_parts.stop :]]


@cache
def _gather_source(hooks: Hooks, width: int, at_once: int, pdl: bool) -> Source:
    n, k = hooks.matrix
    values = pointer_type(hooks.dtype)
    parameters = {"x_ptr": values, "starts_ptr": "*i32", "columns_ptr": "*i32", "out_ptr": values, "count_ptr": "*i32"}
    warps = max(at_once // 512, 8)
    sizes = {"N": n, "K": k, "block": power_of_two(k), "width": width, "at_once": at_once}
    return render(
        "matmul/gather_exceptions", Signature("gather_exceptions", parameters, pdl), warps, hooks=hooks, **sizes
    )


@cache
def source(hooks: Hooks, tiles: RingTiles, pdl: bool) -> Source:
    """Returns the kernel. An indexed one gathers x, and takes a list of tiles in place of the ids."""
    weights, (x, stored, *_) = hooks.weight_format, hooks.pointers
    words = tiles.k // weights.word_columns  # of one plane, in a step
    descriptors = {"x_desc": _block(x.dtype, tiles.m, tiles.k), "weight_desc": _block(stored.dtype, tiles.n, words)}
    if weights.has_exceptions:
        descriptors["gathered_desc"] = descriptors["x_desc"]
    parameters = pointer_parameters(_pointers(hooks)) | {"count_ptr": "*i32"}
    if hooks.indexing:
        del descriptors["x_desc"]
        parameters = {name.replace("ids_ptr", "tiles_ptr"): kind for name, kind in parameters.items()}
    parameters = pointer_parameters([x] if hooks.indexing else []) | descriptors | parameters
    if tiles.split > 1:
        parameters |= {"partial_ptr": "*fp32", "arrivals_ptr": "*i32"}
    scope = Scope(("PIECE_M", "HALF_N"), "live", accumulator="half", gluon=True)
    values = template_values(hooks, tiles.n, tiles.k, scope, half_width(tiles, weights))
    values |= {"tiles": tiles, "descriptors": list(descriptors), "constants": _constants(hooks, tiles)}
    values |= {"x_bytes": ITEM_BYTES[x.dtype], "x_layout": _swizzled(x.dtype, tiles.k)}
    values["copied"] = [name for name in parameters if name in (*descriptors, "x_ptr", "starts_ptr", "tiles_ptr")]
    name = name_of("grouped_matmul" if hooks.indexing else "matmul", hooks)
    return render("matmul/specialised", Signature(name, parameters, pdl), 4, **values)


def _constants(hooks: Hooks, tiles: RingTiles) -> dict[str, int]:
    (n, k), weights, x_bytes = hooks.matrix, hooks.weight_format, ITEM_BYTES[hooks.pointers[0].dtype]
    assert weights.bits
    width = half_width(tiles, weights)
    constants = {"N": n, "K": k, "BLOCK_M": tiles.m, "BLOCK_N": tiles.n, "BLOCK_K": tiles.k}
    constants |= {"HALF_M": tiles.m * tiles.n // (2 * width), "HALF_N": width, "PIECE_M": PIECE_ROWS}
    constants |= {"COL_TILES": ceil_div(n, tiles.n), "SPLIT": tiles.split, "PART_K": k // tiles.split}
    constants |= {"STAGES": tiles.stages, "WEIGHT_BYTES": tiles.n * tiles.k * weights.bits // 8}
    return constants | ({"PICKS": hooks.indexing.picks} if hooks.indexing else {"X_BYTES": tiles.m * tiles.k * x_bytes})


def _block(dtype: str, rows: int, columns: int) -> str:
    return descriptor_type(dtype, rows, columns, _swizzled(dtype, columns))


def _swizzled(dtype: str, columns: int) -> str:
    """Returns the layout of a block in shared memory, which is swizzled as widely as its rows allow."""
    size = ITEM_BYTES[dtype]
    return f"NVMMASharedLayout({min(columns * size, STEP_BYTES)}, {8 * size}, rank=2)"

"""Emits the matmul whose warps are specialised, so that narrow weights are widened while the tensor cores work."""

from functools import cache

import sympy

from soar.codegen.fused_kernels import matmul_values, name_of
from soar.codegen.hooks import EXACT12_ROLES, Fused, Hooks
from soar.codegen.printer import Scope
from soar.codegen.source import (
    ROWS,
    Call,
    Descriptor,
    Scratch,
    Signature,
    Source,
    Value,
    at_most,
    count_of_rows,
    descriptor_type,
    pointer_type,
    render,
)
from soar.codegen.tiles import MatmulTiles, ceil_div, power_of_two
from soar.runtime.artifact.plan import Argument
from soar.runtime.graph import Node
from soar.runtime.graph.dtypes import ITEM_BYTES

PIECE_ROWS = 32  # that the store hooks take at a time
STARTS, COLUMNS = (1 + EXACT12_ROLES.index(role) for role in ("starts", "columns"))  # among a matmul's pointers


def matmul(fused: Fused, tiles: MatmulTiles, sms: int, pdl: bool) -> list[Call]:
    """For exact12, a launch before it gathers the columns of x that the exceptions multiply."""
    hooks, operands = fused.translation
    x, weights = operands[:2]
    assert isinstance(x, Node) and isinstance(weights, Node)
    assert tiles.n == 128 and tiles.halves and x.width % (tiles.k * tiles.split) == 0
    assert tiles.split == 1 or not tiles.persistent  # a split tile has two counters, and the plan gives a program one
    calls, count = [], count_of_rows(fused.nodes[0])
    arguments: list[Value] = [Descriptor(x, x.width), Descriptor(weights, weights.shape[1])]
    if hooks.exact12:
        starts, columns = operands[STARTS], operands[COLUMNS]
        assert isinstance(columns, Node)
        listed = Scratch(2 * ROWS * ceil_div(columns.width, tiles.k) * tiles.k)
        calls.append(Call(_gather_source(hooks, tiles.k, pdl), ROWS, (x, starts, columns, listed, count)))
        arguments.append(Descriptor(listed, tiles.k))
    arguments += [*(operands[i] for i in _pointed(hooks)), count]
    jobs = sympy.ceiling(ROWS / tiles.m) * ceil_div(hooks.matrix[0], tiles.n) * tiles.split
    if tiles.split > 1:
        arguments += [Scratch(jobs * tiles.m * tiles.n * 4), Argument("arrivals")]
    programs = at_most(jobs, sms) if tiles.persistent else jobs
    return [*calls, Call(_matmul_source(hooks, tiles, pdl), programs, tuple(arguments), tiles.m)]


def _pointed(hooks: Hooks) -> list[int]:
    """The operands that the matmul reads through a pointer."""
    return [i for i in range(2, len(hooks.pointers)) if not (hooks.exact12 and i == COLUMNS)]


@cache
def _gather_source(hooks: Hooks, width: int, pdl: bool) -> Source:
    (n, k), values = hooks.matrix, pointer_type(hooks.dtype)
    parameters = {"x_ptr": values, "starts_ptr": "*i32", "columns_ptr": "*i32", "out_ptr": values, "count_ptr": "*i32"}
    sizes = {"N": n, "K": k, "block": power_of_two(k), "width": width}
    return render("gather_listed", Signature("gather_listed", parameters, pdl), 8, hooks=hooks, **sizes)


@cache
def _matmul_source(hooks: Hooks, tiles: MatmulTiles, pdl: bool) -> Source:
    (n, k), stored = hooks.matrix, hooks.pointers[1].dtype
    planes, words = (3, tiles.k // 4) if hooks.exact12 else (1, tiles.k)
    descriptors = {"x_desc": _block(hooks.dtype, tiles.m, tiles.k), "weight_desc": _block(stored, tiles.n, words)}
    if hooks.exact12:
        descriptors["listed_desc"] = descriptors["x_desc"]
    pointers = [hooks.pointers[i] for i in _pointed(hooks)]
    parameters = descriptors | {str(pointer): pointer_type(pointer.dtype) for pointer in pointers}
    parameters |= {"count_ptr": "*i32"} | ({"partial_ptr": "*fp32", "arrivals_ptr": "*i32"} if tiles.split > 1 else {})
    constants = {"N": n, "K": k, "BLOCK_M": tiles.m, "BLOCK_N": tiles.n, "BLOCK_K": tiles.k}
    constants |= {"PIECE_M": PIECE_ROWS, "HALF_N": tiles.n // 2, "COL_TILES": ceil_div(n, tiles.n)}
    constants |= {"SPLIT": tiles.split, "PART_K": k // tiles.split, "STAGES": tiles.stages}
    constants |= {"X_BYTES": 2 * tiles.m * tiles.k, "WEIGHT_BYTES": planes * tiles.n * words * ITEM_BYTES[stored]}
    values = matmul_values(hooks, tiles, Scope(("PIECE_M", "HALF_N"), "live", gluon=True))
    values |= {"descriptors": list(descriptors), "constants": constants}
    return render("matmul_specialised", Signature(name_of("matmul", hooks), parameters, pdl), 4, **values)


def _block(dtype: str, rows: int, columns: int) -> str:
    """The type of a descriptor whose blocks are swizzled as widely as their rows allow."""
    size = ITEM_BYTES[dtype]
    return descriptor_type(dtype, rows, columns, f"NVMMASharedLayout({min(columns * size, 128)}, {8 * size}, rank=2)")

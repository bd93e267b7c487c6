"""The launch that adds up a row's picks, where the matmul before it cannot. It runs that matmul's store hooks."""

from dataclasses import replace
from functools import cache

import sympy

from soar.codegen.expr import Pointer, Section, Store
from soar.codegen.hooks import ACCUMULATOR, Hooks
from soar.codegen.kernels.describe import formulas, name_of, pointer_parameters
from soar.codegen.kernels.matmul.printing import print_sections
from soar.codegen.kernels.matmul.problem import Product
from soar.codegen.kernels.rowwise import RowTiles, choose_tiles
from soar.codegen.printer import Scope, strides
from soar.codegen.sizes import ceil_div, check_indexable
from soar.codegen.source import ROWS, Call, Scratch, Signature, Source, render
from soar.runtime.graph.dtypes import ITEM_BYTES
from soar.targets import Target


def apart(product: Product, rows: int, target: Target) -> tuple[Product, Call]:
    """Splits a summed matmul into one that stores each pick, and the launch that adds those up."""
    hooks, arguments, count = product
    assert hooks.indexing
    width, shares = hooks.indexing.picks * hooks.matrix[0], hooks.weight_parts.stop + 1
    check_indexable(rows, width)
    picks, pointer = Scratch(ROWS * width * ITEM_BYTES[hooks.dtype]), Pointer("picks", hooks.dtype)
    unsummed = replace(
        hooks,
        pointers=(*hooks.pointers[:shares], pointer),
        sections=(Section(range(width), (Store(ACCUMULATOR, pointer, width),)),),
        indexing=replace(hooks.indexing, is_summed=False),
    )
    summing = replace(hooks, pointers=(pointer, *hooks.pointers[shares:]), eps=None)
    source, programs = _source(summing, choose_tiles(rows, hooks.matrix[0], None, target), target.pdl)
    call = Call(source, programs, (picks, *arguments[shares:], count))
    return Product(unsummed, [*arguments[:shares], picks], count), call


@cache
def _source(hooks: Hooks, tiles: RowTiles, pdl: bool) -> tuple[Source, sympy.Expr]:
    signature = Signature(name_of("sum_picks", hooks), pointer_parameters(hooks.pointers) | {"count_ptr": "*i32"}, pdl)
    col_tiles = ceil_div(hooks.matrix[0], tiles.n)
    values = {"hooks": hooks, "tiles": tiles, "col_tiles": col_tiles, "strides": strides(hooks.sections)}
    values["sections"] = print_sections(hooks, tiles.n, Scope(("BLOCK_M", "BLOCK_N"), "live"))
    source = render("indexed/sum_picks", signature, tiles.warps, formulas=formulas(hooks)[1:], **values)
    return source, sympy.ceiling(ROWS / tiles.m) * col_tiles

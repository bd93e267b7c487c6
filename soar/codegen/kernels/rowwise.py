"""The row kernel: pointwise arithmetic, norms and reductions, with no matmul to fuse into."""

from dataclasses import replace
from functools import cache
from typing import NamedTuple

import sympy

from soar.codegen.expr import Reduce, RoundedStore, Section
from soar.codegen.hooks import Fused, Hooks
from soar.codegen.kernels.describe import PrintedSection, between, formulas, name_of, pointer_parameters, uses_pairs
from soar.codegen.printer import Scope, print_stores, strides
from soar.codegen.sizes import ceil_div, power_of_two
from soar.codegen.source import ROWS, Call, Signature, Source, count_of_rows, render
from soar.passes.analysis.fusion import group_sizes
from soar.targets import Target


class RowTiles(NamedTuple):
    m: int
    n: int
    warps: int


def choose_tiles(rows: int, width: int, group: int | None, target: Target) -> RowTiles:
    """A tile holds a whole `group`, if the kernel reduces over one."""
    n = power_of_two(max(group or min(width, 1024), 2))
    if target.is_interpreted:
        return RowTiles(min(power_of_two(rows), max(1, 65536 // n)), n, 4)
    m = max(1, 1024 // n) if rows > 32 or target.deterministic else 1
    # With more values for each thread, more rows fit an SM at once. A sum's order depends on the warps.
    warp_values = 512 if rows > 512 and not target.deterministic else 256
    return RowTiles(m, n, min(max(m * n // warp_values, 1), 16))


def emit(fused: Fused, rows: int, target: Target, releases_first: bool = False) -> Call:
    """Returns the launch. If it `releases_first`, the next may start even before the one ahead has ended."""
    hooks, operands = fused.translation
    width = max(len(section.columns) for section in hooks.sections)
    group = max(group_sizes(fused.nodes), default=None)
    source, programs = _source(
        hooks, choose_tiles(rows, width, group, target), target.pdl, target.pdl and releases_first
    )
    return Call(source, programs, (*operands, count_of_rows(fused.nodes[0])))


@cache
def _source(hooks: Hooks, tiles: RowTiles, pdl: bool, releases_first: bool) -> tuple[Source, sympy.Expr]:
    counts = [ceil_div(len(section.columns), section.group or tiles.n) for section in hooks.sections]
    sections = [_section(section, sum(counts[:i]), sum(counts), tiles) for i, section in enumerate(hooks.sections)]
    signature = Signature(name_of("rows", hooks), pointer_parameters(hooks.pointers) | {"count_ptr": "*i32"}, pdl)
    values = {"hooks": hooks, "tiles": tiles, "sections": sections, "col_tiles": sum(counts)}
    values["strides"] = strides(hooks.sections)
    source = render(
        "rowwise", signature, tiles.warps, formulas=formulas(hooks), releases_first=releases_first, **values
    )
    return source, sympy.ceiling(ROWS / tiles.m) * sum(counts)


def _section(section: Section, first_tile: int, all_tiles: int, tiles: RowTiles) -> PrintedSection:
    width, step = len(section.columns), section.group or tiles.n
    masks: tuple[str | None, str | None] = None, None
    if step < tiles.n:
        masks = f"lane < {step}", f"tl.arange(0, BLOCK_N // 2)[None, :] < {step // 2}"
    elif width % step:
        masks = f"col < {width}", f"pair < {width // 2}"
    scope = Scope(("BLOCK_M", "BLOCK_N"), "live", "col", *masks)
    if isinstance(store := section.stores[0], RoundedStore):
        scope = replace(scope, first_block=f"tile * {step // store.block}", blocks=step // store.block)
    stores = print_stores(section, scope)
    lines = [f"tile = col_tile - {first_tile}" if first_tile else "tile = col_tile"]
    if not isinstance(section.stores[0].value, Reduce) or any("col" in line for line in stores):
        lines.append(f"col = tile * {step} + lane")
    if uses_pairs(section):
        lines.append(f"pair = tile * {step // 2} + tl.arange(0, BLOCK_N // 2)[None, :]")
    guard = between("col_tile", first_tile, first_tile + ceil_div(width, step), all_tiles)
    return PrintedSection(guard, lines + stores)

"""The schedule for any number of rows, on the tensor cores. Its tiles choose among three shapes of loop."""

from collections.abc import Iterable
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import sympy

from soar.codegen.hooks import Hooks
from soar.codegen.kernels.describe import name_of, pointer_parameters
from soar.codegen.kernels.matmul.matvec import Matvec
from soar.codegen.kernels.matmul.printing import print_sections, template_values
from soar.codegen.kernels.matmul.problem import MatmulProblem, MatmulSchedule, Product
from soar.codegen.kernels.matmul.tile_rules import BlockTiles, by_rule, fit, worth_timing
from soar.codegen.printer import Scope
from soar.codegen.sizes import ceil_div, power_of_two
from soar.codegen.source import ROWS, Call, Descriptor, Scratch, Signature, Source, at_most, descriptor_type, render
from soar.runtime.artifact.plan import Argument
from soar.targets import Target


class TiledMatmul(MatmulSchedule[MatmulProblem, BlockTiles]):
    name = "tiled_matmul"
    tiles_type = BlockTiles

    def declines(self, problem: MatmulProblem, target: Target) -> str | None:
        return None if Matvec().declines(problem, target) else "one row would waste the tensor cores"

    def default(self, problem: MatmulProblem, target: Target) -> BlockTiles:
        if target.is_interpreted:
            m = 64 if problem.deterministic else min(power_of_two(max(problem.rows, 16)), 256)
            n, k = (min(power_of_two(size), 1024) for size in (problem.n, problem.k))
            return fit(BlockTiles(m, n, k), problem, target)
        if not problem.deterministic:
            return by_rule(problem, target)
        usual = replace(problem, rows=max(problem.rows, 4), deterministic=False)
        tuned = target.tiles.get(usual.key)
        return fit(tuned if isinstance(tuned, BlockTiles) else by_rule(usual, target), problem, target)

    def candidates(self, problem: MatmulProblem, target: Target) -> Iterable[BlockTiles]:
        """Returns no tiles for float32: it gets no tensor cores, and nobody serves it for speed."""
        return () if problem.dtype == "float32" else worth_timing(problem, target)

    def rounded_width(self, tiles: BlockTiles, problem: MatmulProblem) -> int:
        return tiles.stored_width

    def emit_product(self, product: Product, problem: MatmulProblem, tiles: BlockTiles, target: Target) -> list[Call]:
        hooks, arguments, count = product
        many_row_tiles = problem.rows > tiles.m
        if tiles.tma and hooks.casts_x:
            # As the first operand, x would be cast in registers that the step before may still be reading.
            tiles = replace(tiles, m=power_of_two(tiles.m), flipped=True, tma=False, persistent=False, stages=2)
        descriptors, first_pointer = _descriptors(hooks, tiles)
        described = (Descriptor.of(arguments[each.pointer], each.columns) for each in descriptors.values())
        arguments = [*described, *arguments[first_pointer:], count]
        programs = _programs(tiles, problem.n, target.sms)
        if tiles.split > 1:
            arguments += [Scratch(programs * tiles.m * tiles.n * 4), Argument("arrivals")]
        return [Call(_source(hooks, tiles, many_row_tiles, target.pdl), programs, tuple(arguments), tiles.m)]


class _Described(NamedTuple):
    """A matrix that the kernel reads through TMA."""

    pointer: int  # its place among the hooks'
    columns: int
    block: tuple[int, int]


def _descriptors(hooks: Hooks, tiles: BlockTiles) -> tuple[dict[str, _Described], int]:
    """Returns the TMA descriptors by name, and the first pointer that is still needed."""
    if not tiles.tma:
        return {}, 0
    n, k = hooks.matrix
    descriptors = {"x_desc": _Described(0, k, (tiles.m - tiles.tail, tiles.k))}
    weights = hooks.weight_format
    if weights.planes > 1:  # a step has few words of each plane, and exceptions gather from x
        return descriptors, 0
    if weights.is_column_major:
        descriptors["weight_desc"] = _Described(1, n, (tiles.k, tiles.n))
    else:
        descriptors["weight_desc"] = _Described(
            1, k // weights.word_columns, (tiles.n, tiles.k // weights.word_columns)
        )
    if tiles.tail:
        descriptors["tail_desc"] = _Described(0, k, (tiles.tail, tiles.k))
    return descriptors, 2


@cache
def _programs(tiles: BlockTiles, n: int, sms: int) -> sympy.Expr:
    jobs = sympy.ceiling(ROWS / tiles.m) * ceil_div(n, tiles.n) * tiles.split
    return at_most(jobs, sms) if tiles.persistent else jobs


@cache
def _source(hooks: Hooks, tiles: BlockTiles, many_row_tiles: bool, pdl: bool) -> Source:
    descriptors, first_pointer = _descriptors(hooks, tiles)
    parameters = {
        name: descriptor_type(hooks.pointers[each.pointer].dtype, *each.block) for name, each in descriptors.items()
    }
    parameters |= pointer_parameters(hooks.pointers[first_pointer:]) | {"count_ptr": "*i32"}
    if tiles.split > 1:
        parameters |= {"partial_ptr": "*fp32", "arrivals_ptr": "*i32"}
    scope = Scope(("BLOCK_M", "BLOCK_N"), "live")
    if tiles.halves:
        scope = Scope(("BLOCK_M", "HALF_N"), "live", accumulator="half")
    values = template_values(hooks, tiles.n, tiles.k * tiles.split, scope, tiles.stored_width)
    values |= {"tiles": tiles, "many_row_tiles": many_row_tiles, "streams_weights": not many_row_tiles}
    values["sizes"] = _sizes(hooks, tiles, many_row_tiles)
    if tiles.tail:
        assert tiles.flipped and tiles.tma and not (tiles.persistent or tiles.halves) and hooks.eps is None
        values["tail_sections"] = print_sections(hooks, tiles.n, Scope(("TAIL_M", "BLOCK_N"), "live", prefix="tail_"))
    loop = "persistent" if tiles.persistent else "split_k" if tiles.split > 1 else "tiled"
    signature = Signature(name_of("matmul", hooks), parameters, pdl)
    return render(f"matmul/{loop}", signature, tiles.warps, tiles.stages, **values)


def _sizes(hooks: Hooks, tiles: BlockTiles, many_row_tiles: bool) -> dict[str, int]:
    """Returns the constants that the kernel reads."""
    n, k = hooks.matrix
    sizes = {"K": k, "BLOCK_M": tiles.m - tiles.tail, "BLOCK_N": tiles.n, "BLOCK_K": tiles.k}
    if tiles.tail:
        sizes["TAIL_M"] = tiles.tail
    if tiles.tail and (many_row_tiles or tiles.split > 1):
        sizes["TILE_M"] = tiles.m
    if many_row_tiles:
        sizes["COL_TILES"] = ceil_div(n, tiles.n)
    return sizes

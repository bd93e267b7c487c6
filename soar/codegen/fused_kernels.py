"""Emits matmul and row kernels: a template for the loops, with hooks printed from the expression IR."""

import math
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import sympy

from soar.codegen.expr import CacheStore, Load, Pointer, Reduce, Section, Weave, walk
from soar.codegen.expr import Call as Function
from soar.codegen.hooks import EXACT12_ROLES, Fused, Hooks
from soar.codegen.printer import Printer, Scope, formula, print_stores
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
from soar.codegen.tiles import MatmulTiles, RowTiles, ceil_div, power_of_two
from soar.runtime.artifact.plan import Argument

ARITHMETIC = ("add", "sub", "mul", "div", "neg", "square", "rsqrt")


class Printed(NamedTuple):
    guard: str  # the condition under which a program has a part in this section
    lines: list[str]


def rowwise(fused: Fused, tiles: RowTiles, pdl: bool) -> Call:
    hooks, operands = fused.translation
    source, programs = _rowwise_source(hooks, tiles, pdl)
    return Call(source, programs, (*operands, _count(fused)))


def unpack_rows(fused: Fused, pdl: bool) -> Call:
    (lookup,) = fused.nodes
    table, index = lookup.inputs
    pointers = tuple(Pointer(role, part.dtype) for role, part in zip(EXACT12_ROLES, table.inputs, strict=True))
    source = _widen_source(Hooks(pointers, (), fused.origin, table.shape, dtype=lookup.dtype, exact12=True), True, pdl)
    return Call(source, ROWS, (*table.inputs, lookup, index, _count(fused)))


def widened_matmul(fused: Fused, tiles: MatmulTiles, many_row_tiles: bool, sms: int, pdl: bool) -> list[Call]:
    """One launch widens all the weights into scratch memory, and the next is the matmul of 16-bit weights."""
    hooks, operands = fused.translation
    pointers, arguments, stored = list(hooks.pointers), list[Value](operands), hooks.weight_parts
    scratch = Scratch(sympy.Integer(2 * math.prod(hooks.matrix)))
    source = _widen_source(replace(hooks, pointers=hooks.pointers[stored]), False, pdl)
    widen = Call(source, sympy.Integer(hooks.matrix[0]), (*arguments[stored], scratch))
    pointers[stored], arguments[stored] = [Pointer("weight", hooks.dtype)], [scratch]
    plain = replace(hooks, pointers=tuple(pointers), scales=0, exact12=False)
    return [widen, _matmul(plain, arguments, _count(fused), tiles, many_row_tiles, sms, pdl)]


def matmul(fused: Fused, tiles: MatmulTiles, many_row_tiles: bool, sms: int, pdl: bool) -> Call:
    hooks, operands = fused.translation
    return _matmul(hooks, list(operands), _count(fused), tiles, many_row_tiles, sms, pdl)


def _matmul(
    hooks: Hooks, arguments: list[Value], count: Argument, tiles: MatmulTiles, many_row_tiles: bool, sms: int, pdl: bool
) -> Call:
    if tiles.m == 1:
        source, programs = _matvec_source(hooks, tiles, pdl)
        return Call(source, programs, tuple(arguments))
    if tiles.tma and hooks.pointers[0].dtype != hooks.dtype:
        # As the first operand, x would be cast in registers that the step before may still be reading.
        tiles = replace(tiles, m=power_of_two(tiles.m), flipped=True, tma=False, persistent=False, stages=2)
    source, programs = _matmul_source(hooks, tiles, many_row_tiles, sms, pdl)
    if tiles.tma and hooks.exact12:
        arguments.insert(0, Descriptor(arguments[0], hooks.matrix[1]))  # type: ignore[arg-type]
    elif tiles.tma:
        x, weights = (Descriptor(node, hooks.matrix[1]) for node in arguments[:2])  # type: ignore[arg-type]
        arguments[:2] = [x, weights, x] if tiles.tail else [x, weights]
    arguments.append(count)
    if tiles.split > 1:
        arguments += [Scratch(programs * tiles.m * tiles.n * 4), Argument("arrivals")]
    return Call(source, programs, tuple(arguments), tiles.m)


def _count(fused: Fused) -> Argument:
    return count_of_rows(fused.nodes[0])


@cache
def _widen_source(hooks: Hooks, indexed: bool, pdl: bool) -> Source:
    parameters = _parameters(hooks) | {"out_ptr": pointer_type(hooks.dtype)}
    parameters |= {"index_ptr": "*i32", "count_ptr": "*i32"} if indexed else {}
    block, signature = power_of_two(hooks.matrix[1]), Signature("unpack_rows" if indexed else "widen", parameters, pdl)
    values = {"hooks": hooks, "K": hooks.matrix[1], "block": block, "indexed": indexed}
    return render("widen", signature, min(ceil_div(block, 1024), 16), **values)


@cache
def _rowwise_source(hooks: Hooks, tiles: RowTiles, pdl: bool) -> tuple[Source, sympy.Expr]:
    counts = [ceil_div(len(section.columns), section.group or tiles.n) for section in hooks.sections]
    sections = [_row_section(section, sum(counts[:i]), sum(counts), tiles) for i, section in enumerate(hooks.sections)]
    signature = Signature(name_of("rows", hooks), _parameters(hooks) | {"count_ptr": "*i32"}, pdl)
    values = {"hooks": hooks, "tiles": tiles, "sections": sections, "col_tiles": sum(counts)}
    source = render("rowwise", signature, tiles.warps, formulas=_formulas(hooks), **values)
    return source, sympy.ceiling(ROWS / tiles.m) * sum(counts)


def _row_section(section: Section, first_tile: int, all_tiles: int, tiles: RowTiles) -> Printed:
    width, step = len(section.columns), section.group or tiles.n
    masks: tuple[str | None, str | None] = None, None
    if step < tiles.n:
        masks = f"lane < {step}", f"tl.arange(0, BLOCK_N // 2)[None, :] < {step // 2}"
    elif width % step:
        masks = f"col < {width}", f"pair < {width // 2}"
    stores = print_stores(section, Scope(("BLOCK_M", "BLOCK_N"), "live", "col", *masks))
    lines = [f"tile = col_tile - {first_tile}" if first_tile else "tile = col_tile"]
    if not isinstance(section.stores[0].value, Reduce) or any("col" in line for line in stores):
        lines.append(f"col = tile * {step} + lane")
    if _uses_pairs(section):
        lines.append(f"pair = tile * {step // 2} + tl.arange(0, BLOCK_N // 2)[None, :]")
    return Printed(_between("col_tile", first_tile, first_tile + ceil_div(width, step), all_tiles), lines + stores)


@cache
def _matvec_source(hooks: Hooks, tiles: MatmulTiles, pdl: bool) -> tuple[Source, sympy.Expr]:
    signature = Signature(name_of("matvec", hooks), _parameters(hooks), pdl)
    values = matmul_values(hooks, tiles, Scope(("1", "BLOCK_N"), None))
    return render("matvec", signature, tiles.warps, **values), sympy.Integer(ceil_div(hooks.matrix[0], tiles.n))


@cache
def _matmul_source(
    hooks: Hooks, tiles: MatmulTiles, many_row_tiles: bool, sms: int, pdl: bool
) -> tuple[Source, sympy.Expr]:
    n, dtype = hooks.matrix[0], hooks.dtype
    parameters = _parameters(hooks) | {"count_ptr": "*i32"}
    if tiles.tma and hooks.exact12:  # a step has few words of each plane, and exceptions gather from x
        parameters = {"x_desc": descriptor_type(dtype, tiles.m, tiles.k)} | parameters
    elif tiles.tma:
        descriptors = {
            "x_desc": descriptor_type(dtype, tiles.m - tiles.tail, tiles.k),
            "weight_desc": descriptor_type(hooks.pointers[1].dtype, tiles.n, tiles.k),
        }
        if tiles.tail:
            descriptors["tail_desc"] = descriptor_type(dtype, tiles.tail, tiles.k)
        parameters = descriptors | dict(list(parameters.items())[2:])
    if tiles.split > 1:
        parameters |= {"partial_ptr": "*fp32", "arrivals_ptr": "*i32"}
    values = matmul_values(hooks, tiles, Scope(("BLOCK_M", "HALF_N" if tiles.halves else "BLOCK_N"), "live"))
    values |= {"dtype": dtype, "many_row_tiles": many_row_tiles, "col_tiles": ceil_div(n, tiles.n)}
    if tiles.tail:
        assert tiles.flipped and tiles.tma and not (tiles.persistent or tiles.halves) and hooks.eps is None
        values["tail_sections"] = _matmul_sections(hooks, tiles, Scope(("TAIL_M", "BLOCK_N"), "live", prefix="tail_"))
    source = render("matmul", Signature(name_of("matmul", hooks), parameters, pdl), tiles.warps, tiles.stages, **values)
    programs = sympy.ceiling(ROWS / tiles.m) * ceil_div(n, tiles.n) * tiles.split
    return source, at_most(programs, sms) if tiles.persistent else programs


def matmul_values(hooks: Hooks, tiles: MatmulTiles, scope: Scope) -> dict[str, object]:
    n, k = hooks.matrix
    return _load_hook(hooks, Scope(scope.shape, None, "k", "k < K" if k % (tiles.k * tiles.split) else None)) | {
        "hooks": hooks,
        "tiles": tiles,
        "N": n,
        "K": k,
        "listed": _load_hook(hooks, Scope(scope.shape, None, "listed_k", prefix="listed_")),
        "sections": _matmul_sections(hooks, tiles, scope),
        "formulas": _formulas(hooks),
    }


def _load_hook(hooks: Hooks, scope: Scope) -> dict[str, object]:
    loader = Printer(scope, [hooks.load])
    loaded = loader.text(hooks.load)
    return {"load_lines": loader.lines, "loaded": loaded if loaded.isidentifier() else f"({loaded})"}


def _matmul_sections(hooks: Hooks, tiles: MatmulTiles, scope: Scope) -> list[Printed]:
    """Triton forgets what an `if` defines, but would compare it with an earlier variable of the same name."""
    sections = [_matmul_section(section, hooks.matrix[0], tiles, scope) for section in hooks.sections]
    return sorted(sections, key=lambda section: not section.guard)


def _matmul_section(section: Section, n: int, tiles: MatmulTiles, scope: Scope) -> Printed:
    start, stop = section.columns.start, section.columns.stop
    width, first = (tiles.n // 2, "half_col") if tiles.halves else (tiles.n, "first_col")
    masks = [
        " & ".join(
            [f"({lane} >= 0)"] * (start % width > 0) + [f"({lane} < {(stop - start) // step})"] * (stop % width > 0)
        )
        for lane, step in (("col", 1), ("pair", 2))
    ]
    origin = f"{first} - {start}" if start else first
    lines = []
    if section.columns.step == 1:
        lines += [f"col = {origin} + {scope.lanes(paired=False)}"] + [f"inside = {masks[0]}"] * bool(masks[0])
    if _uses_pairs(section):
        lines += [f"pair = {f'({origin})' if start else origin} // 2 + {scope.lanes(paired=True)}"]
        lines += [f"pair_inside = {masks[1]}"] * bool(masks[1])
    scope = replace(scope, inside=masks[0] and "inside", pair_inside=masks[1] and "pair_inside")
    scope = replace(scope, accumulator="half" if tiles.halves else "acc")
    guard = _between(first, start // width * width, stop, ceil_div(n, tiles.n) * tiles.n - width + 1)
    return Printed(guard, lines + print_stores(section, scope))


def _between(name: str, start: int, stop: int, end: int) -> str:
    """Whether start <= name < stop, for a name that is known to lie in [0, end)."""
    tests = [f"{name} >= {start}"] * (start > 0) + [f"{name} < {stop}"] * (stop < end)
    return " & ".join(f"({test})" for test in tests) if len(tests) > 1 else "".join(tests)


def _uses_pairs(section: Section) -> bool:
    loads = [expr for store in section.stores for expr in walk(store.value) if isinstance(expr, Load)]
    return section.columns.step == 2 or any(load.paired for load in loads)


def _parameters(hooks: Hooks) -> dict[str, str]:
    return {str(pointer): pointer_type(pointer.dtype) for pointer in hooks.pointers}


def name_of(template: str, hooks: Hooks) -> str:
    """Says what the kernel does, in order, as in norm_matvec_rotary_cache."""
    words = ["norm"] * (hooks.eps is not None) + [template]
    stores = [store for section in hooks.sections for store in section.stores]
    for expr in walk(*(store.value for store in stores)):
        if isinstance(expr, Load) and (expr.row_index or expr.name.startswith(("bias", "residual"))):
            words.append("lookup" if expr.row_index else expr.name.partition("_")[0])
        elif isinstance(expr, Function) and (expr.name == "normed" or expr.function not in ARITHMETIC):
            words.append("norm" if expr.name else expr.function)
        elif isinstance(expr, Weave):
            words.append("rotary")
    words += ["cache" for store in stores if isinstance(store, CacheStore)]
    return "_".join(dict.fromkeys(words))


def _formulas(hooks: Hooks) -> list[str]:
    lines = []
    if hooks.matrix:
        weight = "(weight * weight_scale)" if hooks.scales else "weight"
        lines.append(f"acc = {formula(hooks.load, {'x': 'x' if hooks.eps is None else 'norm(x)'})} @ {weight}.T")
    for section in hooks.sections:
        whole = not hooks.matrix or section.columns.stop - section.columns.start == hooks.matrix[0]
        acc = "acc" if whole else f"acc[{section.columns.start}:{section.columns.stop}]"
        for store in section.stores:
            name = ("keys", "values")[store.part] + "[slots]" if isinstance(store, CacheStore) else store.pointer.role
            lines.append(f"{name} = {formula(store.value, {'acc': acc})}")
    return lines

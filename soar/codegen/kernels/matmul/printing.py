"""Prints a matmul's load and store hooks, for the tile of any of its templates."""

from dataclasses import replace

from soar.codegen.expr import Load, Section, walk
from soar.codegen.hooks import Hooks
from soar.codegen.kernels.describe import PrintedSection, between, formulas, uses_pairs
from soar.codegen.printer import Printer, Scope, print_stores, strides
from soar.codegen.sizes import ceil_div


def template_values(hooks: Hooks, block_n: int, k_step: int, scope: Scope, width: int = 0) -> dict[str, object]:
    """Returns what every matmul template and the macros of its format read.

    A tile's loop takes `k_step` columns. Its store hooks take `width` at a time, if not all.
    """
    n, k = hooks.matrix
    ragged = k % k_step > 0
    return _load_hook(hooks, Scope(scope.shape, None, "k", "k < K" if ragged else None)) | {
        "hooks": hooks,
        "format": hooks.weight_format,
        "dtype": hooks.dtype,
        "N": n,
        "K": k,
        "col_tiles": ceil_div(n, block_n),
        "stored_rows": n * (hooks.indexing.experts if hooks.indexing else 1),
        "ragged": ragged,
        "at_exceptions": _load_hook(hooks, Scope(scope.shape, None, "exception_k", prefix="exception_")),
        "sections": print_sections(hooks, block_n, scope, width),
        "strides": strides(hooks.sections),
        "formulas": formulas(hooks),
    }


def _load_hook(hooks: Hooks, scope: Scope) -> dict[str, object]:
    loader = Printer(scope, [hooks.load])
    loaded = loader.text(hooks.load)
    names = [line.partition(" = ")[0] for line in loader.lines]
    return {
        "load_lines": loader.lines,
        "load_names": names,
        "loaded": loaded if loaded.isidentifier() else f"({loaded})",
    }


def print_sections(hooks: Hooks, block_n: int, scope: Scope, width: int = 0) -> list[PrintedSection]:
    """Prints the stores, guarded ones first: Triton compares what an `if` defines with any earlier variable."""
    sections = [_section(section, hooks, block_n, width or block_n, scope) for section in hooks.sections]
    return sorted(sections, key=lambda section: not section.guard)


def _section(section: Section, hooks: Hooks, block_n: int, width: int, scope: Scope) -> PrintedSection:
    """In an indexed matmul, `first_col` is a row of the stacked weights, and `first_out` the same within one matrix.

    Where several picks lie side by side, a section covers the whole of each, and each row of the tile has its `pick`.
    """
    n, by_pick = hooks.matrix[0], bool(hooks.indexing and hooks.indexing.picks > 1 and not hooks.indexing.is_summed)
    start, stop = (0, n) if by_pick else (section.columns.start, section.columns.stop)
    first = "first_out" if hooks.indexing else "half_col" if scope.accumulator == "half" else "first_col"
    origin = f"{first} - {start}" if start else first
    values = walk(*(store.value for store in section.stores))
    reads_own_expert = any(isinstance(each, Load) and each.is_own_expert for each in values)
    lines, masks = [], {}
    for lane, mask, step, is_used in (
        ("col", "inside", 1, section.columns.step == 1),
        ("pair", "pair_inside", 2, uses_pairs(section)),
    ):
        bounds = {f"({lane} >= 0)": start % width, f"({lane} < {(stop - start) // step})": stop % width}
        tests = " & ".join(test for test, cuts_a_tile in bounds.items() if cuts_a_tile)
        masks[mask] = mask if tests else None
        if is_used:
            first_lane = origin if step == 1 else f"({origin}) // 2" if start else f"{origin} // 2"
            lines.append(f"{lane} = {first_lane} + {scope.lanes(paired=step == 2)}")
        if is_used and tests:
            lines.append(f"{mask} = {tests}")
        if is_used and by_pick:
            pick = "pair_pick" if scope.gluon and step == 2 else "pick"
            lines += [f"own_{lane} = {lane}"] * reads_own_expert + [f"{lane} += {pick} * {n // step}"]
    block = f"({origin}) // {width}"  # a tile that rounds to FP8 is one block
    if by_pick:
        block += f" + {'pair_pick' if scope.gluon and section.columns.step == 2 else 'pick'} * {n // width}"
    scope = replace(scope, inside=masks["inside"], pair_inside=masks["pair_inside"], first_block=block)
    guard = between(first, start // width * width, stop, ceil_div(n, block_n) * block_n - width + 1)
    return PrintedSection(guard, lines + print_stores(section, scope))

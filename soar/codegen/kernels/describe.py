"""What row kernels and matmuls both derive from their hooks: a name, a header, parameters and guards."""

from collections.abc import Iterable
from typing import NamedTuple

from soar.codegen.expr import Apply, CacheStore, Interleave, Load, Pointer, RoundedStore, Section, walk
from soar.codegen.hooks import Hooks
from soar.codegen.printer import formula
from soar.codegen.source import pointer_type

ARITHMETIC = ("add", "sub", "mul", "div", "neg", "square", "rsqrt")  # too plain to appear in a kernel's name


class PrintedSection(NamedTuple):
    guard: str  # the condition under which a program has a part in this section
    lines: list[str]


def name_of(template: str, hooks: Hooks) -> str:
    """Returns a name that says what the kernel does, in order, as in norm_matvec_rotary_cache."""
    words = [template] if hooks.eps is None else ["norm", template]
    stores = [store for section in hooks.sections for store in section.stores]
    for expr in walk(*(store.value for store in stores)):
        if isinstance(expr, Load) and (expr.row_index or expr.name.startswith(("bias", "residual"))):
            words.append("lookup" if expr.row_index else expr.name.partition("_")[0])
        elif isinstance(expr, Apply) and (expr.name == "normed" or expr.function not in ARITHMETIC):
            words.append("norm" if expr.name else expr.function)
        elif isinstance(expr, Interleave):
            words.append("rotary")
    words += ["cache" for store in stores if isinstance(store, CacheStore)]
    words += ["fp8" for store in stores if isinstance(store, RoundedStore)]
    return "_".join(dict.fromkeys(words))


def formulas(hooks: Hooks) -> list[str]:
    """Returns what the kernel computes, as mathematics for its docstring."""
    lines = []
    if hooks.matrix:
        weight = f"{hooks.weight_format.name}(weight)" if hooks.weight_format.is_quantised else "weight"
        x = formula(hooks.load, {"x": "x" if hooks.eps is None else "norm(x)"})
        x = "fp8(x)" if hooks.weight_format.has_fp8_input else x
        product = f"{x} @ {weight}{'[ids]' if hooks.indexing else ''}.T"
        lines.append(
            f"acc = sum(shares * {product})" if hooks.indexing and hooks.indexing.is_summed else f"acc = {product}"
        )
    for section in hooks.sections:
        whole = not hooks.matrix or section.columns.stop - section.columns.start >= hooks.matrix[0]
        acc = "acc" if whole else f"acc[{section.columns.start}:{section.columns.stop}]"
        for store in section.stores:
            name = ("keys", "values")[store.part] + "[slots]" if isinstance(store, CacheStore) else store.pointer.role
            value = formula(store.value, {"acc": acc})
            is_rounded = isinstance(store, RoundedStore)
            lines.append(f"{name}, scales = to_fp8({value})" if is_rounded else f"{name} = {value}")
    return lines


def pointer_parameters(pointers: Iterable[Pointer]) -> dict[str, str]:
    return {str(pointer): pointer_type(pointer.dtype) for pointer in pointers}


def between(name: str, start: int, stop: int, end: int) -> str:
    """Returns the test for start <= name < stop, for a name that is known to lie in [0, end)."""
    tests = {f"{name} >= {start}": start > 0, f"{name} < {stop}": stop < end}
    needed = [test for test, can_fail in tests.items() if can_fail]
    return " & ".join(f"({test})" for test in needed) if len(needed) > 1 else "".join(needed)


def uses_pairs(section: Section) -> bool:
    """Whether the section loads or stores one column for each pair of the tile's."""
    loads = [expr for store in section.stores for expr in walk(store.value) if isinstance(expr, Load)]
    return section.columns.step == 2 or any(load.paired for load in loads)

"""The kernel that dequantises rows of a matrix into memory: those that a lookup names, or all before a matmul."""

from functools import cache

import sympy

from soar import ops
from soar.codegen.hooks import Fused
from soar.codegen.sizes import ceil_div, power_of_two
from soar.codegen.source import ROWS, Call, Scratch, Signature, Source, count_of_rows, pointer_type, render
from soar.formats.base import WeightFormat
from soar.runtime.graph import Node
from soar.targets import Target


def emit_lookup(fused: Fused, target: Target) -> Call:
    (lookup,) = fused.nodes
    table, index = lookup.inputs
    source = _source_for(table, lookup.dtype, fused.origin, True, target)
    return Call(source, ROWS, (*table.inputs, lookup, index, count_of_rows(lookup)))


def emit_whole(matrix: Node, origin: tuple[str, ...], target: Target) -> tuple[Call, Scratch]:
    """Returns the launch, and the memory in which it leaves the dense matrix."""
    dense = Scratch(sympy.Integer(matrix.nbytes))
    source = _source_for(matrix, matrix.dtype, origin, False, target)
    return Call(source, sympy.Integer(matrix.width), (*matrix.inputs, dense)), dense


def _source_for(matrix: Node, dtype: str, origin: tuple[str, ...], indexed: bool, target: Target) -> Source:
    weight_format, (first, *others) = ops.weight_format(matrix).on_card(target.fp8), matrix.inputs
    dtypes = (weight_format.loaded_dtype or first.dtype, *(part.dtype for part in others), dtype)
    return _source(weight_format, dtypes, matrix.shape[1], origin, indexed, target.pdl)


@cache
def _source(
    weight_format: WeightFormat, dtypes: tuple[str, ...], k: int, origin: tuple[str, ...], indexed: bool, pdl: bool
) -> Source:
    """Returns the kernel. `dtypes` are those of the parts, and then the result's."""
    roles = (*weight_format.roles, "out")
    parameters = {f"{role}_ptr": pointer_type(dtype) for role, dtype in zip(roles, dtypes, strict=True)}
    if indexed:
        parameters |= {"index_ptr": "*i32", "count_ptr": "*i32"}
    block = power_of_two(k)
    signature = Signature("dequantise_rows" if indexed else "dequantise", parameters, pdl)
    values = {"format": weight_format, "dtype": dtypes[-1], "K": k, "block": block, "ragged": block > k}
    values |= {"origin": origin, "indexed": indexed, "streams_weights": True}
    return render("dequantise", signature, min(ceil_div(block, 1024), 16), **values)

"""The launches by which ranks exchange a value. Only an all-gather needs a kernel beside them."""

from functools import cache

from soar.codegen.hooks import Fused
from soar.codegen.sizes import ceil_div, power_of_two
from soar.codegen.source import ROWS, Call, Collective, Scratch, Signature, Source, count_of_rows, pointer_type, render
from soar.runtime.graph.dtypes import ITEM_BYTES
from soar.targets import Target

MAX_BLOCK = 4096


def emit(fused: Fused, target: Target) -> list[Call]:
    (node,) = fused.nodes
    (share,) = node.inputs
    nbytes = ROWS * share.width * ITEM_BYTES[share.dtype]
    if node.op != "all_gather":
        return [Call(Collective(node.op), nbytes, (share,))]
    ranks, block = node.width // share.width, min(power_of_two(share.width), MAX_BLOCK)
    shares, programs = Scratch(ranks * nbytes), ROWS * ranks * ceil_div(share.width, block)
    return [
        Call(Collective(node.op), nbytes, (share, shares)),
        Call(_join(ranks, share.width, block, node.dtype, target.pdl), programs, (shares, node, count_of_rows(node))),
    ]


@cache
def _join(ranks: int, width: int, block: int, dtype: str, pdl: bool) -> Source:
    parameters = {"shares_ptr": pointer_type(dtype), "out_ptr": pointer_type(dtype), "count_ptr": "*i32"}
    return render("join_shares", Signature("join_shares", parameters, pdl), 4, ranks=ranks, width=width, block=block)

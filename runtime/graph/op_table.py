"""The table of the graph's ops, which says how passes, planning and backends may treat each.

The function of an op's name in `soar.ops` builds it, and the one in `soar.runtime.graph.reference` computes it. They
cannot be here, since they need torch and a GPU's runtime does not have it.
"""

from typing import Literal, NamedTuple

from soar.runtime.graph.pointwise import POINTWISE


class Op(NamedTuple):
    """An op's traits. Its kind says what runs it:

    boundary    nothing, since it only names a value that the graph takes or gives
    static      the compiler or the loader, or a kernel as it reads its weights
    row         the row template, or the hooks of another
    routing     the routing template, which holds a whole row in registers
    core        a schedule of its own, into which row ops are fused
    collective  the links between the ranks of a split model
    """

    kind: Literal["boundary", "static", "row", "routing", "core", "collective"]
    inlines: bool = False  # whether a row kernel may compute it inside its reader, and store nothing
    keeps_integers: bool = False  # whether it takes integers as they are. Other ops convert them to float32.
    in_place: bool = False  # whether its result overwrites its first input
    uses_cache: bool = False  # whether it reads or writes the KV pool
    keeps_state: bool = False  # whether it carries a state from each token of a sequence to the next


OPS = {
    "input": Op("boundary"),
    "output": Op("boundary"),
    "weight": Op("static"),
    "constant": Op("static"),
    "literal": Op("static"),
    "quantise": Op("static"),
    "pack": Op("static"),
    "dequantise": Op("static"),
    "transpose_heads": Op("static"),
    "shard": Op("static"),
    "shard_inputs": Op("static"),
    **dict.fromkeys(POINTWISE, Op("row", inlines=True)),
    "take": Op("row", inlines=True, keeps_integers=True),
    "lookup": Op("row", inlines=True, keeps_integers=True),
    "concat": Op("row"),
    "mean": Op("row", inlines=True),
    "sum": Op("row", inlines=True),
    "amax": Op("row", inlines=True),
    "norm": Op("row", inlines=True),
    "rotary": Op("row", inlines=True),
    "write_kv": Op("row", keeps_integers=True, uses_cache=True),
    "fp8_scales": Op("row"),
    "to_fp8": Op("row"),
    "from_fp8": Op("row"),
    "topk": Op("routing"),
    "gather": Op("routing", keeps_integers=True),
    "scatter": Op("routing", keeps_integers=True),
    "linear": Op("core"),
    "attention": Op("core"),  # until `page_attention` replaces it
    "paged_attention": Op("core", uses_cache=True),
    "causal_conv": Op("core", keeps_state=True),
    "recurrence": Op("core", keeps_state=True),
    "broadcast": Op("collective", keeps_integers=True, in_place=True),
    "all_reduce": Op("collective", keeps_integers=True, in_place=True),
    "all_gather": Op("collective", keeps_integers=True),
}

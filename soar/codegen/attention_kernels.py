"""Emits paged attention: for single tokens, for single tokens with split contexts, and for chunks of a prompt."""

import math
from functools import cache
from typing import NamedTuple

import sympy

from soar import ops
from soar.codegen.hooks import Fused
from soar.codegen.source import (
    ROWS,
    Call,
    Descriptor,
    Scratch,
    Signature,
    Source,
    Value,
    at_most,
    count_of,
    descriptor_type,
    pointer_type,
    render,
)
from soar.codegen.tiles import AttentionProblem, AttentionTiles, ceil_div, power_of_two
from soar.runtime.artifact.plan import Argument
from soar.runtime.artifact.state import Step
from soar.runtime.cache.spec import PAGE_TOKENS
from soar.runtime.graph.dtypes import FP8
from soar.targets import Target

SPARE_SPANS = 4  # a step's prompts seldom end on a span's edge; beyond this many, programs take several tiles each


class Attention(NamedTuple):
    kv_heads: int
    head_size: int
    scale: float
    window: int | None
    softcap: float | None


def attention(fused: Fused, problem: AttentionProblem, tiles: AttentionTiles, target: Target) -> list[Call]:
    (node,) = fused.nodes
    queries, pool, _, *scales = node.inputs
    settings = Attention(*(node.attrs[name] for name in Attention._fields))
    chunks = problem.kind == "chunks"
    values = _Values(
        settings,
        problem.group,
        tiles,
        chunks,
        ceil_div(target.span_tokens, tiles.tokens),
        problem.dtype,
        queries.dtype,
        pool.dtype,
        ops.operand_dtype(node),
        fused.origin,
    )
    source, merge = (_specialised_sources if tiles.specialised else _sources)(values, target.pdl)
    arguments: list[Value] = [queries, Descriptor(pool, problem.head_size) if tiles.tma else pool, *scales]
    arguments += [Argument("chunks" if chunks else "singles"), count_of(Step.CHUNKS if chunks else Step.SINGLES)]
    arguments += [Argument("page_table"), Argument("max_pages")]
    if chunks:
        spans = sympy.ceiling(ROWS / target.span_tokens) + SPARE_SPANS
        programs = spans * values.tiles_per_span * problem.kv_heads
        return [Call(source, at_most(programs, target.sms) if tiles.specialised else programs, (*arguments, node))]
    programs = at_most(ROWS, target.decode_buckets[-1]) * problem.kv_heads * tiles.splits
    if merge is None:
        return [Call(source, programs, (*arguments, node))]
    heads = ROWS * problem.kv_heads * problem.group
    shares = Scratch(heads * tiles.splits * problem.head_size * 4), Scratch(heads * tiles.splits * 4)
    return [
        Call(source, programs, (*arguments, *shares)),
        Call(merge, heads, (*shares, Argument("positions"), count_of(Step.TOKENS), node)),
    ]


class _Values(NamedTuple):
    attention: Attention
    group: int
    tiles: AttentionTiles
    chunks: bool
    tiles_per_span: int
    dtype: str
    q_dtype: str
    pool_dtype: str
    operands: str  # the dtype of the products
    origin: tuple[str, ...]


@cache
def _sources(given: _Values, pdl: bool) -> tuple[Source, Source | None]:
    tiles, block_d = given.tiles, power_of_two(max(given.attention.head_size, 16))
    values = given._asdict() | {
        "block_m": power_of_two(max(tiles.tokens * given.group, 16)),
        "block_d": block_d,
        "fp8": given.pool_dtype == FP8,
        "log2_scale": (given.attention.softcap or given.attention.scale) / math.log(2),
    }
    pool = (
        {"kv_desc": descriptor_type(given.pool_dtype, tiles.keys, block_d)}
        if tiles.tma
        else {"kv_ptr": pointer_type(given.pool_dtype)}
    )
    if given.pool_dtype == FP8:
        pool |= {"key_scale_ptr": "*fp32", "value_scale_ptr": "*fp32"}
    inputs = _inputs(given, pool)
    out, shares = {"out_ptr": pointer_type(given.dtype)}, {"partial_ptr": "*fp32", "log_weight_ptr": "*fp32"}
    if tiles.splits == 1:
        signature = Signature("attend_chunks" if given.chunks else "attend", inputs | out, pdl)
        return render("attention", signature, tiles.warps, tiles.stages, **values), None
    merge = Signature("merge_splits", shares | {"positions_ptr": "*i32", "count_ptr": "*i32"} | out, pdl)
    return (
        render("attention", Signature("attend_split", inputs | shares, pdl), tiles.warps, tiles.stages, **values),
        render("merge_splits", merge, 4 if tiles.splits * block_d > 1024 else 1, **values),
    )


@cache
def _specialised_sources(given: _Values, pdl: bool) -> tuple[Source, None]:
    tiles, settings = given.tiles, given.attention
    square = descriptor_type(given.dtype, PAGE_TOKENS, 64, layout="NVMMASharedLayout(128, 16, rank=2)")
    parameters = _inputs(given, {"kv_desc": square}) | {"out_ptr": pointer_type(given.dtype)}
    constants = {"KV_HEADS": settings.kv_heads, "GROUP": given.group, "HEAD_SIZE": settings.head_size}
    constants |= {"PAGE": PAGE_TOKENS, "BLOCK_T": tiles.keys, "STAGES": tiles.stages}
    constants |= {"TOKENS": tiles.tokens, "TILES": given.tiles_per_span}
    values = given._asdict() | {"constants": constants, "log2_scale": settings.scale / math.log(2)}
    return render("attention_specialised", Signature("attend_chunks", parameters, pdl), 4, **values), None


def _inputs(given: _Values, pool: dict[str, str]) -> dict[str, str]:
    spans = {"spans_ptr": "*i32", "count_ptr": "*i32", "page_table_ptr": "*i32", "max_pages": "i32"}
    return {"q_ptr": pointer_type(given.q_dtype)} | pool | spans

"""The schedule for prefill whose warps are specialised, so that one group's softmax runs beside another's products."""

import math
from dataclasses import dataclass
from functools import cache

from soar.codegen.hooks import Fused
from soar.codegen.kernels.attention.problem import (
    SHORT_WINDOW,
    WIDEST_NARROW_HEAD,
    AttentionProblem,
    Layer,
    input_arguments,
    prefill_jobs,
    rounds_each_head,
)
from soar.codegen.kernels.schedule import Schedule
from soar.codegen.sizes import ceil_div, power_of_two
from soar.codegen.source import Call, Signature, Source, at_most, descriptor_type, render
from soar.runtime.cache.spec import PAGE_TOKENS
from soar.runtime.graph.dtypes import ITEM_BYTES
from soar.targets import Target

QUERIES = 128  # in a tile
STRIPE = 64  # the columns that are swizzled together


@dataclass(frozen=True)
class KeyRingTiles:
    stages: int  # of the rings of keys and values


class SpecialisedAttention(Schedule[AttentionProblem, KeyRingTiles]):
    name = "specialised_attention"
    tiles_type = KeyRingTiles

    def declines(self, problem: AttentionProblem, target: Target) -> str | None:
        size = problem.head_size
        reasons = {
            "it is for prefill": problem.phase != "prefill",
            f"{target.name} has no warp groups": not target.wgmma or target.is_interpreted,
            "it adds in another order than decode": problem.deterministic,
            "it takes keys and values in 16 bits": ITEM_BYTES[problem.dtype] != 2 or problem.fp8,
            f"it takes heads of {STRIPE} to {WIDEST_NARROW_HEAD}, in steps of 8": size % 8
            or not STRIPE <= size <= WIDEST_NARROW_HEAD,
            "it takes values of the keys' size, which no query scores": problem.value_size != size or problem.latent,
            f"it takes up to {QUERIES} query heads for each KV head": problem.group > QUERIES,
        }
        return next((reason for reason, holds in reasons.items() if holds), None)

    def default(self, problem: AttentionProblem, target: Target) -> KeyRingTiles | None:
        return None if 0 < problem.window <= SHORT_WINDOW else KeyRingTiles(2)

    def candidates(self, problem: AttentionProblem, target: Target) -> list[KeyRingTiles]:
        return [KeyRingTiles(2), KeyRingTiles(3)] if problem.head_size <= 128 else [KeyRingTiles(2)]

    def rounds(self, fused: Fused, problem: AttentionProblem, tiles: KeyRingTiles) -> bool:
        return rounds_each_head(fused, problem)

    def emit(self, fused: Fused, problem: AttentionProblem, tiles: KeyRingTiles, target: Target) -> list[Call]:
        tiles_a_span = ceil_div(target.span_tokens, QUERIES // problem.group)
        tokens = ceil_div(target.span_tokens, tiles_a_span)
        source = _source(Layer.of(fused, problem), tiles, tokens, target.span_tokens, target.pdl)
        programs = at_most(prefill_jobs(problem, tokens, target), target.sms)
        return [Call(source, programs, (*input_arguments(fused, problem, tma=True), *fused.stored))]


@cache
def _source(layer: Layer, tiles: KeyRingTiles, tokens: int, span_tokens: int, pdl: bool) -> Source:
    square = descriptor_type(layer.dtype, PAGE_TOKENS, STRIPE, layout="NVMMASharedLayout(128, 16, rank=2)")
    parameters = layer.input_parameters({"kv_desc": square}) | layer.output_parameters
    pages = 2 if layer.head_size <= 128 else 1  # in a block of keys. Wider results leave fewer registers for scores.
    constants = {"KV_HEADS": layer.kv_heads, "GROUP": layer.group, "VALUE_SIZE": layer.value_size}
    constants |= {"BLOCK_D": power_of_two(layer.head_size), "BLOCK_T": pages * PAGE_TOKENS, "PAGE": PAGE_TOKENS}
    constants |= {"STAGES": tiles.stages, "TOKENS": tokens}
    constants |= {"TILES": ceil_div(span_tokens, tokens)}
    values = {
        "layer": layer,
        "pages": pages,
        "constants": constants,
        "log2_scale": (layer.softcap or layer.scale) / math.log(2),
        "log2_e": 1 / math.log(2),
    }
    return render("attention/specialised", Signature("attend_prefill", parameters, pdl), 4, **values)

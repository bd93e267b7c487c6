"""The schedule for prefill whose warps are specialised, so that one group's softmax runs beside another's products."""

import math
from dataclasses import dataclass
from functools import cache

from soar.codegen.hooks import Fused
from soar.codegen.kernels.attention.problem import AttentionProblem, Layer, input_arguments, prefill_jobs
from soar.codegen.kernels.schedule import Schedule
from soar.codegen.sizes import ceil_div
from soar.codegen.source import Call, Signature, Source, at_most, descriptor_type, pointer_type, render
from soar.runtime.cache.spec import PAGE_TOKENS
from soar.runtime.graph.dtypes import ITEM_BYTES
from soar.targets import Target

QUERIES = 128  # in a tile
BLOCK_PAGES = {64: 2, 128: 2, 256: 1}  # by the head's size. Wider results leave fewer registers for scores.


@dataclass(frozen=True)
class KeyRingTiles:
    stages: int  # of the rings of keys and values


class SpecialisedAttention(Schedule[AttentionProblem, KeyRingTiles]):
    name = "specialised_attention"
    tiles_type = KeyRingTiles

    def declines(self, problem: AttentionProblem, target: Target) -> str | None:
        reasons = {
            "it is for prefill": problem.phase != "prefill",
            f"{target.name} has no warp groups": not target.wgmma or target.is_interpreted,
            "it adds in another order than decode": problem.deterministic,
            "it takes no window and no soft cap": not problem.plain,
            "it takes keys and values in 16 bits": ITEM_BYTES[problem.dtype] != 2 or problem.fp8,
            "it takes heads of 64, 128 or 256": problem.head_size not in BLOCK_PAGES,
            "it takes values of the keys' size, which no query scores": problem.value_size != problem.head_size
            or problem.latent,
            f"it takes up to {QUERIES} query heads for each KV head": problem.group > QUERIES,
        }
        return next((reason for reason, holds in reasons.items() if holds), None)

    def default(self, problem: AttentionProblem, target: Target) -> KeyRingTiles | None:
        return KeyRingTiles(2) if problem.head_size >= 128 else None

    def candidates(self, problem: AttentionProblem, target: Target) -> list[KeyRingTiles]:
        return [KeyRingTiles(2), KeyRingTiles(3)] if problem.head_size <= 128 else [KeyRingTiles(2)]

    def emit(self, fused: Fused, problem: AttentionProblem, tiles: KeyRingTiles, target: Target) -> list[Call]:
        tokens = problem.tokens_in(QUERIES, target)
        source = _source(Layer.of(fused, problem), tiles, tokens, target.span_tokens, target.pdl)
        programs = at_most(prefill_jobs(problem, tokens, target), target.sms)
        return [Call(source, programs, (*input_arguments(fused, problem, tma=True), fused.nodes[0]))]


@cache
def _source(layer: Layer, tiles: KeyRingTiles, tokens: int, span_tokens: int, pdl: bool) -> Source:
    square = descriptor_type(layer.dtype, PAGE_TOKENS, 64, layout="NVMMASharedLayout(128, 16, rank=2)")
    parameters = layer.input_parameters({"kv_desc": square}) | {"out_ptr": pointer_type(layer.dtype)}
    constants = {"KV_HEADS": layer.kv_heads, "GROUP": layer.group, "HEAD_SIZE": layer.head_size}
    constants |= {"PAGE": PAGE_TOKENS, "BLOCK_T": BLOCK_PAGES[layer.head_size] * PAGE_TOKENS, "STAGES": tiles.stages}
    constants |= {"TOKENS": tokens, "TILES": ceil_div(span_tokens, tokens)}
    values = {
        "layer": layer,
        "pages": BLOCK_PAGES[layer.head_size],
        "constants": constants,
        "log2_scale": layer.scale / math.log(2),
        "log2_e": 1 / math.log(2),
    }
    return render("attention/specialised", Signature("attend_prefill", parameters, pdl), 4, **values)

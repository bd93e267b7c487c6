"""Paged attention: for decode, for decode with contexts split among programs, and for prefill."""

from collections.abc import Sequence
from statistics import harmonic_mean

from soar.codegen.hooks import Fused
from soar.codegen.kernels.attention.problem import WIDEST_NARROW_HEAD, AttentionProblem
from soar.runtime.errors import SoarError
from soar.runtime.graph import Node
from soar.runtime.graph.dtypes import FP8
from soar.targets import Target, targets_with

PHASES = {"decode": ["decode"], "split": ["split"], "mixed": ["decode", "prefill"]}  # that each stage runs


def split_context(layers: Sequence[Node], rows: int, target: Target) -> int:
    """Returns the context from which split attention pays. It must be longer once the sequences alone fill the GPU.

    What a layer saves grows with the context, so all together break even at the harmonic mean of their own.
    """
    return round(harmonic_mean([_break_even(layer, rows, target) for layer in layers]))


def _break_even(layer: Node, rows: int, target: Target) -> float:
    programs, size = rows * layer.attrs["kv_heads"], layer.attrs["value_size"]
    if waves := 2 * programs // target.sms:
        return target.split_context * waves
    if size > 128:  # a program then loads so few keys at a time that a second turn costs more than a merge
        return target.split_context / (8 if size > WIDEST_NARROW_HEAD else 4)
    return target.split_context / (2 if 16 * programs <= target.sms else 1)


def problems(fused: Fused, stage: str, rows: int, target: Target) -> list[AttentionProblem]:
    node = fused.nodes[0]
    kv_heads, value_size, window = node.attrs["kv_heads"], node.attrs["value_size"], node.attrs["window"]
    if (fp8 := node.inputs[1].dtype == FP8) and not target.fp8:
        remedy = f"It needs {targets_with('fp8')}, or else leave out --kv-cache-dtype fp8."
        raise SoarError(f"{target.name} cannot read FP8. {remedy}")
    if stage == "split" and window and window <= target.split_context // 2:
        stage = "decode"  # so short a context is not worth a merge
    return [
        AttentionProblem(
            rows if phase == "prefill" else min(rows, target.decode_buckets[-1]),
            phase,
            kv_heads,
            node.width // (kv_heads * value_size),
            node.attrs["head_size"],
            value_size,
            node.dtype,
            capped=bool(node.attrs["softcap"]),
            latent="value_queries" in node.extras,
            fp8=fp8,
            deterministic=target.deterministic,
            window=window or 0,
        )
        for phase in PHASES[stage]
    ]

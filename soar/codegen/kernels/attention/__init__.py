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
    contexts = []
    for layer in layers:
        usual = target.split_context / (4 if layer.attrs["value_size"] > WIDEST_NARROW_HEAD else 1)
        contexts.append(usual * max(1, 2 * rows * layer.attrs["kv_heads"] // target.sms))
    return round(harmonic_mean(contexts))


def problems(fused: Fused, stage: str, rows: int, target: Target) -> list[AttentionProblem]:
    (node,) = fused.nodes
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
            plain=not (window or node.attrs["softcap"]),
            latent="value_queries" in node.extras,
            fp8=fp8,
            deterministic=target.deterministic,
        )
        for phase in PHASES[stage]
    ]

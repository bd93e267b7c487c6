"""Chooses a template and tile sizes for each fused kernel in each bucket."""

from soar import ops
from soar.codegen import attention_kernels, collectives, engine_kernels, fused_kernels, specialised_matmul, tiles
from soar.codegen.hooks import Fused
from soar.codegen.source import Call
from soar.codegen.tiles import AttentionProblem, MatmulProblem, Problem
from soar.passes.analysis.fusion import group_sizes
from soar.planning.bucket_shapes import Bucket
from soar.runtime.errors import SoarError
from soar.runtime.graph import COLLECTIVES
from soar.runtime.graph.dtypes import FP8
from soar.targets import Target

ATTENTION_KINDS = {"decode": ["singles"], "split": ["split"], "mixed": ["singles", "chunks"]}


def select_kernels(buckets: list[Bucket], target: Target, vocab: int) -> list[Bucket]:
    sampling, prepare = engine_kernels.sampling_stages(vocab, target), engine_kernels.prepare(target)
    for bucket in buckets:
        bucket.calls = [prepare] if bucket.stage in ATTENTION_KINDS else list(sampling.get(bucket.stage, []))
        bucket.calls_of = {fused: _calls(fused, bucket, target) for fused in bucket.kernels}
        bucket.calls += [call for calls in bucket.calls_of.values() for call in calls]
    return buckets


def model_calls(bucket: Bucket, target: Target) -> list[Call]:
    return [call for fused in bucket.kernels for call in _calls(fused, bucket, target)]


def problems(fused: Fused, bucket: Bucket, target: Target) -> list[Problem]:
    """The shapes by which a kernel's tiles are chosen. A row kernel has none."""
    core = fused.core
    if core is None:
        return []
    if core.op == "linear":
        n, k = core.inputs[1].shape
        hooks = fused.translation[0]
        if hooks.scales and not target.fp8:
            raise SoarError(f"{target.name} cannot read FP8. Use --target sm89 or sm90, or weights in 16 bits.")
        plain = MatmulProblem(bucket.rows, n, k, hooks.dtype, bool(fused.prologue), deterministic=target.deterministic)
        stored = plain._replace(scales=hooks.scales, exact12=hooks.exact12)
        stored = stored._replace(casts_x=stored.widens and core.inputs[0].dtype != hooks.dtype)
        return [plain if tiles.widens_first(stored, target) else stored]
    kv_heads, size = core.attrs["kv_heads"], core.attrs["head_size"]
    singles = min(bucket.rows, target.decode_buckets[-1])
    group, unlimited = core.width // (kv_heads * size), not (core.attrs["window"] or core.attrs["softcap"])
    if (fp8 := core.inputs[1].dtype == FP8) and not target.fp8:
        raise SoarError(
            f"{target.name} cannot read FP8. It needs sm89 or sm90, or else leave out --kv-cache-dtype fp8."
        )
    shape = kv_heads, group, size, core.dtype, unlimited, fp8, target.deterministic
    return [
        AttentionProblem(bucket.rows if kind == "chunks" else singles, kind, *shape)
        for kind in ATTENTION_KINDS[bucket.stage]
    ]


def _calls(fused: Fused, bucket: Bucket, target: Target) -> list[Call]:
    if fused.nodes[0].op in COLLECTIVES:
        return collectives.collective(fused, target.pdl)
    if ops.dequantises_rows(fused.nodes[0]):
        return [fused_kernels.unpack_rows(fused, target.pdl)]
    if fused.core is None:
        return [_rowwise(fused, bucket.rows, target)]
    calls = []
    for problem in problems(fused, bucket, target):
        if isinstance(problem, AttentionProblem):
            calls += attention_kernels.attention(fused, problem, tiles.choose_attention(problem, target), target)
            continue
        chosen = tiles.choose_matmul(problem, target)
        if chosen.norm_first:
            norm, fused = fused.apart
            calls.append(_rowwise(norm, bucket.rows, target))
        hooks, settings = fused.translation[0], (chosen, bucket.rows > chosen.m, target.sms, target.pdl)
        if (hooks.scales or hooks.exact12) and not problem.widens:
            calls += fused_kernels.widened_matmul(fused, *settings)
        elif chosen.specialised:
            calls += specialised_matmul.matmul(fused, chosen, target.sms, target.pdl)
        else:
            calls.append(fused_kernels.matmul(fused, *settings))
    return calls


def _rowwise(fused: Fused, rows: int, target: Target) -> Call:
    width = max(len(section.columns) for section in fused.translation[0].sections)
    group = max(group_sizes(fused.nodes), default=None)
    return fused_kernels.rowwise(fused, tiles.choose_rows(rows, width, group, target), target.pdl)

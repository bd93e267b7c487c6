"""Divides the symbolic numbers of tokens and of logit rows into buckets, each served by one static program."""

from dataclasses import dataclass, field

import sympy

from soar.codegen.hooks import Fused
from soar.codegen.source import Call
from soar.passes.analysis.fusion import Fusion
from soar.runtime.artifact.plan import SAMPLING_STAGES
from soar.runtime.cache.spec import cache_specs
from soar.runtime.graph import LOGIT_ROWS, TOKENS, Graph
from soar.targets import Target


@dataclass
class Bucket:
    stage: str
    guard: sympy.Range  # the numbers of rows that it serves
    kernels: list[Fused]
    min_context: int = 0
    calls: list[Call] = field(default_factory=list)  # filled by select_kernels
    calls_of: dict[Fused, list[Call]] = field(default_factory=dict)  # those of them that run each kernel

    @property
    def rows(self) -> int:
        return int(self.guard.stop) - 1  # not `sup`, which sympy takes 100 times as long to find


def bucket_shapes(graph: Graph, target: Target, max_tokens: int) -> list[Bucket]:
    fusion = Fusion(graph)
    kernels = [Fused(nodes, fusion.users) for nodes in fusion.kernels()]
    body, head = ([fused for fused in kernels if fused.nodes[0].rows == rows] for rows in (TOKENS, LOGIT_ROWS))
    few = _guards(target.decode_buckets)
    many = _guards(target.mixed_buckets + (max_tokens,) * (max_tokens > target.mixed_buckets[-1]))
    kv_heads = cache_specs(graph)[0].heads
    return [
        *(Bucket("decode", guard, body) for guard in few),
        *(Bucket("split", guard, body, _split_context(int(guard.sup) * kv_heads, target)) for guard in few),
        *(Bucket("mixed", guard, body) for guard in many),
        *(Bucket("head", guard, head) for guard in few),
        *(Bucket(stage, guard, []) for stage in SAMPLING_STAGES for guard in few),
    ]


def _guards(limits: tuple[int, ...]) -> list[sympy.Range]:
    return [sympy.Range(below + 1, limit + 1) for below, limit in zip((0, *limits), limits, strict=False)]


def _split_context(programs: int, target: Target) -> int:
    """Once the sequences alone fill the GPU, only one that is far longer than the rest is worth splitting."""
    return target.split_context * max(1, 2 * programs // target.sms)

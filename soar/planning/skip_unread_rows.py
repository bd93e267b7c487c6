"""Spares a prompt most of its last layer.

After a step's last write to a cache, a row matters only if the next stage reads it. The launches from there on take
counts and spans that leave out most others. Those rows then hold stale values, which touch no other row.
"""

from collections.abc import Mapping
from dataclasses import replace
from itertools import dropwhile

from soar.codegen.hooks import Fused
from soar.codegen.source import Call
from soar.planning.bucket_shapes import Bucket, Harness
from soar.runtime.artifact.plan import Argument


def skip_unread_rows(buckets: list[Bucket], harness: Harness) -> list[Bucket]:
    stand_ins = {stage.name: stage.read_rows for stage in harness.stages}
    return [_skipping(each, stand_ins[each.stage]) if stand_ins[each.stage] else each for each in buckets]


def _skipping(bucket: Bucket, stand_ins: Mapping[Argument, Argument]) -> Bucket:
    early = dropwhile(lambda fused: not _writes_cache(fused), reversed(bucket.kernels))
    whole = {id(call) for calls in (bucket.opening, *(bucket.calls_of[fused] for fused in early)) for call in calls}

    def skipping(call: Call) -> Call:
        arguments = (stand_ins.get(each, each) if isinstance(each, Argument) else each for each in call.arguments)
        return replace(call, arguments=tuple(arguments))

    return replace(bucket, calls=[call if id(call) in whole else skipping(call) for call in bucket.calls])


def _writes_cache(fused: Fused) -> bool:
    return any(node.op == "write_kv" or node.traits.keeps_state for node in fused.nodes)

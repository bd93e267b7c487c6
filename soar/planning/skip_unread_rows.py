"""Spares a prompt most of its last layer.

After a step's last write to a cache, a row matters only if the next stage reads it. The launches from there on take
counts and spans that leave out most others. Those rows then hold stale values, which touch no other row.
"""

from collections.abc import Mapping
from dataclasses import replace

from soar.codegen.source import Call
from soar.planning.bucket_shapes import Bucket, Harness
from soar.runtime.artifact.plan import Argument


def skip_unread_rows(buckets: list[Bucket], harness: Harness) -> list[Bucket]:
    stand_ins = {stage.name: stage.read_rows for stage in harness.stages}
    return [_skipping(each, stand_ins[each.stage]) if stand_ins[each.stage] else each for each in buckets]


def _skipping(bucket: Bucket, stand_ins: Mapping[Argument, Argument]) -> Bucket:
    changed: dict[int, Call] = {}  # by the id of the call that it replaces
    for fused in reversed(bucket.kernels):
        if any(node.op == "write_kv" or node.traits.keeps_state for node in fused.nodes):
            break
        for call in bucket.calls_of[fused]:
            arguments = (stand_ins.get(each, each) if isinstance(each, Argument) else each for each in call.arguments)
            changed[id(call)] = replace(call, arguments=tuple(arguments))

    def updated(calls: list[Call]) -> list[Call]:
        return [changed.get(id(call), call) for call in calls]

    calls_of = {fused: updated(calls) for fused, calls in bucket.calls_of.items()}
    return replace(bucket, calls=updated(bucket.calls), calls_of=calls_of)

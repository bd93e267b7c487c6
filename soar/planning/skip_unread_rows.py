"""Spares a prompt most of its last layer.

After a step's last write to a cache, a row matters only if the next stage reads it. The kernels from there on take
counts and spans that leave out most others. Those rows then hold stale values, which touch no other row.
"""

from collections.abc import Mapping
from dataclasses import replace

from soar.codegen.hooks import Fused
from soar.codegen.source import Call
from soar.planning.bucket_shapes import Bucket, Harness
from soar.runtime.artifact.plan import Argument


def skip_unread_rows(buckets: list[Bucket], harness: Harness) -> list[Bucket]:
    stand_ins = {stage.name: stage.read_rows for stage in harness.stages}
    return [_skipping(each, stand_ins[each.stage]) if stand_ins[each.stage] else each for each in buckets]


def _skipping(bucket: Bucket, stand_ins: Mapping[Argument, Argument]) -> Bucket:
    whole = _whole_calls(bucket)

    def skipping(call: Call) -> Call:
        arguments = (stand_ins.get(each, each) if isinstance(each, Argument) else each for each in call.arguments)
        return replace(call, arguments=tuple(arguments))

    new = {id(call): call if id(call) in whole else skipping(call) for call in bucket.calls}
    calls_of = {fused: [new[id(call)] for call in calls] for fused, calls in bucket.calls_of.items()}
    return replace(bucket, calls=[new[id(call)] for call in bucket.calls], calls_of=calls_of)


def _whole_calls(bucket: Bucket) -> set[int]:
    """Returns the ids of the calls that keep every row. Kernels that share a call must all keep them, or none.

    That is because scratch memory, such as a sort's lists, may be laid out by the count of rows.
    """
    whole = set(map(id, bucket.opening))
    so_far = set(whole)
    for fused in bucket.kernels:
        own = set(map(id, bucket.calls_of[fused]))
        so_far |= own
        if _writes_cache(fused) or own & whole:
            whole |= so_far
    return whole


def _writes_cache(fused: Fused) -> bool:
    return any(node.op == "write_kv" or node.traits.keeps_state for node in fused.nodes)

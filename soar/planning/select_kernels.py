"""Chooses a schedule and tile sizes for each fused kernel in each bucket."""

from dataclasses import replace

from soar.codegen import schedules
from soar.planning.bucket_shapes import Bucket, Twins
from soar.planning.concurrency import MOST_ROWS, group_calls
from soar.planning.share_launches import share_launches
from soar.targets import Target


def select_kernels(buckets: list[Bucket], target: Target) -> list[Bucket]:
    return [with_calls(bucket, target) for bucket in buckets]


def with_calls(bucket: Bucket, target: Target) -> Bucket:
    """Returns a copy of the bucket with the launches that run it on a target."""
    calls_of = {fused: schedules.emit(fused, bucket.stage, bucket.rows, target) for fused in bucket.kernels}
    twins: Twins = {}
    if target.pdl and bucket.rows <= MOST_ROWS:  # grouping needs each kernel to have launches of its own
        calls, calls_of = group_calls(calls_of, bucket.rows)
    else:
        calls_of, twins = share_launches(calls_of)
        calls = list({id(call): call for each in calls_of.values() for call in each}.values())
    return replace(bucket, calls=[*bucket.opening, *calls], calls_of=calls_of, twins=twins)

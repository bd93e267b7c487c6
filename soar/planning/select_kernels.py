"""Chooses a schedule and tile sizes for each fused kernel in each bucket."""

from soar.codegen import schedules
from soar.planning.bucket_shapes import Bucket
from soar.targets import Target


def select_kernels(buckets: list[Bucket], target: Target) -> list[Bucket]:
    for bucket in buckets:
        bucket.calls_of = {fused: schedules.emit(fused, bucket.stage, bucket.rows, target) for fused in bucket.kernels}
        bucket.calls = [*bucket.opening, *(call for calls in bucket.calls_of.values() for call in calls)]
    return buckets

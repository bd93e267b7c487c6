"""Chooses the launches of a plan that are run, so that each kernel is tried."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

from soar.codegen.hooks import Fused
from soar.codegen.source import Descriptor, Scratch
from soar.planning.bucket_shapes import Bucket, bucket_shapes
from soar.planning.language_model import engine_harness
from soar.planning.select_kernels import select_kernels
from soar.runtime.artifact.plan import Argument, Launch, Plan, Program
from soar.runtime.graph import Graph, Node
from soar.targets import Target


class Trial(NamedTuple):
    """The launches that together compute some nodes. Attention, dequantising and a recurrence can take several."""

    program: Program
    graph: Graph
    fused: Fused
    launches: list[Launch]
    places: dict[Node | Scratch, Argument]
    first_users: dict[Node, Launch]  # the first of those launches that names each node
    keys: tuple[str, ...] = ()  # the kernels that it was chosen for

    @property
    def is_chunked(self) -> bool:
        """Whether a recurrence runs on the tensor cores."""
        return any(launch.kernel.startswith("recur_chunks") for launch in self.launches)


def choose_trials(graph: Graph, target: Target, plan: Plan, twice: Collection[str]) -> list[Trial]:
    """Picks each kernel in the smallest program that has it, and those of `twice` in the largest too."""
    buckets = select_kernels(bucket_shapes(graph, engine_harness(graph, target)), target)
    every = [trial for pair in zip(buckets, plan.programs, strict=True) for trial in _trials(*pair)]
    every.sort(key=lambda trial: trial.program.rows)
    uses: dict[str, list[int]] = {}
    for number, trial in enumerate(every):
        for launch in trial.launches:
            uses.setdefault(launch.kernel, []).append(number)
    chosen: dict[int, list[str]] = {}
    for key, numbers in uses.items():
        largest = max(numbers, key=lambda number: every[number].program.rows)
        for number in {numbers[0], largest} if key in twice else {numbers[0]}:
            chosen.setdefault(number, []).append(key)
    return [every[number]._replace(keys=tuple(keys)) for number, keys in sorted(chosen.items())]


def _trials(bucket: Bucket, program: Program) -> Iterator[Trial]:
    launches = dict(zip(map(id, bucket.calls), program.launches, strict=True))
    for fused, own in bucket.calls_of.items():
        own_nodes = {bucket.twins[node]: node for node in fused.nodes if node in bucket.twins}
        has_norm_first = bool(fused.prologue) and own[0].source.function.startswith("rows")
        for part, part_calls in zip(fused.apart, (own[:1], own[1:]), strict=True) if has_norm_first else [(fused, own)]:
            trial = Trial(program, bucket.graph, part, [launches[id(call)] for call in part_calls], {}, {})
            for call, launch in zip(part_calls, trial.launches, strict=True):
                assert call.source.key == launch.kernel
                for value, place in zip(call.arguments, launch.arguments, strict=True):
                    node = value.node if isinstance(value, Descriptor) else value
                    if isinstance(node := own_nodes.get(node, node), Node | Scratch):
                        trial.places[node] = place
                    if isinstance(node, Node):
                        trial.first_users.setdefault(node, launch)
            yield trial

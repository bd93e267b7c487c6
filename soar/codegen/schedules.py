"""The schedules of each op, in order of preference. Kernel selection, the tuner and `soar explain` all read this."""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

from soar import ops
from soar.codegen.hooks import Fused
from soar.codegen.kernels import attention, collectives, dequantise, indexed, matmul, recurrent, routing, rowwise
from soar.codegen.kernels.attention.problem import AttentionProblem
from soar.codegen.kernels.attention.specialised import SpecialisedAttention
from soar.codegen.kernels.attention.tiled import TiledAttention
from soar.codegen.kernels.indexed.grouped import GroupedMatmul
from soar.codegen.kernels.indexed.matvec import IndexedMatvec
from soar.codegen.kernels.indexed.problem import IndexedProblem
from soar.codegen.kernels.indexed.specialised import SpecialisedGrouped
from soar.codegen.kernels.matmul.matvec import Matvec
from soar.codegen.kernels.matmul.problem import MatmulProblem
from soar.codegen.kernels.matmul.skinny import SkinnyMatmul
from soar.codegen.kernels.matmul.specialised import SpecialisedMatmul
from soar.codegen.kernels.matmul.tiled import TiledMatmul
from soar.codegen.kernels.recurrent.chunked import ChunkedRecurrence
from soar.codegen.kernels.recurrent.conv import TiledConv
from soar.codegen.kernels.recurrent.problem import ConvProblem, RecurrenceProblem
from soar.codegen.kernels.recurrent.stepped import SteppedRecurrence
from soar.codegen.kernels.schedule import Schedule
from soar.codegen.source import Call
from soar.runtime.graph import COLLECTIVES, Node
from soar.targets import Target

Problem = MatmulProblem | AttentionProblem | ConvProblem | RecurrenceProblem
Tiles = Any  # of some schedule's `tiles_type`


class ScheduledOp(NamedTuple):
    problems: Callable[[Fused, str, int, Target], Sequence[Problem]]  # of a kernel, in a bucket's stage and rows
    schedules: tuple[Schedule[Any, Any], ...]


SCHEDULED_OPS = {
    MatmulProblem.op: ScheduledOp(matmul.problems, (Matvec(), SkinnyMatmul(), SpecialisedMatmul(), TiledMatmul())),
    IndexedProblem.op: ScheduledOp(indexed.problems, (IndexedMatvec(), SpecialisedGrouped(), GroupedMatmul())),
    AttentionProblem.op: ScheduledOp(attention.problems, (SpecialisedAttention(), TiledAttention())),
    ConvProblem.op: ScheduledOp(recurrent.conv_problems, (TiledConv(),)),
    RecurrenceProblem.op: ScheduledOp(recurrent.problems, (ChunkedRecurrence(), SteppedRecurrence())),
}
SCHEDULES = {schedule.name: schedule for each in SCHEDULED_OPS.values() for schedule in each.schedules}


def emit(fused: Fused, stage: str, rows: int, target: Target) -> list[Call]:
    """Returns the launches that compute a kernel in one bucket."""
    if fused.core:
        chosen = {problem: choose(problem, target) for problem in problems(fused, stage, rows, target)}
        after = []
        if fused.rounding and not all(schedule_of(tiles).rounds(fused, each, tiles) for each, tiles in chosen.items()):
            fused, after = fused.unrounded, [rowwise.emit(fused.part(fused.rounding), rows, target)]
        calls = (schedule_of(tiles).emit(fused, each, tiles, target) for each, tiles in chosen.items())
        return [*chain.from_iterable(calls), *after]
    if fused.nodes[0].op in COLLECTIVES:
        return collectives.emit(fused, target)
    if any(node.traits.kind == "routing" for node in fused.nodes):
        return [routing.emit(fused, rows, target)]
    if ops.dequantises_rows(fused.nodes[0]):
        return [dequantise.emit_lookup(fused, target)]
    precedes_early_attention = (stage, rows) == ("decode", 1) and any(node.op == "write_kv" for node in fused.nodes)
    return [rowwise.emit(fused, rows, target, releases_first=precedes_early_attention)]


def problems(fused: Fused, stage: str, rows: int, target: Target) -> Sequence[Problem]:
    """Returns the problems for which a kernel needs tiles. One with no core has none."""
    return scheduled_op(fused.core).problems(fused, stage, rows, target) if fused.core else []


def scheduled_op(core: Node) -> ScheduledOp:
    return SCHEDULED_OPS[IndexedProblem.op if ops.is_indexed(core) else core.op]


def choose(problem: Problem, target: Target) -> Tiles:
    """Returns the tiles that were measured for the problem, or else the first default."""
    tuned = target.tiles.get(problem.key)
    if tuned and schedule_of(tuned) in _willing(problem, target):
        return tuned
    return next(tiles for each in _willing(problem, target) if (tiles := each.default(problem, target)))


def candidates(problem: Problem, target: Target) -> list[Tiles]:
    found = (tiles for each in _willing(problem, target) for tiles in each.candidates(problem, target))
    return list(dict.fromkeys(found))


def schedule_of(tiles: Tiles) -> Schedule[Any, Any]:
    return next(each for each in SCHEDULES.values() if type(tiles) is each.tiles_type)


def _willing(problem: Problem, target: Target) -> Iterator[Schedule[Any, Any]]:
    return (each for each in SCHEDULED_OPS[problem.op].schedules if not each.declines(problem, target))

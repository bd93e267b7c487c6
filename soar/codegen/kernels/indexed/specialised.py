"""The specialised matmul for experts that have many rows each. Four warps gather a tile's rows of x into its ring."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import sympy

from soar.codegen.kernels.indexed import sorting, sum_picks
from soar.codegen.kernels.indexed.problem import IndexedProblem
from soar.codegen.kernels.matmul import specialised
from soar.codegen.kernels.matmul.problem import MatmulSchedule, Product
from soar.codegen.kernels.matmul.specialised import RingTiles
from soar.codegen.sizes import ceil_div
from soar.codegen.source import Call, Descriptor
from soar.targets import Target

LEAST_ROWS = 64  # of an expert, on average


@dataclass(frozen=True)
class GroupedRingTiles(RingTiles):
    """They are never split."""

    short_m: int = 0  # the rows of a second launch's tiles, which take each expert's rest. See `sorting.Part`.


class SpecialisedGrouped(MatmulSchedule[IndexedProblem, GroupedRingTiles]):
    name = "specialised_grouped"
    tiles_type = GroupedRingTiles

    def declines(self, problem: IndexedProblem, target: Target) -> str | None:
        reasons = {
            "it is for experts": problem.indexing.ids == "constant",
            "it gathers no exceptions": problem.weight_format.has_exceptions,
            f"it takes {LEAST_ROWS} rows or more for each expert": problem.assignments
            < LEAST_ROWS * problem.indexing.experts,
        }
        return specialised.obstacle(problem, target) or next((each for each, holds in reasons.items() if holds), None)

    def default(self, problem: IndexedProblem, target: Target) -> GroupedRingTiles | None:
        """Returns the largest tiles. Decoded weights gain only from those, and only if an expert fills one."""
        largest = next(self.candidates(problem, target))
        fills = problem.assignments >= largest.m * problem.indexing.experts
        return largest if fills or problem.weight_format.has_fp8_input else None

    def candidates(self, problem: IndexedProblem, target: Target) -> Iterator[GroupedRingTiles]:
        for m, n in specialised.shapes(problem):
            k = specialised.STEP_BYTES // problem.x_bytes
            stages = specialised.most_stages(problem, m, n, k, 1, target)
            heights = (each for each in (64, 128) if each < m and problem.weight_format.is_decoded)
            yield from (GroupedRingTiles(m, k, stages, n=n, short_m=each) for each in (*heights, 0))

    def rounded_width(self, tiles: GroupedRingTiles, problem: IndexedProblem) -> int:
        return specialised.half_width(tiles, problem.weight_format)

    def emit_product(
        self, product: Product, problem: IndexedProblem, tiles: GroupedRingTiles, target: Target
    ) -> list[Call]:
        after = []
        if problem.indexing.is_summed:
            product, summing = sum_picks.apart(product, problem.rows, target)
            after.append(summing)
        hooks, (x, weights, *others), count = product
        ids = hooks.weight_parts.stop - 2  # among the others
        sort, lists = sorting.sort(problem, others[ids], count, target)
        described = Descriptor.of(weights, problem.k // problem.weight_format.word_columns)
        calls = [sort]
        for own, part in _launches(tiles, problem, target):
            listing, others[ids] = sorting.list_tiles(problem, lists, own.m, part, count, target)
            jobs = sorting.most_tiles(problem, own.m) * ceil_div(problem.n, own.n)
            source = specialised.source(hooks, own, target.pdl)
            calls += listing, Call(source, sympy.Integer(min(jobs, target.sms)), (x, described, *others, count))
        return calls + after


def _launches(tiles: GroupedRingTiles, problem: IndexedProblem, target: Target) -> list[tuple[RingTiles, sorting.Part]]:
    if not tiles.short_m:
        return [(tiles, sorting.Part())]
    stages = specialised.most_stages(problem, tiles.short_m, tiles.n, tiles.k, 1, target)
    short = replace(tiles, m=tiles.short_m, stages=stages)
    return [(tiles, sorting.Part(tiles.m)), (short, sorting.Part(tiles.m, is_rest=True))]

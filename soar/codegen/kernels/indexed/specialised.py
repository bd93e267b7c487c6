"""The specialised matmul for experts that have many rows each. Four warps gather a tile's rows of x into its ring."""

from collections.abc import Iterator
from dataclasses import dataclass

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
        """Returns the largest tiles. Decoded weights gain only from those, and only if few of them are part-filled."""
        largest = next(self.candidates(problem, target))
        fills = problem.assignments >= 2 * largest.m * problem.indexing.experts
        return largest if fills or problem.weight_format.has_fp8_input else None

    def candidates(self, problem: IndexedProblem, target: Target) -> Iterator[GroupedRingTiles]:
        for m, n in specialised.shapes(problem):
            k = specialised.STEP_BYTES // problem.x_bytes
            yield GroupedRingTiles(m, k, specialised.most_stages(problem, m, n, k, 1, target), n=n)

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
        listing, others[ids] = sorting.list_tiles(problem, lists, tiles.m, count, target)
        described = Descriptor.of(weights, problem.k // problem.weight_format.word_columns)
        jobs = sorting.most_tiles(problem, tiles.m) * ceil_div(problem.n, tiles.n)
        source = specialised.source(hooks, tiles, target.pdl)
        return [
            sort,
            listing,
            Call(source, sympy.Integer(min(jobs, target.sms)), (x, described, *others, count)),
            *after,
        ]

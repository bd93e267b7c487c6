"""The launches that list each expert's assignments for a grouped matmul, and that cut those lists into tiles."""

from functools import cache
from typing import NamedTuple

import sympy

from soar.codegen.kernels.indexed.problem import IndexedProblem
from soar.codegen.sizes import power_of_two
from soar.codegen.source import Call, Scratch, Signature, Source, Value, render
from soar.runtime.artifact.plan import Argument
from soar.targets import Target

SORT_BLOCK, SORT_WARPS = 16384, 16


class Part(NamedTuple):
    """The part of each list that a launch takes. A list's rest is what would fill at most half of a last tall tile."""

    tall: int = 0  # the rows of such a tile, or 0 to take whole lists
    is_rest: bool = False


def most_tiles(problem: IndexedProblem, height: int) -> int:
    """Returns how many tiles the assignments can fill. Each expert's last may hold as little as one."""
    return (problem.assignments + min(problem.indexing.experts, problem.assignments) * (height - 1)) // height


def sort(problem: IndexedProblem, ids: Value, count: Argument, target: Target) -> tuple[Call, Scratch]:
    """Returns the launch, and its lists. Any one expert has room for all the assignments."""
    experts = problem.indexing.experts
    lists = Scratch(sympy.Integer(4 * experts * (1 + problem.assignments)))
    block = 1024 if problem.assignments <= 1024 else SORT_BLOCK
    source = _sort_source(experts, problem.indexing.picks, block, target.pdl)
    return Call(source, sympy.Integer(experts), (ids, lists, count)), lists


def list_tiles(
    problem: IndexedProblem, lists: Scratch, height: int, part: Part, count: Argument, target: Target
) -> tuple[Call, Scratch]:
    """Returns the launch, and its list. A persistent program could not search for each of its tiles in time."""
    most = most_tiles(problem, height)
    tiles = Scratch(sympy.Integer(4 * (1 + most * (1 + height))))
    source = _list_source(problem.indexing.experts, problem.indexing.picks, height, part, target.pdl)
    return Call(source, sympy.Integer(most), (lists, tiles, count)), tiles


@cache
def _sort_source(experts: int, picks: int, block: int, pdl: bool) -> Source:
    signature = Signature("sort_by_expert", dict.fromkeys(("ids_ptr", "lists_ptr", "count_ptr"), "*i32"), pdl)
    warps = min(block // 256, SORT_WARPS)
    return render(
        "indexed/sort_by_expert",
        signature,
        warps,
        experts=experts,
        picks=picks,
        block=block,
        run=4 if block <= 1024 else 16,
    )


@cache
def _list_source(experts: int, picks: int, height: int, part: Part, pdl: bool) -> Source:
    signature = Signature("list_tiles", dict.fromkeys(("lists_ptr", "tiles_ptr", "count_ptr"), "*i32"), pdl)
    sizes = {"experts": experts, "padded_experts": power_of_two(experts), "picks": picks, "height": height}
    return render("indexed/list_tiles", signature, 1, part=part, **sizes)

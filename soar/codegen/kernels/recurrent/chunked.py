"""The schedule for prefill on the tensor cores. It takes a page of tokens at a time, so a snapshot needs no cut."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from itertools import product
from typing import ClassVar

from soar.codegen.hooks import Fused
from soar.codegen.kernels.recurrent.layer import Layer, translate
from soar.codegen.kernels.recurrent.problem import USUAL_PIECES, RecurrenceProblem, step_arguments, step_parameters
from soar.codegen.kernels.recurrent.recurrence import RecurrenceSchedule, tile_values
from soar.codegen.sizes import ceil_div, check_indexable, power_of_two
from soar.codegen.source import ROWS, Call, Scratch, Signature, Source, at_most, pointer_type, render
from soar.runtime.cache.spec import PAGE_TOKENS
from soar.runtime.graph.dtypes import ITEM_BYTES
from soar.targets import Target

MOST_KEYS = 256
# By the dtype of the keys: that of the products' operands, and Triton's precision. A state may outgrow float16.
PRODUCTS = {"bfloat16": ("bfloat16", None), "float16": ("float32", "tf32x3"), "float32": ("float32", "ieee")}


@dataclass(frozen=True)
class ChunkTiles:
    values: int
    warps: int = 4
    stages: int = 3
    apart: ClassVar[bool] = True


class ChunkedRecurrence(RecurrenceSchedule[ChunkTiles]):
    name = "chunked_recurrence"
    tiles_type = ChunkTiles

    def declines(self, problem: RecurrenceProblem, target: Target) -> str | None:
        operands, _ = PRODUCTS[problem.dtype]
        reasons = {
            "it is for prefill": problem.phase != "prefill",
            "it adds in another order than decode": problem.deterministic,
            "it takes one decay for each head": not problem.decays_by_head,
            "float32 does not use the tensor cores": problem.dtype == "float32" and not target.is_interpreted,
            f"it takes keys of up to {2 * MOST_KEYS} bytes": problem.key_size * ITEM_BYTES[operands] > 2 * MOST_KEYS,
        }
        return next((reason for reason, holds in reasons.items() if holds), None)

    def default(self, problem: RecurrenceProblem, target: Target) -> ChunkTiles:
        return _fit(ChunkTiles(1024 if target.is_interpreted else 32), problem)

    def candidates(self, problem: RecurrenceProblem, target: Target) -> Iterator[ChunkTiles]:
        for (values, warps), stages in product(((16, 4), (32, 4), (64, 4), (128, 8)), (2, 3)):
            yield _fit(ChunkTiles(values, warps, stages), problem)

    def emit_core(self, fused: Fused, problem: RecurrenceProblem, tiles: ChunkTiles, target: Target) -> list[Call]:
        layer, operands = translate(fused)
        mix, carry = _sources(layer, problem.dtype, tiles, target.pdl)
        check_indexable(problem.rows, problem.heads * PAGE_TOKENS)
        squares = ROWS * problem.heads * PAGE_TOKENS * ITEM_BYTES[PRODUCTS[problem.dtype][0]]
        scratch = [Scratch(ROWS * problem.heads * 16), *(Scratch(squares) for _ in range(1 + problem.delta))]
        jobs = USUAL_PIECES * problem.heads * ceil_div(problem.value_size, tiles.values)
        return [
            Call(mix, USUAL_PIECES * problem.heads, (*operands, *scratch, *step_arguments("prefill", by_piece=True))),
            Call(carry, at_most(jobs, 4 * target.sms), (*operands, *scratch, *step_arguments("prefill"))),
        ]


def _fit(tiles: ChunkTiles, problem: RecurrenceProblem) -> ChunkTiles:
    return replace(tiles, values=min(tiles.values, power_of_two(max(problem.value_size, 16))))


@cache
def _sources(layer: Layer, dtype: str, tiles: ChunkTiles, pdl: bool) -> tuple[Source, Source]:
    """Returns the kernel that works on every page at once, and the one that carries the state through them."""
    assert layer.recurrence
    (spec, form, _), (operands, precision) = layer.recurrence, PRODUCTS[dtype]
    values = tile_values(layer, power_of_two(max(spec.key_size, 16)), tiles.values)
    values |= {"operands": operands, "precision": precision, "levels": PAGE_TOKENS.bit_length() - 1, "replay_stages": 1}
    squares = dict.fromkeys(["scores_ptr", "solver_ptr"][: 1 + form.delta], pointer_type(operands))
    parameters = layer.parameters | {"factors_ptr": "*fp32"} | squares
    mix = Signature("mix_chunks", parameters | step_parameters(by_piece=True), pdl)
    carry = Signature("recur_chunks", parameters | step_parameters(), pdl)
    sizes = {name: values["constants"][name] for name in ("HEADS", "GROUP", "KEY_SIZE", "BLOCK_K")}
    return (
        render("recurrent/mix_chunks", mix, 4, **values | {"constants": sizes}),
        render("recurrent/chunked", carry, tiles.warps, tiles.stages, **values),
    )

"""The schedule for any recurrence: a program keeps a tile of the state in registers, and takes tokens one by one."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache

from soar.codegen.hooks import Fused
from soar.codegen.kernels.recurrent.conv import conv_constants
from soar.codegen.kernels.recurrent.layer import Layer, translate
from soar.codegen.kernels.recurrent.problem import RecurrenceProblem, step_arguments, step_parameters
from soar.codegen.kernels.recurrent.recurrence import RecurrenceSchedule, tile_values
from soar.codegen.sizes import ceil_div, power_of_two
from soar.codegen.source import ROWS, Call, Signature, Source, at_most, render
from soar.runtime.cache.state_spec import FOLD_TOKENS
from soar.targets import Target

WARP_CELLS = 4096  # of the state, which take half a warp's registers
MOST_WARPS = 4  # with more threads than keys, Triton has each of them convolve every key that it uses
PROGRAMS_AN_SM = 8  # a mixed step may have no decode runs, and programs that only leave take time too


@dataclass(frozen=True)
class StepTiles:
    values: int
    warps: int = 4
    apart: bool = False


class SteppedRecurrence(RecurrenceSchedule[StepTiles]):
    name = "stepped_recurrence"
    tiles_type = StepTiles

    def declines(self, problem: RecurrenceProblem, target: Target) -> None:
        return None

    def default(self, problem: RecurrenceProblem, target: Target) -> StepTiles:
        if target.is_interpreted:
            return fit(StepTiles(1024), problem)
        if problem.phase == "prefill" or problem.deterministic:  # a token's sums then need no barrier
            return fit(StepTiles(32 if problem.key_size <= 64 else 16, warps=1), problem)
        values = fit(StepTiles(128), problem).values
        return fit(StepTiles(values, ceil_div(values * power_of_two(problem.key_size), WARP_CELLS)), problem)

    def candidates(self, problem: RecurrenceProblem, target: Target) -> Iterator[StepTiles]:
        if problem.deterministic:  # another tile would add in another order
            return
        for values, warps in (16, 1), (32, 1), (32, 2), (64, 2), (64, 4), (128, 4):
            yield fit(StepTiles(values, warps), problem)

    def holds_head(self, problem: RecurrenceProblem, tiles: StepTiles) -> bool:
        return tiles.values == problem.value_size

    def emit_core(self, fused: Fused, problem: RecurrenceProblem, tiles: StepTiles, target: Target) -> list[Call]:
        layer, operands = translate(fused)
        jobs = ROWS * problem.heads * ceil_div(problem.value_size, tiles.values)
        source = _source(layer, problem.phase, tiles, target.pdl)
        return [Call(source, at_most(jobs, PROGRAMS_AN_SM * target.sms), (*operands, *step_arguments(problem.phase)))]


def fit(tiles: StepTiles, problem: RecurrenceProblem) -> StepTiles:
    """Returns the nearest tiles that are legal. Only a tile that holds a whole head can take in its norm."""
    most = max(MOST_WARPS * WARP_CELLS // power_of_two(problem.key_size), 1)
    values = min(tiles.values, power_of_two(problem.value_size), most)
    is_cut = problem.normed and values < problem.value_size
    # Prefill stores the values between the parts, so decode must round them too if it is to give the same bits.
    return replace(
        tiles, values=values, apart=tiles.apart or is_cut or problem.phase == "prefill" or problem.deterministic
    )


@cache
def _source(layer: Layer, phase: str, tiles: StepTiles, pdl: bool) -> Source:
    assert layer.recurrence
    values = tile_values(layer, power_of_two(layer.recurrence.spec.key_size), tiles.values)
    if layer.conv:
        values["constants"] |= conv_constants(layer.conv)
    name = ("conv_" if layer.conv else "") + ("recur" if phase == "decode" else "recur_prefill")
    signature = Signature(name, layer.parameters | step_parameters(), pdl)
    return render("recurrent/stepped", signature, tiles.warps, phase=phase, replay_stages=FOLD_TOKENS + 1, **values)

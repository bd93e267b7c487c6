"""The schedule for a convolution alone. A program takes a tile of columns through a run, or a page of one."""

from dataclasses import dataclass
from functools import cache

from soar.codegen.hooks import Fused
from soar.codegen.kernels.recurrent.layer import Conv, Layer, translate
from soar.codegen.kernels.recurrent.problem import USUAL_PIECES, ConvProblem, step_arguments, step_parameters
from soar.codegen.kernels.schedule import Schedule
from soar.codegen.sizes import ceil_div, power_of_two
from soar.codegen.source import ROWS, Call, Signature, Source, at_most, render
from soar.runtime.cache.spec import PAGE_TOKENS
from soar.targets import Target

KEPT_COLUMNS = 1024  # by one program


@dataclass(frozen=True)
class ConvTiles:
    m: int  # tokens at a time
    n: int
    warps: int = 4


class TiledConv(Schedule[ConvProblem, ConvTiles]):
    name = "tiled_conv"
    tiles_type = ConvTiles

    def declines(self, problem: ConvProblem, target: Target) -> None:
        return None

    def default(self, problem: ConvProblem, target: Target) -> ConvTiles:
        if target.is_interpreted:
            return ConvTiles(1 if problem.phase == "decode" else PAGE_TOKENS, min(power_of_two(problem.width), 1024))
        if problem.phase == "decode":
            return ConvTiles(1, 256 if problem.rows <= 16 else 1024)
        return ConvTiles(32, 64)  # with a column for each thread, Triton would lay the tile out as it does the taps

    def candidates(self, problem: ConvProblem, target: Target) -> list[ConvTiles]:
        if problem.phase == "decode":
            return [ConvTiles(1, 256), ConvTiles(1, 1024)]
        return [ConvTiles(16, 64), ConvTiles(32, 64), ConvTiles(64, 64), ConvTiles(32, 128, 8)]

    def emit(self, fused: Fused, problem: ConvProblem, tiles: ConvTiles, target: Target) -> list[Call]:
        layer, operands = translate(fused)
        assert layer.conv
        is_prefill = problem.phase == "prefill"
        jobs = USUAL_PIECES if is_prefill else at_most(ROWS, target.decode_buckets[-1])
        launches = {problem.phase: tiles}
        if is_prefill and layer.conv.spec.reach:
            launches["keep"] = ConvTiles(power_of_two(layer.conv.spec.reach), KEPT_COLUMNS)
        arguments = *operands, *step_arguments(problem.phase, by_piece=is_prefill)
        return [
            Call(_source(layer, name, each, target.pdl), jobs * ceil_div(problem.width, each.n), arguments)
            for name, each in launches.items()
        ]


def emit_by_default(fused: Fused, rows: int, phase: str, target: Target) -> list[Call]:
    """Returns the launches of a convolution that a recurrence leaves to run before it."""
    assert fused.core
    problem, schedule = ConvProblem(rows, phase, fused.core.width), TiledConv()
    return schedule.emit(fused, problem, schedule.default(problem, target), target)


def conv_constants(conv: Conv) -> dict[str, int]:
    return {"WIDTH": conv.spec.width, "REACH": conv.spec.reach}


@cache
def _source(layer: Layer, name: str, tiles: ConvTiles, pdl: bool) -> Source:
    assert layer.conv
    width = layer.conv.spec.width
    constants = conv_constants(layer.conv) | {"BLOCK_M": tiles.m, "BLOCK_N": tiles.n}
    values = {"constants": constants | {"COL_TILES": ceil_div(width, tiles.n)}}
    signature = Signature(f"conv_{name}", layer.parameters | step_parameters(by_piece=name != "decode"), pdl)
    inside = "inside" if width % tiles.n else None
    return render(f"recurrent/conv_{name}", signature, tiles.warps, inside=inside, **values, **layer.template_values())

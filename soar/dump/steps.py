"""What a dump keeps of each pass, and the summary of them all."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from soar.dump.misses import Miss
from soar.planning.bucket_shapes import Bucket
from soar.runtime.artifact.plan import Program

ONE_TOKEN = ("decode", "head", "draw")  # the stages that make a token


@dataclass(frozen=True)
class Step:
    name: str  # as its file has it, such as 03_recognise_rotary
    seconds: float | None
    nodes: int | None = None
    launches: int | None = None  # for one token
    lines: Sequence[str] = ()  # the graph after it; none for a step of planning
    fired: Mapping[str, int] = field(default_factory=dict)
    misses: Sequence[Miss] = ()

    @property
    def cells(self) -> list[str]:
        counts = ["" if count is None else f"{count:,}" for count in (self.nodes, self.launches)]
        return [*counts, "" if self.seconds is None else f"{self.seconds:.2f}"]


def for_one_token(program: Bucket | Program) -> bool:
    return program.stage in ONE_TOKEN and program.rows == 1


def summary_lines(steps: Sequence[Step]) -> Iterator[str]:
    width = max(len(step.name) for step in steps)

    def row(name: str, cells: Iterable[str]) -> str:
        return (name.ljust(width) + "".join(cell.rjust(10) for cell in cells)).rstrip()

    yield row("pass", ["nodes", "launches", "seconds"])
    yield from (row(step.name, step.cells) for step in steps)
    for step in steps:
        if step.fired or step.misses:
            yield from ("", step.name)
            yield from (f"    {rule}: fired {count}x" for rule, count in step.fired.items())
            yield from (f"    {miss}" for miss in step.misses)

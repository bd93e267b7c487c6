"""Records what each pass did, and writes the summary of them all."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from soar.dump.misses import Miss
from soar.planning.bucket_shapes import Bucket
from soar.runtime.artifact.plan import Program

ONE_TOKEN = ("decode", "head", "sample")  # the stages that make a token


@dataclass(frozen=True)
class PassRecord:
    """A dump keeps one record for each graph pass, and for each planning stage of each target."""

    name: str  # as its file has it, such as 03_recognise_rotary
    seconds: float | None
    nodes: int | None = None
    launches: int | None = None  # for one token
    lines: Sequence[str] = ()  # the graph after it; empty for a planning stage
    fired: Mapping[str, int] = field(default_factory=dict)
    misses: Sequence[Miss] = ()

    @property
    def cells(self) -> list[str]:
        """Returns the nodes, launches and seconds as the summary prints them."""
        counts = ["" if count is None else f"{count:,}" for count in (self.nodes, self.launches)]
        return [*counts, "" if self.seconds is None else f"{self.seconds:.2f}"]


def for_one_token(program: Bucket | Program) -> bool:
    """Says whether a program runs when a single sequence decodes one token."""
    return program.stage in ONE_TOKEN and program.rows == 1


def summary_lines(records: Sequence[PassRecord]) -> Iterator[str]:
    """Yields a table of the passes, and then the rules that fired or missed in each."""
    width = max(len(record.name) for record in records)

    def row(name: str, cells: Iterable[str]) -> str:
        return (name.ljust(width) + "".join(cell.rjust(10) for cell in cells)).rstrip()

    yield row("pass", ["nodes", "launches", "seconds"])
    yield from (row(record.name, record.cells) for record in records)
    for record in records:
        if record.fired or record.misses:
            yield from ("", record.name)
            yield from (f"    {rule}: fired {count}x" for rule, count in record.fired.items())
            yield from (f"    {miss}" for miss in record.misses)

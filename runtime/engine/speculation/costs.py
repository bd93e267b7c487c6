"""Models the time of a step by the weights that it reads. It is never measured, so that a run repeats."""

from collections import Counter
from typing import NamedTuple

from soar.runtime.graph import Graph


class WeightReads(NamedTuple):
    """The bytes of a model's matrices, by the share of them that one row reads. That is 1, except for experts."""

    nbytes: dict[float, int]

    @classmethod
    def of(cls, graph: Graph) -> "WeightReads":
        nbytes = Counter[float]()
        for node in (node for node in graph.nodes() if node.op == "linear"):
            _, matrix, *routing = node.inputs
            share = routing[0].width / node.attrs["experts"] if routing else 1.0
            nbytes[share] += sum(part.nbytes for part in matrix.inputs or [matrix])
        return cls(dict(nbytes))

    def by(self, rows: int) -> float:
        """Returns the bytes that so many rows read, if they pick their experts at random."""
        return sum([nbytes * (1 - (1 - share) ** rows) for share, nbytes in self.nbytes.items()])


class StepCosts(NamedTuple):
    """Times, in units of reading the weights that one row of the target needs."""

    target: WeightReads
    drafter: WeightReads
    doubling_rows: int  # whose arithmetic takes one such unit

    def step(self, rows: int) -> float:
        return self._time(self.target, rows)

    def guess(self, drafts: int) -> float:
        """Returns the time to add a token to each of so many drafts."""
        return self._time(self.drafter, drafts)

    def catching_up(self, tokens: int) -> float:
        return self._time(self.drafter, tokens) - self.guess(1)

    def _time(self, reads: WeightReads, rows: int) -> float:
        return (reads.by(rows) + reads.by(1) * rows / self.doubling_rows) / self.target.by(1)

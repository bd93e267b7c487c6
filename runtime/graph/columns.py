"""Column maps: which input column each output column comes from."""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike


class Strided(NamedTuple):
    """A column map as nested loops of (size, stride), the outermost first."""

    offset: int
    loops: tuple[tuple[int, int], ...]

    def expand(self) -> np.ndarray:
        index = np.array([self.offset])
        for size, stride in self.loops:
            index = (index[:, None] + np.arange(size) * stride).ravel()
        return index


class Columns:
    """An immutable column map. Every reshape, transpose, slice and broadcast of a token's values is one of these."""

    def __init__(self, index: ArrayLike) -> None:
        self.index = np.array(index, np.int64).ravel()

    def __len__(self) -> int:
        return len(self.index)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Columns) and np.array_equal(self.index, other.index)

    def __hash__(self) -> int:
        return hash(self.index.tobytes())

    def __repr__(self) -> str:
        if self.strided is None:
            return f"[{', '.join(map(str, self.index[:6]))}, ... of {len(self)}]"
        loops = " ".join(f"{size}x{stride}" for size, stride in self.strided.loops)
        return f"[from {self.strided.offset}: {loops}]"

    @cached_property
    def strided(self) -> Strided | None:
        """The map as nested loops, or None if it is not that regular."""
        index, loops = self.index, []
        while len(index) > 1:
            steps = np.diff(index)
            breaks = np.flatnonzero(steps != steps[0])
            size = int(breaks[0]) + 1 if len(breaks) else len(index)
            loops.append((size, int(steps[0])))
            index = index[::size]
        found = Strided(int(self.index[0]), tuple(reversed(loops)))
        return found if np.array_equal(found.expand(), self.index) else None

    @property
    def step(self) -> int | None:
        """The distance between neighbours, if it is always the same."""
        if self.strided is None or len(self.strided.loops) > 1:
            return None
        return self.strided.loops[0][1] if self.strided.loops else 1

    def to_json(self) -> dict[str, Any]:
        return {"index": self.index.tolist()} if self.strided is None else self.strided._asdict()

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Columns":
        return cls(data["index"] if "index" in data else Strided(**data).expand())

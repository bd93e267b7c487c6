"""What a schedule is: one way to run an op, with a template and a type of tiles of its own."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import ClassVar, Generic, TypeVar

from soar.codegen.hooks import Fused
from soar.codegen.source import Call
from soar.targets import Target

P = TypeVar("P")  # the op's problem: all that a choice of tiles may depend on
T = TypeVar("T")  # the schedule's tiles, a frozen dataclass


class Schedule(ABC, Generic[P, T]):
    name: ClassVar[str]  # in tables of tiles and in `soar explain`
    tiles_type: type[T]

    @abstractmethod
    def declines(self, problem: P, target: Target) -> str | None:
        """Returns the reason why it cannot run the problem, if there is one. Then nothing else is asked of it."""

    @abstractmethod
    def default(self, problem: P, target: Target) -> T | None:
        """Returns the tiles that a rule chooses. None leaves the problem to the next schedule, unless it is tuned."""

    @abstractmethod
    def candidates(self, problem: P, target: Target) -> Iterable[T]:
        """Returns the tiles that are worth timing."""

    def rounds(self, fused: Fused, problem: P, tiles: T) -> bool:
        """Returns whether it can do the kernel's rounding to FP8. If not, a launch of its own does that."""
        return False

    @abstractmethod
    def emit(self, fused: Fused, problem: P, tiles: T, target: Target) -> list[Call]:
        """Returns the launches that compute the kernel."""

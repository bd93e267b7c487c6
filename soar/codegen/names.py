"""Names for a kernel's variables and parameters."""

from collections.abc import Iterable
from itertools import count


class Names:
    """Hands out names, none twice. A role may itself end in a number, so counting each role's uses is not enough."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken = set(taken)

    def fresh(self, role: str) -> str:
        numbered = (f"{role}_{number}" if number > 1 else role for number in count(1))
        name = next(name for name in numbered if name not in self._taken)
        self._taken.add(name)
        return name

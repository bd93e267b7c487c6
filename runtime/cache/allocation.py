"""A sequence's record of what it holds in the cache."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import takewhile
from operator import eq
from typing import Any

from soar.runtime.cache.prefixes import Prefix, PrefixKey

TableWrite = tuple[str, int, list[int]]  # an array of the device's state, an offset in the sequence's row, and words


@dataclass(eq=False, slots=True)
class Allocation:
    """What a sequence holds in the cache. It sets the first four fields, and the cache manager keeps the rest."""

    tokens: list[int]  # the sequence's own list
    salt: str | None = None  # it shares a cached prefix only with those that have the same
    is_kept: bool = False  # it stays cached to its last token, even with prefix caching off
    bookmark: PrefixKey | None = None  # where a kept one ended. One that continues it starts with this.

    prompt_length: int = field(init=False)
    known_tokens: int = 0  # how far its tokens followed the known prefixes when it was admitted
    awaits_hit: bool = False  # whether it was just refused, only because its hit is not yet written
    held: dict[Any, Any] = field(default_factory=dict)  # by group
    prefixes: list[Prefix] = field(default_factory=list)  # that each committed page ends
    capacity: int = 0  # the tokens that it has room for
    next_commit: int = 0  # a commit of fewer tokens would do nothing
    next_slide: int = 0  # nor would a slide to an earlier position
    unsent: list[TableWrite] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)


def common_length(first: Iterable[int], second: Iterable[int]) -> int:
    """Returns the length of the longest prefix that two lists of tokens share."""
    return sum(takewhile(bool, map(eq, first, second)))

"""One choice of one request, from its prompt to its last token."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import takewhile
from operator import eq
from typing import TYPE_CHECKING

from soar.runtime.outputs import Logprob
from soar.runtime.sampling.params import SamplingParams
from soar.runtime.text.detokenizer import Detokenizer

if TYPE_CHECKING:
    from soar.runtime.sampling.grammar import Matcher

# A page's content: the number of the prefix before it, and its own tokens. Keys compare in full, so a hash collision
# is harmless, and numbers are never reused, so a key cannot come to mean another prefix.
Prefix = int | str | None  # before a first page, the salt stands in for the number
PageKey = tuple[Prefix, tuple[int, ...]]


@dataclass(eq=False, slots=True)
class Sequence:
    tokens: list[int]  # the prompt, then the output that the host has read
    params: SamplingParams
    max_length: int  # of prompt and output together
    stop_tokens: frozenset[int] = frozenset()
    seed: int = 0
    choice: int = 0
    detokenizer: Detokenizer | None = None
    salt: str | None = None  # it shares cached pages only with sequences that have the same
    matcher: "Matcher | None" = None  # of its constraint, which has seen the output that the host has read

    # A conversation's
    keeps_kv: bool = False  # in the cache, to the last token, even with prefix caching off
    last_page: PageKey | None = None  # the part-filled one that the turn before left, and then this one's
    first_scored: int = 1  # the position of the first prompt logprob

    # The scheduler's
    in_flight: int = 0  # tokens that the device has been told to draw, and the host has not yet read
    computed: int = 0  # tokens whose KV is in the pool, once the steps sent so far have run
    next_scored: int | None = None  # the first position whose prompt logprob is wanted and not yet asked for
    row: int = -1  # of the device's state, while it runs
    pages: list[int] = field(default_factory=list)
    sent_pages: int = 0  # how many of them the device knows
    prefixes: list[int] = field(default_factory=list)  # the prefix cache's number for each of the first pages
    cached_tokens: int | None = None  # what the cache saved on first admission
    has_borrowed: bool = False  # KV from the cache
    may_borrow: bool = True
    void_draws: int = 0  # in flight from before a restart

    # Derived
    prompt_length: int = field(init=False)
    stages: frozenset[str] = field(init=False)  # of sampling, that its logits need

    # Results
    logprobs: list[dict[int, Logprob]] = field(default_factory=list)
    prompt_logprobs: list[dict[int, Logprob]] = field(default_factory=list)
    finish_reason: str | None = None
    stop_reason: int | str | None = None
    failure: Exception | None = None  # why its finish reason is "error"; a SoarError if the request is at fault

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)
        assert 0 < self.prompt_length < self.max_length
        params = self.params
        scores = params.logprobs is not None or params.prompt_logprobs is not None
        needs = {"adjust": params.adjusts_logits, "filter": params.filters, "draw": True, "logprobs": scores}
        self.stages = frozenset(stage for stage, needed in needs.items() if needed)
        self.score_rest_of_prompt()

    def score_rest_of_prompt(self) -> None:
        """Asks for the prompt logprobs that are wanted and have not been read."""
        position = self.first_scored + len(self.prompt_logprobs)
        wanted = self.params.prompt_logprobs is not None and self.choice == 0 and position < self.prompt_length
        self.next_scored = position if wanted else None

    def append(self, token: int) -> str | None:
        """Adds a drawn token. Returns the reason for finishing, if that was the last."""
        self.tokens.append(token)
        self.in_flight -= 1
        stops = token in self.stop_tokens
        if self.detokenizer and (not stops or self.params.include_stop_str_in_output):
            may_stop = len(self.tokens) - self.prompt_length > self.params.min_tokens
            self.stop_reason = self.detokenizer.add(token, may_stop)
        if stops and token in (self.params.stop_token_ids or ()):
            self.stop_reason = token
        if stops or self.stop_reason is not None:
            return "stop"
        return "length" if len(self.tokens) == self.max_length else None


def common_length(first: Iterable[int], second: Iterable[int]) -> int:
    """How many tokens two lists start with that are the same."""
    return sum(takewhile(bool, map(eq, first, second)))

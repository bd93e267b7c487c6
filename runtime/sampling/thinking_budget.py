"""Ends a thought that has used up its tokens, by masks that allow only the tokens which close it."""

from collections import deque

from soar.runtime.text.chat_detokenizer import ChatDetokenizer


class ThinkingBudget:
    """The budget of one sequence. It lapses when the answer begins."""

    def __init__(self, tokens: int, closing_ids: list[int], detokenizer: ChatDetokenizer) -> None:
        self.tokens, self._closing_ids = tokens, closing_ids
        self._detokenizer, self._reader = detokenizer, detokenizer.scout
        self._forced: deque[int] = deque()
        self._last_closed = 0  # the number of a thought, which a reader may take for open until one more token comes

    @property
    def applies(self) -> bool:
        return not self._reader.has_answered

    def forced_token(self) -> int | None:
        """Returns the token that must follow those that have been read, if any."""
        reader = self._reader
        is_spent = reader.is_reasoning and reader.reasoning_tokens >= self.tokens
        if is_spent and reader.thoughts > self._last_closed and not self._detokenizer.is_inside_a_character:
            self._forced, self._last_closed = deque(self._closing_ids), reader.thoughts
        return self._forced[0] if self._forced else None

    def take(self, token: int) -> None:
        if self._forced and self._forced[0] == token:
            self._forced.popleft()

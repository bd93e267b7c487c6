"""Encodes chats a turn at a time, and remembers the turns. Tokenising a long chat takes longer than its next step.

A tokenizer cuts its text at added tokens before all else. So a cut before one changes no id.
"""

import re
from array import array
from collections.abc import Iterable

from soar.runtime.tokenizer import Tokenizer, check_text

MEMORY_BYTES = 64 << 20  # when it is full, all is forgotten
ENTRY_BYTES = 200


class ChatEncoder:
    """Any thread may use it."""

    def __init__(self, tokenizer: Tokenizer, turn_ends: Iterable[int]) -> None:
        self._backend = tokenizer.backend
        marks = "|".join(map(re.escape, _safe_marks(tokenizer, turn_ends)))
        self._cut = re.compile(f"(?={marks})") if marks else None
        self._known: dict[str, array[int]] = {}
        self._bytes = 0

    def encode(self, text: str) -> list[int]:
        check_text(text)
        if self._bytes > MEMORY_BYTES:
            self._known, self._bytes = {}, 0
        turns, known = self._cut.split(text) if self._cut else [text], self._known
        new = [turn for turn in dict.fromkeys(turns) if turn not in known]
        for turn, encoding in zip(new, self._backend.encode_batch_fast(new, add_special_tokens=False), strict=True):
            known[turn] = array("i", encoding.ids)
            self._bytes += ENTRY_BYTES + len(turn) + 4 * len(encoding)
        return array("i", b"".join(known[turn] for turn in turns)).tolist()


def _safe_marks(tokenizer: Tokenizer, ids: Iterable[int]) -> list[str]:
    """The text of those tokens that are found as themselves, whatever comes before them."""
    added = tokenizer.backend.get_added_tokens_decoder()
    texts = [token.content for token in added.values()]
    return [
        token.content
        for token in (added[each] for each in ids if each in added)
        if not (token.lstrip or token.single_word or token.normalized or token.content[0].isspace())
        and not (token.special and tokenizer.backend.encode_special_tokens)
        and not any(_may_run_into(other, token.content) for other in texts)
    ]


def _may_run_into(other: str, mark: str) -> bool:
    return mark in other[1:] or any(other[1:].endswith(mark[:length]) for length in range(1, len(mark)))

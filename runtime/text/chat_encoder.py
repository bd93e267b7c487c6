"""Encodes chats a turn at a time, and remembers the turns. Tokenising a long chat takes longer than its next step.

A tokenizer cuts its text at added tokens before all else. So a cut before one changes no id.
"""

import re
import sys
from array import array
from collections.abc import Iterable, Iterator

from soar.runtime.errors import TooManyTokensError
from soar.runtime.text.control_tokens import SECRET, unquote
from soar.runtime.text.tokenizer import Tokenizer, check_text

MEMORY_BYTES = 64 << 20  # when it is full, all is forgotten
ENTRY_BYTES = 200


class ChatEncoder:
    """Tokenises rendered chats, with a cache of their turns. Any thread may use it."""

    def __init__(self, tokenizer: Tokenizer, turn_ends: Iterable[int]) -> None:
        self._tokenizer = tokenizer
        marks = "|".join(map(re.escape, _safe_marks(tokenizer, turn_ends)))
        self._cut = re.compile(f"(?={marks})") if marks else None
        self._known: dict[tuple[str | None, str], array[int]] = {}
        self._bytes = 0

    def encode(self, text: str, limit: int = sys.maxsize, salt: str | None = None) -> list[int]:
        """Returns a chat's ids, if at most `limit`. Salts share no turns, since the time would show a hit."""
        check_text(text)
        if self._bytes > MEMORY_BYTES:
            self._known, self._bytes = {}, 0
        turns = self._cut.split(text) if self._cut else [text]
        known = self._known  # another thread may replace it
        new = [turn for turn in dict.fromkeys(turns) if (salt, turn) not in known]
        self._tokenizer.check_length(unquote("".join(new)), limit)
        for turn, ids in self._encode_each(new):
            known[salt, turn] = array("i", ids)
            self._bytes += ENTRY_BYTES + len(turn) + len(salt or "") + 4 * len(ids)
        if (length := sum(len(known[salt, turn]) for turn in turns)) > limit:
            raise TooManyTokensError(length, limit)
        return array("i", b"".join(known[salt, turn] for turn in turns)).tolist()

    def _encode_each(self, turns: list[str]) -> Iterator[tuple[str, list[int]]]:
        plain = [turn for turn in turns if SECRET not in turn]
        encodings = self._tokenizer.backend.encode_batch_fast(plain, add_special_tokens=False)
        yield from zip(plain, (encoding.ids for encoding in encodings), strict=True)
        yield from ((turn, self._tokenizer.encode_quoted(turn)) for turn in turns if SECRET in turn)


def _safe_marks(tokenizer: Tokenizer, ids: Iterable[int]) -> list[str]:
    """Returns the text of those tokens that are found as themselves, whatever comes before them."""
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

"""Logprobs in the API's three shapes: for completions, for chat, and vLLM's for a prompt."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import Any

from soar.runtime.outputs import Logprob
from soar.runtime.text.tokenizer import Tokenizer

LOWEST = -9999.0  # JSON has no infinity

Entries = dict[int, Logprob]  # of one position; its own token comes first


class LogprobWriter:
    """Formats one reply's logprobs, and names their tokens."""

    def __init__(self, tokenizer: Tokenizer | None, as_ids: bool, skip_special_tokens: bool) -> None:
        self._tokenizer, self._as_ids, self._skip_special = tokenizer, as_ids, skip_special_tokens

    def for_completion(
        self, tokens: list[int], positions: Sequence[Entries | None], offset: int, echo: str = ""
    ) -> tuple[dict[str, list[Any]], int]:
        """Returns the logprobs, and the text's offset after them. `echo` is the tokens' text, for a prompt."""
        *offsets, end = accumulate(tokens, partial(self._offset_after, echo), initial=offset)
        pairs = zip(tokens, positions, strict=True)
        return {
            "tokens": [self._name(token) for token in tokens],
            "token_logprobs": [entries and _finite(entries[token]) for token, entries in pairs],
            "top_logprobs": [entries and self._by_name(entries) for entries in positions],
            "text_offset": offsets,
        }, end

    def for_chat(self, tokens: list[int], positions: Sequence[Entries], top: int) -> dict[str, Any]:
        content = []
        for token, entries in zip(tokens, positions, strict=True):
            likeliest = sorted(entries.items(), key=lambda pair: -pair[1].logprob)[:top]
            others = [self._chat_entry(*pair) for pair in likeliest]
            content.append(self._chat_entry(token, entries[token]) | {"top_logprobs": others})
        return {"content": content}

    def for_prompt(self, positions: list[Entries]) -> list[dict[int, Any] | None]:
        def describe(token: int, entry: Logprob) -> dict[str, Any]:
            return {"logprob": _finite(entry), "rank": entry.rank, "decoded_token": self._name(token)}

        return [None, *({token: describe(token, entry) for token, entry in each.items()} for each in positions)]

    def _chat_entry(self, token: int, entry: Logprob) -> dict[str, Any]:
        return {"token": self._name(token), "logprob": _finite(entry), "bytes": list(self._bytes(token))}

    def _by_name(self, entries: Entries) -> dict[str, float]:
        """Keys the logprobs by token name. Two tokens may be spelled alike, and neither may hide the other."""
        named: dict[str, float] = {}
        for token, entry in entries.items():
            name = self._name(token)
            named[f"token_id:{token}" if name in named else name] = _finite(entry)
        return named

    def _name(self, token: int) -> str:
        spelling = b"" if self._as_ids else self._bytes(token)
        try:
            return spelling.decode() or f"token_id:{token}"
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)

    def _bytes(self, token: int, skip_special: bool = False) -> bytes:
        return self._tokenizer.token_bytes(token, skip_special) if self._tokenizer else b""

    def _offset_after(self, echo: str, offset: int, token: int) -> int:
        """Steps over a token. A prompt may spell out a special one, and may lack its tokenizer's first space."""
        spelling = self._bytes(token)
        if not echo.startswith(spelling.decode(errors="replace"), offset):
            spelling = self._bytes(token, self._skip_special)
        if echo and not echo.startswith(" ", offset):
            spelling = spelling.removeprefix(b" ")
        return offset + sum(byte & 0xC0 != 0x80 for byte in spelling)  # the characters that begin in it


def _finite(entry: Logprob) -> float:
    return max(entry.logprob, LOWEST)

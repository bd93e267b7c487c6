"""Builds a reply's text one token at a time, and finds stop strings in it.

It works on each token's bytes. The tokenizers library's DecodeStream repeats the prompt if that ends inside a
character, and cannot be flushed.
"""

import codecs
from collections.abc import Collection, Sequence

from soar.runtime.text.tokenizer import Tokenizer

MAX_PARTIAL_BYTES = 3  # of an unfinished UTF-8 character
SURROGATES = range(0xD800, 0xE000)  # which no decoded text holds


class Detokenizer:
    """The text of one reply. It holds back what could still grow into a stop string."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt_ids: Sequence[int],
        *,
        stop: Sequence[str] = (),
        skip_special_tokens: bool = True,
        include_stop_str_in_output: bool = False,
        keep_first_space: bool = False,
        marked: Collection[int] = (),
    ) -> None:
        self._tokenizer = tokenizer
        self._skip_special = skip_special_tokens
        self._stand_ins = _stand_ins(tokenizer, stop, marked) if skip_special_tokens else {}
        self._unseen = dict.fromkeys(map(ord, self._stand_ins.values()))  # a table for str.translate
        self._stops = {form: string for string in stop if string for form in (self._with_stand_ins(string), string)}
        self._stop_initials = {form[0] for form in self._stops}
        self._include_stop = include_stop_str_in_output
        self.pieces: list[str] = []  # of the text that is safe to show, with stand-ins; the list only grows
        self._held = ""  # the end of the text, while it could still grow into a stop string
        self._finished = False
        has_text = any(tokenizer.token_bytes(token, skip_special_tokens) for token in prompt_ids)
        self._at_start = not (has_text or keep_first_space)
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        for token in prompt_ids[-MAX_PARTIAL_BYTES:]:  # a character that the prompt leaves open goes to the reply
            self._utf8.decode(tokenizer.token_bytes(token, skip_special_tokens))

    @property
    def text(self) -> str:
        """The text that is safe to show. After a stop or `finish`, it is the whole reply."""
        return "".join(self.pieces).translate(self._unseen)

    @property
    def is_inside_a_character(self) -> bool:
        return bool(self._utf8.getstate()[0])

    def text_between(self, start: int, stop: int) -> str:
        """Returns the text of some pieces."""
        text = "".join(self.pieces[start:stop])
        return text.translate(self._unseen) if self._unseen and not text.isascii() else text

    def add(self, token_id: int, check_stop: bool = True) -> str | None:
        """Takes one generated token. Returns the stop string that it completes, if any, and then takes no more."""
        if self._finished:
            return None
        return self._take(self._decode(token_id) or self._stand_ins.get(token_id, ""), check_stop)

    def _take(self, new: str, check_stop: bool) -> str | None:
        if not self._stops:
            self.pieces.append(new)
            return None
        window = self._held + new
        if check_stop and (match := self._find_stop(window)):
            start, stop = match
            self.pieces.append(window[: start + len(stop) if self._include_stop else start])
            self._finished = True
            return self._stops[stop]
        safe = self._safe_length(window)
        self.pieces.append(window[:safe])
        self._held = window[safe:]
        return None

    def finish(self) -> None:
        """Shows what was held back. An unfinished character becomes U+FFFD."""
        if not self._finished:
            self.pieces.append(self._held + self._utf8.decode(b"", final=True))
            self._finished = True

    def _with_stand_ins(self, stop: str) -> str:
        for token_id, stand_in in self._stand_ins.items():
            stop = stop.replace(self._tokenizer.backend.id_to_token(token_id) or "", stand_in)
        return stop

    def _decode(self, token_id: int) -> str:
        piece = self._tokenizer.token_bytes(token_id, self._skip_special)
        if self._at_start and piece:
            self._at_start = False
            alone = self._tokenizer.decode([token_id], self._skip_special)
            if "\ufffd" not in alone:
                return alone  # with no text before it, SentencePiece drops the leading space
        return self._utf8.decode(piece)

    def _find_stop(self, window: str) -> tuple[int, str] | None:
        """Returns the earliest stop string that ends in the new text; of two that start together, the shorter."""
        matches = [(window.find(stop, max(0, len(self._held) - len(stop) + 1)), stop) for stop in self._stops]
        return min((match for match in matches if match[0] >= 0), default=None)

    def _safe_length(self, window: str) -> int:
        for start, letter in enumerate(window):
            if letter in self._stop_initials and any(stop.startswith(window[start:]) for stop in self._stops):
                return start
        return len(window)


def _stand_ins(tokenizer: Tokenizer, stops: Sequence[str], marked: Collection[int]) -> dict[int, str]:
    """Returns a character for each special token that is marked, or that a stop string spells. Skipped, it has none."""
    text = "\0".join(stops)
    spelled = [token_id for name, token_id in tokenizer.special_ids.items() if name in text] if stops else []
    return dict(zip([*marked, *spelled], map(chr, SURROGATES), strict=False))

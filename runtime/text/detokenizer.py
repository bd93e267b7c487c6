"""Builds a reply's text one token at a time, and finds stop strings in it.

It works on each token's bytes. The tokenizers library's DecodeStream repeats the prompt if that ends inside a
character, and cannot be flushed.
"""

import codecs
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

from soar.runtime.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from soar.runtime.reading.reader import ReplyReader

MAX_PARTIAL_BYTES = 3  # of an unfinished UTF-8 character
SURROGATES = range(0xD800, 0xE000)  # which no decoded text holds


class Detokenizer:
    """The text of one reply. It holds back what could still grow into a stop string.

    With a reader, stop strings apply only to the answer. The reader sees `markers` even if special tokens are skipped.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt_ids: Sequence[int],
        *,
        stop: Sequence[str] = (),
        skip_special_tokens: bool = True,
        include_stop_str_in_output: bool = False,
        keep_first_space: bool = False,
        reader: "ReplyReader | None" = None,
        markers: Collection[int] = (),
    ) -> None:
        self._tokenizer, self.reader = tokenizer, reader
        self._skip_special = skip_special_tokens
        self._stand_ins = _stand_ins(tokenizer, stop, markers) if skip_special_tokens else {}
        # Tables for str.translate
        self._unseen = dict.fromkeys(map(ord, self._stand_ins.values()))
        self._spelled = {
            ord(stand_in): tokenizer.backend.id_to_token(token) if token in markers else ""
            for token, stand_in in self._stand_ins.items()
        }
        self._unplaced = ""  # the end of the text, while the reader cannot tell whether the answer starts in it
        self._stops = {form: string for string in stop if string for form in (self._with_stand_ins(string), string)}
        self._stop_initials = {form[0] for form in self._stops}
        self._include_stop = include_stop_str_in_output
        self.pieces: list[str] = []  # of the text that is safe to show; the list only grows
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
        return "".join(self.pieces)

    @property
    def is_inside_a_character(self) -> bool:
        return bool(self._utf8.getstate()[0])

    def add(self, token_id: int, check_stop: bool = True) -> str | None:
        """Takes one generated token. Returns the stop string that it completes, if any, and then takes no more."""
        if self._finished:
            return None
        new = self._decode(token_id) or self._stand_ins.get(token_id, "")
        if self.reader and not self.reader.has_answered and not (new := self._lead(self.reader, new)):
            return None
        if not self._stops:
            self._show(new)
            return None
        window = self._held + new
        if check_stop and (match := self._find_stop(window)):
            start, stop = match
            self._end(window[: start + len(stop) if self._include_stop else start], self._stops[stop])
            return self._stops[stop]
        safe = self._safe_length(window)
        self._show(window[:safe])
        self._held = window[safe:]
        return None

    def finish(self, is_complete: bool = False) -> None:
        """Shows what was held back. An unfinished character becomes U+FFFD. A complete reply has had its end token."""
        if not self._finished:
            self._end(self._held + self._utf8.decode(b"", final=True), "" if is_complete else None)

    def _end(self, text: str, ending: str | None) -> None:
        self._finished = True
        self._show_thought(self._unplaced)
        self._show(text)
        if self.reader:
            self.reader.finish(ending)

    def _lead(self, reader: "ReplyReader", new: str) -> str:
        """Gives the reader text that may come before the answer, and returns the part that does not."""
        text, answer = self._unplaced + new, reader.lead(new.translate(self._spelled))
        start, left = len(text), len(answer) if reader.has_answered else reader.held
        while start and left > 0:
            start -= 1
            left -= len(text[start].translate(self._spelled))
        self._show_thought(text[:start])
        self._unplaced = "" if reader.has_answered else text[start:]
        return text[start:] if reader.has_answered else ""

    def _show_thought(self, text: str) -> None:
        """A constrained reply's text is its answer alone, so that it satisfies the constraint."""
        if text and self.reader and not self.reader.setting.is_constrained:
            self.pieces.append(text.translate(self._unseen))

    def _show(self, text: str) -> None:
        self.pieces.append(text.translate(self._unseen) if self._unseen else text)
        if self.reader:
            self.reader.feed(text.translate(self._spelled) if self._spelled else text)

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


def _stand_ins(tokenizer: Tokenizer, stops: Sequence[str], markers: Collection[int]) -> dict[int, str]:
    """Returns a character for each marker and each special token that a stop string spells, which have no text."""
    text = "\0".join(stops)
    spelled = [token_id for name, token_id in tokenizer.special_ids.items() if name in text] if stops else []
    return dict(zip([*markers, *spelled], map(chr, SURROGATES), strict=False))

"""The text of a reply to a chat, which has a thought, an answer and calls."""

import sys
from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, Any

from soar.runtime.reading.events import Event
from soar.runtime.text.detokenizer import Detokenizer
from soar.runtime.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from soar.runtime.reading.reader import ReplyReader


class ChatDetokenizer(Detokenizer):
    """Applies stop strings only to the answer, and splits the text into events.

    It has two readers. `scout` runs with the engine, and only until the answer begins. The other runs on the thread
    that takes the text, so it costs the engine nothing, and reads many tokens at once when that thread lags.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt_ids: Sequence[int],
        make_reader: Callable[[], "ReplyReader"],
        markers: Collection[int],
        **options: Any,
    ) -> None:
        super().__init__(tokenizer, prompt_ids, marked=markers, **options)
        self.scout, self._reader = make_reader(), make_reader()
        self._spelled = {  # a table for str.translate
            ord(stand_in): tokenizer.backend.id_to_token(token) if token in markers else ""
            for token, stand_in in self._stand_ins.items()
        }
        self._pieces_read = 0
        self._has_read_all = False
        # A constrained reply's text is its answer alone, so that it satisfies the constraint.
        self._hides_thought = self.scout.setting.is_constrained and not self.scout.has_answered
        self._first_shown = sys.maxsize if self._hides_thought else 0

    def text_between(self, start: int, stop: int) -> str:
        return super().text_between(max(start, self._first_shown), stop)

    def events(self, pieces: int, finish_reason: str | None, stop_string: str) -> list[Event]:
        """Reads up to so many pieces, and returns the list of all events, which only grows."""
        if not self._has_read_all:
            text, self._pieces_read = "".join(self.pieces[self._pieces_read : pieces]), pieces
            self._reader.feed(self._with_markers(text))
            if finish_reason:
                self._reader.finish(stop_string if finish_reason == "stop" else None)
                self._has_read_all = True
        return self._reader.events

    def _take(self, new: str, check_stop: bool) -> str | None:
        scout = self.scout
        if scout.has_answered:
            return super()._take(new, check_stop)
        text = self._held + new
        left = scout.lead(self._with_markers(new))
        start = len(text)
        while start and left > 0:  # what the scout has not placed may be the answer's
            start -= 1
            left -= len(self._with_markers(text[start]))
        self.pieces.append(text[:start])
        self._held = text[start:]
        return self._start_answer(check_stop) if scout.has_answered else None

    def finish(self) -> None:
        if not (self._finished or self.scout.has_answered or self.scout.is_reasoning):
            self._start_answer(check_stop=True)  # what is held was all of it
        super().finish()

    def _start_answer(self, check_stop: bool) -> str | None:
        if self._hides_thought:
            self._first_shown = len(self.pieces)
        answer, self._held = self._held, ""
        return super()._take(answer, check_stop)

    def _with_markers(self, text: str) -> str:
        return text if text.isascii() else text.translate(self._spelled)

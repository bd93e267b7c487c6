"""Drops the white space that markup leaves at the two ends of a text, while the text grows."""

from string import whitespace


class Trimmer:
    """One text of a reply, which markup may interrupt. It holds white space until it knows that words follow."""

    def __init__(self, holds_spaces: bool = True) -> None:
        self._holds_spaces = holds_spaces
        self._spaces: list[str] = []
        self.has_begun = self._follows_markup = False
        self._stripped = ""  # the characters that are dropped until words come

    def pass_markup(self) -> None:
        self._follows_markup = True
        self._stripped = self._stripped if self.has_begun else whitespace

    def start_another(self, join: str, stripped: str = whitespace) -> None:
        """Starts a region, which `join` parts from any that came before."""
        self._spaces, self._stripped = [join] * self.has_begun, stripped

    def add(self, text: str) -> str:
        """Returns the text that is settled."""
        text = text.lstrip(self._stripped)
        settled = text.rstrip() if self._holds_spaces else text
        before = ""
        if settled:
            before = "".join(self._spaces) if self.has_begun or self._stripped != whitespace else ""
            self._spaces, self.has_begun, self._follows_markup, self._stripped = [], True, False, ""
        self._spaces.append(text[len(settled) :])
        return before + settled

    def skip(self, text: str) -> None:
        """Passes over text of the prompt."""
        self.add(text)
        self._spaces = []

    def release(self) -> str:
        """Returns the white space that it holds, unless markup followed the last words."""
        spaces, self._spaces = "".join(self._spaces), []
        return "" if self._follows_markup or self._stripped else spaces

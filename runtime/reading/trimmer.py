"""Drops the white space that markup leaves at the two ends of a text, while the text grows."""


class Trimmer:
    """One text of a reply, which markup may interrupt. It holds white space until it knows that words follow."""

    def __init__(self, holds_spaces: bool = True) -> None:
        self._holds_spaces = holds_spaces
        self._spaces: list[str] = []
        self.has_begun = self._follows_markup = self._strips = False

    def pass_markup(self) -> None:
        self._follows_markup = True
        self._strips = self._strips or not self.has_begun

    def start_another(self, join: str) -> None:
        """Starts a region, which `join` parts from any that came before."""
        self._spaces, self._strips = [join] * self.has_begun, True

    def add(self, text: str) -> str:
        """Returns the text that is settled."""
        text = text.lstrip() if self._strips else text
        settled = text.rstrip() if self._holds_spaces else text
        before = ""
        if settled:
            before = "".join(self._spaces) if self.has_begun or not self._strips else ""
            self._spaces, self.has_begun, self._follows_markup, self._strips = [], True, False, False
        self._spaces.append(text[len(settled) :])
        return before + settled

    def skip(self, text: str) -> None:
        """Passes over text of the prompt."""
        self.add(text)
        self._spaces = []

    def finish(self) -> str:
        """Returns the white space at the end, unless markup followed the last words."""
        return "" if self._follows_markup or self._strips else "".join(self._spaces)

"""Prints each check as it ends, and stops at the first that fails."""


class Departure(Exception):
    """A check has failed. The message names the pass or the kernel."""


class Findings:
    """The report of one run of `soar verify`."""

    def __init__(self) -> None:
        self.unchecked: list[str] = []

    def heading(self, text: str) -> None:
        print(f"\n{text}", flush=True)

    def record(self, kind: str, name: str, agrees: bool, detail: str) -> None:
        if not agrees:
            raise self.departure(kind, name, detail)
        self.agree(name, detail)

    def agree(self, name: str, detail: str) -> None:
        self._line("ok", name, detail)

    def departure(self, kind: str, name: str, detail: str) -> Departure:
        self._line("DEPARTS", name, detail)
        return Departure(f"{kind} {name}")

    def note(self, name: str, detail: str) -> None:
        self._line("", name, detail)

    def skip(self, name: str, reason: str) -> None:
        self._line("UNCHECKED", name, reason)
        self.unchecked.append(name)

    def _line(self, verdict: str, name: str, detail: str) -> None:
        print(f"  {verdict:10}{name:36} {detail}", flush=True)


def cause(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}"

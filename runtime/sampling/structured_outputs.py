"""What a reply must look like. Names are vLLM's."""

from dataclasses import dataclass
from typing import Any, Self

from soar.runtime.errors import SoarError

KINDS = ("json", "regex", "choice", "grammar", "json_object")


@dataclass(frozen=True, kw_only=True)
class StructuredOutputsParams:
    """A constraint on a reply. It takes exactly one of the first five fields."""

    json: dict[str, Any] | str | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    json_object: bool | None = None
    disable_any_whitespace: bool = False
    strict: bool = True  # a keyword of the schema that cannot be enforced is refused, and otherwise passed over

    def __new__(cls, /, **given: Any) -> Self:
        if unknown := sorted(given.keys() - cls.__dataclass_fields__.keys()):
            known = ", ".join(cls.__dataclass_fields__)
            raise SoarError(f"structured_outputs does not take {', '.join(unknown)}. It takes {known}.")
        return super().__new__(cls)

    def __post_init__(self) -> None:
        are_strings = isinstance(self.choice, list | tuple) and all(isinstance(each, str) for each in self.choice)
        for name, is_valid, words in (
            ("json", isinstance(self.json, dict | str), "a JSON schema, as a dict or a string"),
            ("regex", isinstance(self.regex, str), "a string"),
            ("choice", are_strings and self.choice, "a list of one or more strings"),
            ("grammar", isinstance(self.grammar, str), "a string"),
            ("json_object", isinstance(self.json_object, bool), "True or False"),
            ("disable_any_whitespace", isinstance(self.disable_any_whitespace, bool), "True or False"),
            ("strict", isinstance(self.strict, bool), "True or False"),
        ):
            if getattr(self, name) is not None and not is_valid:
                raise SoarError(f"In structured_outputs, {name} must be {words}.")
        if sum(getattr(self, kind) not in (None, False) for kind in KINDS) != 1:
            raise SoarError(f"structured_outputs takes exactly one of {', '.join(KINDS)}.")

    @property
    def schema(self) -> dict[str, Any] | str | None:
        return {"type": "object"} if self.json_object else self.json

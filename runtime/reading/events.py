"""What a reply is made of: the events that a reader finds as it grows, and the parts that they add up to."""

import uuid
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any


@dataclass(slots=True)
class Reasoning:
    """Text of the model's thought."""

    text: str


@dataclass(slots=True)
class Content:
    """Text of the answer."""

    text: str


@dataclass(slots=True)
class CallStart:
    """The start of a tool call. Only its `Arguments` come before its `CallEnd`."""

    name: str
    is_custom: bool = False  # then its arguments are free text, and otherwise a JSON object
    id: str = field(default_factory=lambda: f"call_{uuid.uuid4().hex[:24]}", compare=False)


@dataclass(slots=True)
class Arguments:
    """More of the open call's arguments."""

    text: str


@dataclass(slots=True)
class CallEnd:
    """The end of a call. One that was cut short or is malformed is broken, and its arguments are then never JSON."""

    broken_text: str | None = None  # a broken call as the model wrote it


Event = Reasoning | Content | CallStart | Arguments | CallEnd


@dataclass(slots=True)
class Call:
    """A whole tool call."""

    name: str
    arguments: str
    is_custom: bool = False
    id: str = field(default="", compare=False)

    def as_openai(self) -> dict[str, Any]:
        if self.is_custom:
            return {"id": self.id, "type": "custom", "custom": {"name": self.name, "input": self.arguments}}
        return {"id": self.id, "type": "function", "function": {"name": self.name, "arguments": self.arguments}}


Part = Reasoning | Content | Call


def gather(events: Iterable[Event]) -> list[Part]:
    """Returns the parts of a whole reply, in order. A broken call is content, as the model wrote it."""
    pieces: list[Part] = []
    start, arguments = CallStart(""), list[str]()
    for event in events:
        match event:
            case CallStart():
                start, arguments = event, []
            case Arguments(text):
                arguments.append(text)
            case CallEnd(None):
                pieces.append(Call(start.name, "".join(arguments), start.is_custom, start.id))
            case CallEnd(str(text)):
                pieces.append(Content(text))
            case Reasoning() | Content():
                pieces.append(event)
    parts: list[Part] = []
    for kind, grouped in groupby(pieces, type):
        run: list[Any] = list(grouped)
        parts += run if kind is Call else [kind("".join(each.text for each in run))]
    return parts

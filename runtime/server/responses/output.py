"""The items of a response's output, each with the events that open it, add to it and close it."""

import uuid
from collections.abc import Iterator
from typing import Any, ClassVar

from soar.runtime.server.responses.tools import ToolName

Fields = dict[str, Any]


class OutputItem:
    """An item whose text grows. Its events lack their sequence numbers."""

    TYPE: ClassVar[str]
    ID_PREFIX: ClassVar[str]
    TEXT_EVENTS: ClassVar[str]  # the type of its text's events, before .delta and .done
    TEXT_KEY: ClassVar[str]

    def __init__(self, index: int) -> None:
        self.index, self.id = index, f"{self.ID_PREFIX}_{uuid.uuid4().hex}"
        self.status = "in_progress"
        self.pieces: list[str] = []

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    def as_json(self) -> Fields:
        return {"id": self.id, "type": self.TYPE, "status": self.status}

    def opening_events(self) -> Iterator[Fields]:
        yield self._item_event("added", self.as_json())

    def closing_events(self) -> Iterator[Fields]:
        yield self._item_event("done", self.as_json())

    def text_event(self, stage: str) -> Fields:
        """Returns an event about its text, without the text."""
        return {"type": f"{self.TEXT_EVENTS}.{stage}", "item_id": self.id, "output_index": self.index}

    def _item_event(self, stage: str, item: Fields) -> Fields:
        return {"type": f"response.output_item.{stage}", "output_index": self.index, "item": item}


class TextItem(OutputItem):
    """An item whose text is the one part of its content."""

    TEXT_KEY = "text"

    def as_json(self) -> Fields:
        return super().as_json() | {"content": [self._part()]}

    def opening_events(self) -> Iterator[Fields]:
        yield self._item_event("added", self.as_json() | {"content": []})
        yield self._part_event("added")

    def closing_events(self) -> Iterator[Fields]:
        yield self.text_event("done") | {self.TEXT_KEY: self.text}
        yield self._part_event("done")
        yield from super().closing_events()

    def text_event(self, stage: str) -> Fields:
        return super().text_event(stage) | {"content_index": 0}

    def _part_event(self, stage: str) -> Fields:
        place = {"item_id": self.id, "output_index": self.index, "content_index": 0}
        return {"type": f"response.content_part.{stage}", **place, "part": self._part()}

    def _part(self) -> Fields:
        raise NotImplementedError


class ReasoningItem(TextItem):
    """A thought. It is given whole, so it has neither a summary nor an encrypted form."""

    TYPE, ID_PREFIX, TEXT_EVENTS = "reasoning", "rs", "response.reasoning_text"

    def as_json(self) -> Fields:
        return super().as_json() | {"summary": []}

    def _part(self) -> Fields:
        return {"type": "reasoning_text", "text": self.text}


class MessageItem(TextItem):
    """Text of the answer."""

    TYPE, ID_PREFIX, TEXT_EVENTS = "message", "msg", "response.output_text"

    def as_json(self) -> Fields:
        return super().as_json() | {"role": "assistant"}

    def text_event(self, stage: str) -> Fields:
        return super().text_event(stage) | {"logprobs": []}

    def _part(self) -> Fields:
        return {"type": "output_text", "text": self.text, "annotations": [], "logprobs": []}


class CallItem(OutputItem):
    """A tool call. Clients run one when its item is done, whatever its status."""

    def __init__(self, index: int, tool: ToolName, call_id: str) -> None:
        super().__init__(index)
        self._tool, self._call_id = tool, call_id

    def as_json(self) -> Fields:
        namespace = {"namespace": self._tool.namespace} if self._tool.namespace else {}
        call = {"call_id": self._call_id, "name": self._tool.name, **namespace, self.TEXT_KEY: self.text}
        return super().as_json() | call

    def closing_events(self) -> Iterator[Fields]:
        if self.status == "completed":
            yield self.text_event("done") | {"name": self._tool.name, self.TEXT_KEY: self.text}
        if not self.could_be_mistaken:
            yield from super().closing_events()

    @property
    def could_be_mistaken(self) -> bool:
        """Whether it is broken, and a client that was told that it is done might still run it."""
        return False


class FunctionCallItem(CallItem):
    """A call with JSON for arguments. A broken one's do not parse, and agents tell the model so."""

    TYPE, ID_PREFIX = "function_call", "fc"
    TEXT_EVENTS, TEXT_KEY = "response.function_call_arguments", "arguments"


class CustomCallItem(CallItem):
    """A call with free text for input, in which nothing shows that it is broken."""

    TYPE, ID_PREFIX = "custom_tool_call", "ctc"
    TEXT_EVENTS, TEXT_KEY = "response.custom_tool_call_input", "input"

    @property
    def could_be_mistaken(self) -> bool:
        return self.status == "incomplete"

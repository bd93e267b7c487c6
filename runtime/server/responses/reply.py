"""The response of /v1/responses, whole or as typed events."""

import time
import uuid
from collections.abc import Iterable
from json.encoder import encode_basestring_ascii
from typing import Any

from soar.runtime.engine.request import Request
from soar.runtime.outputs import CompletionOutput
from soar.runtime.reading.events import Arguments, Call, CallEnd, CallStart, Content, Event, Part, Reasoning
from soar.runtime.server.errors import RESPONSES_PATH, ApiError, named_event
from soar.runtime.server.protocol import ChatRequest
from soar.runtime.server.responses.output import (
    CallItem,
    CustomCallItem,
    Fields,
    FunctionCallItem,
    MessageItem,
    OutputItem,
    ReasoningItem,
)
from soar.runtime.server.responses.tools import ToolName
from soar.runtime.server.translation import TranslatedReply
from soar.runtime.text.tokenizer import Tokenizer


class ResponsesReply(TranslatedReply):
    """Writes a reply as output items. `echoed` has the fields of the request that a response repeats."""

    def __init__(
        self,
        echoed: Fields,
        tool_names: dict[str, ToolName],
        body: ChatRequest,
        model: str,
        tokenizer: Tokenizer | None,
        requests: list[Request],
    ) -> None:
        super().__init__(body, model, tokenizer, requests)
        params = requests[0].sequences[0].params
        self._head = echoed | {
            "id": body.request_id or f"resp_{uuid.uuid4().hex}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "temperature": params.temperature,
            "top_p": params.top_p,
            "background": False,
            "previous_response_id": None,
            "store": False,
            "truncation": "disabled",
        }
        self._tool_names = tool_names
        self._items: list[OutputItem] = []
        self._open: OutputItem | None = None
        self._delta_opening = ""  # what all the deltas of the open item start with
        self._sent = 0  # events

    def error_events(self, error: ApiError) -> str:
        """Ends the response as failed, and adds an `error` event, since OpenAI's SDK raises only for that."""
        events = "" if self._sent else self._first_events()
        if self._open:
            self._open.status = "incomplete"
        failure = {"code": "invalid_prompt" if error.status < 500 else "server_error", "message": error.message}
        events += self._response_event("failed", self._response("failed") | {"error": failure})
        return events + error.events(RESPONSES_PATH, self._sent)

    def _whole(self, parts: list[Part], output: CompletionOutput) -> dict[str, Any]:
        for part in parts:
            item = self._new_item(part)
            item.pieces.append(part.arguments if isinstance(part, Call) else part.text)
            item.status = "completed"
        if parts and not isinstance(parts[-1], Call):
            self._items[-1].status = _status_after(output)
        if self._lacks_answer(output):
            self._new_item(Content("")).status = "completed"
        return self._final_response(output)

    def _first_events(self) -> str:
        response = self._response("in_progress")
        return self._response_event("created", response) + self._response_event("in_progress", response)

    def _translate(self, event: Event) -> str:
        match event:
            case Content(text):
                return ("" if isinstance(self._open, MessageItem) else self._start(event)) + self._delta(text)
            case Reasoning(text):
                return ("" if isinstance(self._open, ReasoningItem) else self._start(event)) + self._delta(text)
            case Arguments(text):
                return self._delta(text)
            case CallStart():
                return self._start(event)
            case CallEnd(broken_text):
                return self._close("completed" if broken_text is None else "incomplete")

    def _last_events(self, last: CompletionOutput) -> str:
        events = self._start(Content("")) if self._lacks_answer(last) else ""
        events += self._close("incomplete" if isinstance(self._open, CallItem) else _status_after(last))
        response = self._final_response(last)
        return events + self._response_event(response["status"], response)

    def _lacks_answer(self, last: CompletionOutput) -> bool:
        """Whether the reply needs an empty message. Clients expect a completed one to have a message or a call."""
        return last.finish_reason == "stop" and all(isinstance(item, ReasoningItem) for item in self._items)

    def _new_item(self, first: Part | CallStart) -> OutputItem:
        index = len(self._items)
        if isinstance(first, Call | CallStart):
            tool = self._tool_names.get(first.name, ToolName(first.name))
            self._items.append((CustomCallItem if first.is_custom else FunctionCallItem)(index, tool, first.id))
        else:
            self._items.append(ReasoningItem(index) if isinstance(first, Reasoning) else MessageItem(index))
        return self._items[-1]

    def _start(self, first: Reasoning | Content | CallStart) -> str:
        events = self._close("completed")
        self._open = self._new_item(first)
        self._delta_opening = named_event(self._open.text_event("delta")).removesuffix("}\n\n")
        return events + self._numbered(self._open.opening_events())

    def _delta(self, text: str) -> str:
        """Adds to the open item. It runs for every token, so its event is one format."""
        assert self._open
        self._open.pieces.append(text)
        self._sent += 1
        return f'{self._delta_opening},"delta":{encode_basestring_ascii(text)},"sequence_number":{self._sent - 1}}}\n\n'

    def _close(self, status: str) -> str:
        item, self._open = self._open, None
        if item is None:
            return ""
        item.status = status
        return self._numbered(item.closing_events())

    def _response_event(self, stage: str, response: Fields) -> str:
        return self._numbered([{"type": f"response.{stage}", "response": response}])

    def _numbered(self, events: Iterable[Fields]) -> str:
        written = [named_event(event | {"sequence_number": number}) for number, event in enumerate(events, self._sent)]
        self._sent += len(written)
        return "".join(written)

    def _response(self, status: str) -> Fields:
        output = [item.as_json() for item in self._items]
        unknown = dict.fromkeys(("completed_at", "error", "incomplete_details", "usage"))
        return self._head | unknown | {"status": status, "output": output}

    def _final_response(self, last: CompletionOutput) -> Fields:
        """Agents run every call of a completed response, so one that they could mistake leaves it incomplete."""
        is_unsafe = any(isinstance(item, CallItem) and item.could_be_mistaken for item in self._items)
        response = self._response("incomplete" if is_unsafe else _status_after(last)) | {"usage": self._usage()}
        if response["status"] == "completed":
            return response | {"completed_at": int(time.time())}
        reason = "max_output_tokens" if last.finish_reason == "length" else None
        return response | {"incomplete_details": {"reason": reason}}

    def _usage(self) -> Fields:
        usage = self.usage
        return {
            "input_tokens": usage.prompt,
            "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
            "output_tokens": usage.generated,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning},
            "total_tokens": usage.prompt + usage.generated,
        }


def _status_after(last: CompletionOutput) -> str:
    return "completed" if last.finish_reason == "stop" else "incomplete"

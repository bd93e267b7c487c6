"""The reply of /v1/messages: one message of content blocks, or the events that build it."""

import json
import uuid
from json.encoder import encode_basestring_ascii
from typing import Any

from soar.runtime.engine.request import Request
from soar.runtime.outputs import CompletionOutput
from soar.runtime.reading.events import Arguments, Call, CallEnd, CallStart, Content, Event, Part, Reasoning
from soar.runtime.server.errors import MESSAGES_PATH, ApiError, named_event
from soar.runtime.server.messages.signatures import PLAIN_SIGNATURE, signature_carrying
from soar.runtime.server.protocol import ChatRequest
from soar.runtime.server.reply import MALFORMED_CALL
from soar.runtime.server.translation import TranslatedReply
from soar.runtime.text.tokenizer import Tokenizer

PING = named_event({"type": "ping"})


class MessagesReply(TranslatedReply):
    """The response of /v1/messages.

    A stream cannot take back a broken call, and SDKs parse its partial JSON into a plausible input. They run a call
    when another block starts, or when the stop reason is tool_use, so neither follows a broken one. If it was cut
    short, the stop reason says so. If it is malformed, the stream fails.
    """

    def __init__(
        self,
        body: ChatRequest,
        model: str,
        tokenizer: Tokenizer | None,
        requests: list[Request],
        *,
        stop_sequences: list[str],
        hides_thoughts: bool,
    ) -> None:
        super().__init__(body, model, tokenizer, requests)
        self._stop_sequences, self._hides_thoughts = stop_sequences, hides_thoughts
        self._index = -1  # of a stream's latest block
        self._open_type: str | None = None  # of that block, until it stops
        self._hidden_thought: list[str] = []  # of that block
        self._has_whole_call = self._has_broken_call = False

    def error_events(self, error: ApiError) -> str:
        return error.events(MESSAGES_PATH)

    def _whole(self, parts: list[Part], output: CompletionOutput) -> dict[str, Any]:
        has_calls = any(isinstance(part, Call) for part in parts)
        return self._message([self._block(part) for part in parts]) | self._ending(output, has_calls)

    def _message(self, content: list[dict[str, Any]]) -> dict[str, Any]:
        head = {"id": f"msg_{uuid.uuid4().hex}", "type": "message", "role": "assistant", "model": self._model}
        return head | {"content": content, "stop_reason": None, "stop_sequence": None, "usage": self._usage()}

    def _block(self, part: Part) -> dict[str, Any]:
        match part:
            case Content(text):
                return {"type": "text", "text": text}
            case Reasoning(text):
                shown = "" if self._hides_thoughts else text
                return {"type": "thinking", "thinking": shown, "signature": self._signature(text)}
            case Call():
                return {"type": "tool_use", "id": part.id, "name": part.name, "input": json.loads(part.arguments)}

    def _signature(self, thought: str) -> str:
        return signature_carrying(thought) if self._hides_thoughts else PLAIN_SIGNATURE

    def _ending(self, output: CompletionOutput, calls_may_run: bool) -> dict[str, Any]:
        if output.finish_reason == "length":
            reason = "max_tokens" if self.usage.generated == self.body.max_tokens else "model_context_window_exceeded"
        elif calls_may_run:
            reason = "tool_use"
        elif output.stop_reason in self._stop_sequences:  # the model may have stop strings of its own
            reason = "stop_sequence"
        else:
            reason = "end_turn"
        return {"stop_reason": reason, "stop_sequence": output.stop_reason if reason == "stop_sequence" else None}

    def _usage(self) -> dict[str, Any]:
        usage = self.usage
        return {
            "input_tokens": usage.prompt - usage.cached,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": usage.cached,
            "output_tokens": usage.generated,
            "output_tokens_details": {"thinking_tokens": usage.reasoning},
        }

    def _first_events(self) -> str:
        return named_event({"type": "message_start", "message": self._message([])})

    def _translate(self, event: Event) -> str:
        if self._has_broken_call:
            return PING
        match event:
            case Content(text):
                start = "" if self._open_type == "text" else self._start({"type": "text", "text": ""})
                return start + self._delta("text_delta", "text", text)
            case Reasoning(text):
                return self._think(text)
            case Arguments(text):
                return self._delta("input_json_delta", "partial_json", text)
            case CallStart():
                return self._start({"type": "tool_use", "id": event.id, "name": event.name, "input": {}})
            case CallEnd(None):
                self._has_whole_call = True
                return self._stop()
            case _:
                self._has_broken_call = True
                return ""

    def _last_events(self, last: CompletionOutput) -> str:
        ending = self._ending(last, self._has_whole_call and not self._has_broken_call)
        if self._has_broken_call and ending["stop_reason"] == "end_turn":
            return self.error_events(ApiError(500, MALFORMED_CALL))
        delta = named_event({"type": "message_delta", "delta": ending, "usage": self._usage()})
        return self._stop() + delta + named_event({"type": "message_stop"})

    def _think(self, text: str) -> str:
        is_open = self._open_type == "thinking"
        start = "" if is_open else self._start({"type": "thinking", "thinking": "", "signature": ""})
        if self._hides_thoughts:
            self._hidden_thought.append(text)
            text = ""  # the delta is still sent, since clients give up on a silent stream
        return start + self._delta("thinking_delta", "thinking", text)

    def _start(self, block: dict[str, Any]) -> str:
        stop = self._stop()
        self._index, self._open_type = self._index + 1, block["type"]
        return stop + named_event({"type": "content_block_start", "index": self._index, "content_block": block})

    def _delta(self, kind: str, key: str, text: str) -> str:
        """Returns more of the open block. It runs for every token, so it is one format."""
        return (
            f'event: content_block_delta\ndata: {{"type":"content_block_delta","index":{self._index},'
            f'"delta":{{"type":"{kind}","{key}":{encode_basestring_ascii(text)}}}}}\n\n'
        )

    def _stop(self) -> str:
        """Returns the events that end the open block, if there is one."""
        if self._open_type is None:
            return ""
        signature = ""
        if self._open_type == "thinking":
            signature = self._delta("signature_delta", "signature", self._signature("".join(self._hidden_thought)))
        self._open_type, self._hidden_thought = None, []
        return signature + named_event({"type": "content_block_stop", "index": self._index})

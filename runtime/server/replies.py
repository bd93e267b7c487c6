"""Writes what the engine generates as the API's JSON: whole, or as server-sent events."""

import time
import uuid
from copy import deepcopy
from json.encoder import encode_basestring_ascii
from typing import Any, ClassVar, Generic, TypeVar

from soar.runtime.async_llm import Choice, Updates
from soar.runtime.engine.request import Request
from soar.runtime.errors import SoarError
from soar.runtime.outputs import CompletionOutput
from soar.runtime.server.errors import ApiError, to_json
from soar.runtime.server.logprobs import LogprobWriter
from soar.runtime.server.protocol import ChatRequest, CompletionRequest, GenerationRequest
from soar.runtime.server.tool_parser import ToolCall, ToolParser
from soar.runtime.text.tokenizer import Tokenizer

Asked = TypeVar("Asked", bound=GenerationRequest)


class Reply(Generic[Asked]):
    """Writes the response to one API request. A subclass gives the shape of a choice on its route."""

    ID_PREFIX: ClassVar[str]
    OBJECT: ClassVar[str]
    CHUNK_OBJECT: ClassVar[str]
    PLAIN_CHOICE: ClassVar[str]  # what `_choice` gives in the middle of a stream, for an index and a text

    def __init__(self, body: Asked, model: str, tokenizer: Tokenizer | None, requests: list[Request]) -> None:
        self.body, self.requests, self._tokenizer = body, requests, tokenizer
        params = requests[0].sequences[0].params
        self.has_logprobs = params.logprobs is not None or params.prompt_logprobs is not None
        self._logprobs = LogprobWriter(tokenizer, body.return_tokens_as_token_ids, body.skip_special_tokens)
        self._head = {
            "id": f"{self.ID_PREFIX}-{body.request_id or uuid.uuid4().hex}",
            "object": self.CHUNK_OBJECT if body.stream else self.OBJECT,
            "created": int(time.time()),
            "model": model,
        }
        self._opening = f'data: {to_json(self._head)[:-1]},"choices":['
        self._is_plain = not self.has_logprobs and not body.return_token_ids
        self._counts_always = body.stream_options.include_usage and body.stream_options.continuous_usage_stats
        self._prompt_tokens = sum(request.sequences[0].prompt_length for request in requests)
        self._generated = 0
        self._begun: set[int] = set()

    def has_begun(self, choice: Choice) -> bool:
        return choice.index in self._begun

    def whole(self, updates: Updates) -> list[bytes]:
        """Returns the JSON in pieces: one dump would hold the GIL throughout, and joining would double the memory."""
        updates = sorted(updates, key=lambda pair: pair[0].index)
        choices = [f"{',' if pair[0].index else ''}{to_json(self._checked_choice(*pair))}".encode() for pair in updates]
        rest = to_json(self._head | self._beside_choices() | {"usage": self._usage()})
        return [f'{rest[:-1]},"choices":['.encode(), *choices, b"]}"]

    def events(self, updates: Updates) -> str:
        """Returns an event for each choice that has grown. It runs for every token, so the usual one is one format."""
        events = ""
        for choice, delta in updates:
            rest = {} if self._begun else self._beside_choices()
            if self._is_plain and not delta.finish_reason and choice.index in self._begun:
                self._generated += len(delta.token_ids)
                written = self.PLAIN_CHOICE % (choice.index, encode_basestring_ascii(delta.text))
            else:
                written = to_json(self._checked_choice(choice, delta))
            if self._counts_always:
                rest |= {"usage": self._usage()}
            closing = f",{to_json(rest)[1:]}" if rest else "}"
            events += f"{self._opening}{written}]{closing}\n\n"
        return events

    def last_events(self) -> str:
        usage = f'{self._opening}],"usage":{to_json(self._usage())}}}\n\n'
        return f"{usage if self.body.stream_options.include_usage else ''}data: [DONE]\n\n"

    def _checked_choice(self, choice: Choice, delta: CompletionOutput) -> dict[str, Any]:
        if delta.finish_reason == "error":
            failure = choice.sequence.failure
            raise ApiError(400 if isinstance(failure, SoarError) else 500, str(failure))
        is_first = choice.index not in self._begun
        self._begun.add(choice.index)
        written = {"index": choice.index, **self._choice(choice, delta, is_first), "finish_reason": delta.finish_reason}
        self._generated += len(delta.token_ids)
        if delta.finish_reason:
            written["stop_reason"] = delta.stop_reason
        if self.body.return_token_ids:
            written["token_ids"] = delta.token_ids
        return written

    def _usage(self) -> dict[str, Any]:
        cached = sum(request.sequences[0].cached_tokens or 0 for request in self.requests)
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._generated,
            "total_tokens": self._prompt_tokens + self._generated,
            "prompt_tokens_details": {"cached_tokens": cached},
        }

    def _about_prompt(self, request: Request) -> dict[str, Any]:
        """Returns the fields that vLLM puts in each choice of a completion, and beside the choices of a chat."""
        about: dict[str, Any] = {"prompt_token_ids": request.prompt_ids} if self.body.return_token_ids else {}
        if self.body.prompt_logprobs is not None:
            about["prompt_logprobs"] = self._logprobs.for_prompt(request.sequences[0].prompt_logprobs)
        return about

    def _beside_choices(self) -> dict[str, Any]:
        return {}

    def _choice(self, choice: Choice, delta: CompletionOutput, is_first: bool) -> dict[str, Any]:
        raise NotImplementedError


class CompletionReply(Reply[CompletionRequest]):
    """The response of /v1/completions."""

    ID_PREFIX, OBJECT, CHUNK_OBJECT = "cmpl", "text_completion", "text_completion"
    PLAIN_CHOICE = '{"index":%d,"text":%s,"logprobs":null,"finish_reason":null}'

    def __init__(
        self, body: CompletionRequest, model: str, tokenizer: Tokenizer | None, requests: list[Request]
    ) -> None:
        super().__init__(body, model, tokenizer, requests)
        self._echoes = {request.id: self._prompt_text(request) if body.echo else "" for request in requests}
        self._offsets: dict[int, int] = {}  # of each choice's next token in its text

    def _prompt_text(self, request: Request) -> str:
        if request.prompt is None and self._tokenizer:
            return self._tokenizer.decode(request.prompt_ids, self.body.skip_special_tokens)
        return request.prompt or ""

    def _choice(self, choice: Choice, delta: CompletionOutput, is_first: bool) -> dict[str, Any]:
        request = choice.request
        logprobs = None
        echo = self._echoes[request.id] if is_first else ""
        if self.body.only_echoes:
            delta.text, delta.token_ids, delta.finish_reason, delta.stop_reason = "", [], "length", None
        if delta.logprobs is not None:
            offset, positions = self._offsets.get(choice.index, len(echo)), delta.logprobs[: len(delta.token_ids)]
            logprobs, self._offsets[choice.index] = self._logprobs.for_completion(delta.token_ids, positions, offset)
        if logprobs and is_first and self.body.echo:
            scores = [None, *request.sequences[0].prompt_logprobs]
            before, _ = self._logprobs.for_completion(request.prompt_ids, scores, 0, echo)
            logprobs = {key: before[key] + values for key, values in logprobs.items()}
        return {"text": echo + delta.text, "logprobs": logprobs} | (self._about_prompt(request) if is_first else {})


class ChatReply(Reply[ChatRequest]):
    """The response of /v1/chat/completions."""

    ID_PREFIX, OBJECT, CHUNK_OBJECT = "chatcmpl", "chat.completion", "chat.completion.chunk"
    PLAIN_CHOICE = '{"index":%d,"delta":{"content":%s},"logprobs":null,"finish_reason":null}'

    def _beside_choices(self) -> dict[str, Any]:
        text = {"prompt_text": self.requests[0].prompt} if self.body.return_prompt_text else {}
        return self._about_prompt(self.requests[0]) | text

    def _choice(self, choice: Choice, delta: CompletionOutput, is_first: bool) -> dict[str, Any]:
        """Sends the role with the first token, since benchmarks take the first event for that token."""
        message = ({"role": "assistant"} if is_first else {}) | self._message(choice, delta)
        logprobs = None
        if delta.logprobs is not None:
            logprobs = self._logprobs.for_chat(delta.token_ids, delta.logprobs, self.body.top_logprobs)
        return {"delta" if self.body.stream else "message": message, "logprobs": logprobs}

    def _message(self, choice: Choice, delta: CompletionOutput) -> dict[str, Any]:
        return {"content": delta.text}


class ToolReply(ChatReply):
    """A chat's reply in which the model may call tools."""

    def __init__(
        self, body: ChatRequest, model: str, tokenizer: Tokenizer | None, requests: list[Request], parser: ToolParser
    ) -> None:
        super().__init__(body, model, tokenizer, requests)
        assert tokenizer
        self._is_plain = False
        self._parsers = [deepcopy(parser) for _ in requests[0].sequences]
        markers = {tokenizer.special_ids[marker] for marker in parser.markers if marker in tokenizer.special_ids}
        for sequence in requests[0].sequences:
            assert sequence.detokenizer
            sequence.detokenizer.keep(markers)
        self._sent = [0] * len(self._parsers)  # each choice's calls

    def _message(self, choice: Choice, delta: CompletionOutput) -> dict[str, Any]:
        content, calls = self._parsers[choice.index].feed(delta.text, is_last=bool(delta.finish_reason))
        before = self._sent[choice.index]
        calls = calls if self.body.parallel_tool_calls else calls[: 1 - before]
        sent = self._sent[choice.index] = before + len(calls)
        if sent and delta.finish_reason == "stop":
            delta.finish_reason = "tool_calls"
        # A reply of nothing but calls has null content, and so must what a client adds up from its stream.
        message: dict[str, Any] = {"content": content if content or (delta.finish_reason and not sent) else None}
        if calls:
            message["tool_calls"] = [self._call(call, index) for index, call in enumerate(calls, before)]
        return message

    def _call(self, call: ToolCall, index: int) -> dict[str, Any]:
        written = {"id": f"call_{uuid.uuid4().hex}", "type": "function", "function": call._asdict()}
        return {"index": index, **written} if self.body.stream else written

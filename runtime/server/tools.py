"""What a model can do with tools, found by trying its chat template."""

import json
import re
from collections.abc import Iterable
from typing import Any

from soar.runtime.chat_template import read_calls
from soar.runtime.detokenizer import Detokenizer
from soar.runtime.errors import SoarError
from soar.runtime.request import Request
from soar.runtime.server.errors import ApiError
from soar.runtime.server.protocol import Chat, Templated
from soar.runtime.server.tool_grammar import call_grammar
from soar.runtime.server.tool_parser import STYLES, Style
from soar.runtime.structured_outputs import StructuredOutputsParams
from soar.runtime.tokenizer import Tokenizer

PROBE = "soar_probe"
PROBE_WORD = "soar_argument"
PROBE_ID = "probe0001"  # Mistral's templates insist on nine characters
PROBE_SCHEMA = {"type": "object", "properties": {"word": {"type": "string", "description": "Any."}}, "required": []}
PROBE_TOOLS = [{"type": "function", "function": {"name": PROBE, "description": "Echoes.", "parameters": PROBE_SCHEMA}}]
PROBE_CALL = {"id": PROBE_ID, "type": "function", "function": {"name": PROBE, "arguments": {"word": PROBE_WORD}}}
PROBE_CHAT: list[dict[str, Any]] = [
    {"role": "user", "content": "Hello"},
    {"role": "assistant", "tool_calls": [PROBE_CALL]},
    {"role": "tool", "tool_call_id": PROBE_ID, "content": "a"},
]


class ToolSupport:
    def __init__(self, tokenizer: Tokenizer | None, parser_name: str | None) -> None:
        self._tokenizer = tokenizer
        offer = _render(tokenizer, PROBE_CHAT[:1], PROBE_TOOLS)
        self._shows_tools = PROBE in offer
        self._shows_calls_alone = PROBE in _render(tokenizer, PROBE_CHAT, None)
        shown = offer + _render(tokenizer, PROBE_CHAT, PROBE_TOOLS)
        self._drops_calls = self._shows_tools and PROBE_WORD not in shown
        self._style = STYLES[parser_name] if parser_name else _style_of(shown)
        needed = (self._style.opening, self._style.closing) if self._style and self._style.needs_markers else ()
        self._marker_tokenizer = _showing(tokenizer, needed) if tokenizer and needed else None

    def with_calls_shown(self, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Some templates offer tools and ignore `tool_calls`: they expect a call as the model wrote it."""
        if not self._drops_calls:
            return messages
        return [
            self._calls_as_content(message, f"messages[{index}]") if message.get("tool_calls") else message
            for index, message in enumerate(messages)
        ]

    def _calls_as_content(self, message: dict[str, Any], where: str) -> dict[str, Any]:
        style, content = self.style(), message.get("content") or ""
        functions = [call.get("function", call) for call in read_calls(message["tool_calls"], where)]
        calls = "\n".join(
            style.written.format(*(json.dumps(each[key], ensure_ascii=False) for key in ("name", "arguments")))
            for each in functions
        )
        if isinstance(content, list):
            return message | {"tool_calls": None, "content": [*content, {"type": "text", "text": f"\n{calls}"}]}
        return message | {"tool_calls": None, "content": f"{content}\n{calls}" if content else calls}

    def for_template(self, body: Templated, messages: list[dict[str, Any]]) -> list[dict[str, Any]] | None:
        """Nothing stops a model from calling a tool that it sees, so with tool_choice none it sees none.

        But some models have a second template for tools, and only that one shows the calls made so far.
        """
        would_lose_calls = not self._shows_calls_alone and any(message.get("tool_calls") for message in messages)
        if not body.callable_tools and not would_lose_calls:
            return None
        if not self._shows_tools:
            remedy = "Leave out tools and tool_calls, or serve a model that was trained for them."
            raise ApiError(400, f"This model has no chat template that shows tools. {remedy}", "tools")
        if not body.tools:
            raise ApiError(400, "This model's chat template shows tool_calls only beside tools. Send both.", "tools")
        return body.tools

    def style(self) -> Style:
        if self._style is None:
            remedy = f"If it is one of {', '.join(STYLES)}, start the server with --tool-call-parser."
            raise ApiError(400, f"SOAR does not know the style of this model's tool calls. {remedy}", "tools")
        return self._style

    def constraint(self, body: Chat, asked: StructuredOutputsParams | None) -> StructuredOutputsParams | None:
        """What `tool_choice` makes of the constraint that a request has asked for."""
        if not body.callable_tools or not (asked or body.must_call_tools):
            return asked
        if body.must_call_tools and body.structured_outputs:
            raise ApiError(400, "tool_choice and structured_outputs both constrain the reply.", "structured_outputs")
        answer = None if body.must_call_tools or asked is None else asked.schema
        if answer is None and not body.must_call_tools:
            raise ApiError(400, "Beside tools, only a JSON schema can constrain the reply.", "structured_outputs")
        assert self._tokenizer
        several = body.parallel_tool_calls and isinstance(body.tool_choice, str)
        grammar = call_grammar(self.style(), self._tokenizer, body.callable_tools, several, answer)
        return StructuredOutputsParams(grammar=grammar)

    def show_markers(self, request: Request) -> None:
        """Keeps the style's markers in the text of a request that has not started, though they are special tokens."""
        if self._marker_tokenizer is None:
            return
        for sequence in request.sequences:
            sequence.detokenizer = Detokenizer.for_request(self._marker_tokenizer, sequence.tokens, sequence.params)


class _SkippingOnly(Tokenizer):
    """A tokenizer for which only the given tokens count as special when it decodes."""

    def __init__(self, tokenizer: Tokenizer, skipped: set[int]) -> None:
        super().__init__(tokenizer.backend, {"split_special_tokens": tokenizer.backend.encode_special_tokens})
        self._skipped = skipped

    def decode(self, ids: Iterable[int], skip_special_tokens: bool = True) -> str:
        return super().decode((token for token in ids if not (skip_special_tokens and token in self._skipped)), False)


def _showing(tokenizer: Tokenizer, markers: Iterable[str]) -> Tokenizer | None:
    """None if the markers are plain text already."""
    special = {token for token, added in tokenizer.backend.get_added_tokens_decoder().items() if added.special}
    shown = special & {tokenizer.backend.token_to_id(marker) for marker in markers}
    return _SkippingOnly(tokenizer, special - shown) if shown else None


def _style_of(prompt: str) -> Style | None:
    return next((style for style in STYLES.values() if re.search(style.sign, prompt)), None)


def _render(tokenizer: Tokenizer | None, messages: list[dict[str, Any]], tools: list[dict[str, Any]] | None) -> str:
    try:
        return tokenizer.apply_chat_template(messages, tools=tools, tokenize=False) if tokenizer else ""
    except SoarError:
        return ""

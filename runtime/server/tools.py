"""What a model can do with tools, found by trying its chat template, and the grammar of its calls."""

import json
import re
from typing import Any

from soar.runtime.errors import SoarError
from soar.runtime.sampling.lark import ONE_LINE, json_term
from soar.runtime.sampling.structured_outputs import StructuredOutputsParams
from soar.runtime.server.errors import ApiError
from soar.runtime.server.protocol import ChatRequest, TemplatedRequest
from soar.runtime.server.tool_parser import STYLES, ToolCallStyle, ToolParser
from soar.runtime.text.chat_messages import Messages, read_messages, text_of
from soar.runtime.text.chat_template import RenderedChat
from soar.runtime.text.control_tokens import REPLY_MARKER
from soar.runtime.text.tokenizer import Tokenizer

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

NO_PARAMETERS = {"properties": {}, "additionalProperties": False}
LENIENT = ONE_LINE | {"lenient": True, "coerce_one_of": True}  # passes over keywords that cannot be enforced
SLOT = "\0"  # json.dumps escapes it, so no tool's name holds one


class ToolSupport:
    """How a model's chat template shows tools and their calls, and what follows for a request."""

    def __init__(self, tokenizer: Tokenizer | None, parser_name: str | None) -> None:
        self._tokenizer = tokenizer
        offer = _render(tokenizer, PROBE_CHAT[:1], PROBE_TOOLS)
        self._shows_tools = PROBE in offer
        self._shows_calls_alone = PROBE in _render(tokenizer, PROBE_CHAT, None)
        shown = offer + _render(tokenizer, PROBE_CHAT, PROBE_TOOLS)
        self._drops_calls = self._shows_tools and PROBE_WORD not in shown
        found = next((style for style in STYLES.values() if re.search(style.sign, shown)), None)
        self._style = STYLES[parser_name] if parser_name else found

    def with_calls_shown(self, messages: list[dict[str, Any]]) -> Messages:
        """Reads messages, and writes their calls into the content if the template would ignore `tool_calls`."""
        chat = read_messages(messages)
        return [self._calls_as_content(each) if self._drops_calls and "tool_calls" in each else each for each in chat]

    def _calls_as_content(self, message: dict[str, Any]) -> dict[str, Any]:
        written = self.style().written
        functions = (call.get("function", call) for call in message["tool_calls"])
        calls = (written.format(_inert(each["name"]), _inert(each["arguments"])) for each in functions)
        return message | {"tool_calls": None, "content": "\n".join(filter(None, [text_of(message["content"]), *calls]))}

    def for_template(self, body: TemplatedRequest, messages: list[dict[str, Any]]) -> list[dict[str, Any]] | None:
        """Returns the tools that the template gets.

        Nothing stops a model from calling a tool that it sees, so with tool_choice none it sees none. But some models
        have a second template for tools, and only that one shows the calls made so far.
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

    def style(self) -> ToolCallStyle:
        if self._style is None:
            remedy = f"If it is one of {', '.join(STYLES)}, start the server with --tool-call-parser."
            raise ApiError(400, f"SOAR does not know the style of this model's tool calls. {remedy}", "tools")
        return self._style

    def constraint(self, body: ChatRequest, asked: StructuredOutputsParams | None) -> StructuredOutputsParams | None:
        """Returns the reply's constraint: the one that was asked for, as `tool_choice` changes it."""
        if not body.callable_tools or not (asked or body.must_call_tools):
            return asked
        if body.must_call_tools and body.structured_outputs:
            raise ApiError(400, "tool_choice and structured_outputs both constrain the reply.", "structured_outputs")
        answer = None if body.must_call_tools or asked is None else asked.schema
        if answer is None and not body.must_call_tools:
            raise ApiError(400, "Beside tools, only a JSON schema can constrain the reply.", "structured_outputs")
        calls = self._call_rule(body.callable_tools)
        start = r'call ("\n" call)*' if body.parallel_tool_calls and isinstance(body.tool_choice, str) else "call"
        if answer is not None:
            start += f" | {json_term(answer, ONE_LINE)}"
        return StructuredOutputsParams(grammar=f"start: {start}\ncall: {calls}")

    def _call_rule(self, functions: list[dict[str, Any]]) -> str:
        """Returns the Lark rule of one call to any of the functions, as the model was trained to write it."""
        assert self._tokenizer
        style = self.style()
        added = {token.content: number for number, token in self._tokenizer.backend.get_added_tokens_decoder().items()}
        calls = []
        for function in functions:
            name = json.dumps(function["name"], ensure_ascii=False).replace("<", r"\u003c")  # so it holds no marker
            before, after = (_literal(part, style, added) for part in style.written.format(name, SLOT).split(SLOT))
            schema = (function.get("parameters") or NO_PARAMETERS) | {"type": "object"}
            calls.append(f"{before} {json_term(schema, ONE_LINE if function.get('strict') else LENIENT)} {after}")
        return " | ".join(calls)

    def parser(self, body: ChatRequest, chat: RenderedChat, is_constrained: bool) -> ToolParser:
        parser = ToolParser(self.style(), body.tool_names)
        if not is_constrained:  # a constraint starts afresh, whatever the prompt has opened
            parser.resume(chat.opening, chat.prefill)
        return parser


def _literal(text: str, style: ToolCallStyle, added: dict[str, int]) -> str:
    """Returns fixed text as terms. An added token goes by its id, since llguidance never takes one for text."""
    pieces = re.split(f"({re.escape(style.opening)}|{re.escape(style.closing)})", text)
    return " ".join(f"<[{added[piece]}]>" if piece in added else json.dumps(piece) for piece in pieces if piece)


def _inert(value: Any) -> str:
    """Returns a value as JSON that spells none of the markers which an assistant's content may hold."""
    return REPLY_MARKER.sub(lambda marker: rf"\u003c{marker[0][1:]}", json.dumps(value, ensure_ascii=False))


def _render(tokenizer: Tokenizer | None, messages: list[dict[str, Any]], tools: list[dict[str, Any]] | None) -> str:
    if tokenizer is None:
        return ""
    try:
        template = tokenizer.choose_template(None, tools)
        return template.run(read_messages(messages), tools, tokenizer.template_variables)
    except SoarError:
        return ""

"""Turns a system prompt and messages of content blocks into a chat's messages."""

from itertools import groupby, takewhile
from typing import Any, NamedTuple

from soar.runtime.server.errors import ApiError
from soar.runtime.server.messages.blocks import (
    blocks_of,
    paragraphs,
    read_block,
    read_instruction,
    read_text,
    unreadable,
)
from soar.runtime.server.messages.signatures import thought_in
from soar.runtime.server.messages.tools import ToolList
from soar.runtime.server.translation import as_reminder
from soar.runtime.text.chat_messages import Messages

ROLES = "user", "assistant", "system"


class _Message(NamedTuple):
    """A message of the request."""

    role: str
    blocks: list[tuple[Any, str]]  # each with its place in the request
    is_cleared: bool = False  # a system message whose text has expired


class Conversation:
    """The chat that some messages amount to. Reading them applies their changes to the tools.

    As in Anthropic's API, neighbouring messages of one side are one turn, and a last turn of the assistant's is a
    prefill.
    """

    def __init__(self, system: Any, messages: list[dict[str, Any]], tools: ToolList) -> None:
        self._tools = tools
        self.chat: Messages = []
        given = _read_messages(messages)
        leading = list(takewhile(lambda message: message.role == "system", given))
        self._add_system_prompt([_Message("system", list(blocks_of(system, "system"))), *leading])
        for is_assistant, turn in groupby(given[len(leading) :], lambda message: message.role == "assistant"):
            (self._add_assistant_turn if is_assistant else self._add_user_turn)(list(turn))
        if self.chat[-1:] == [{"role": "assistant", "content": ""}]:
            self.chat.pop()
        if all(message["role"] == "system" for message in self.chat):
            raise ApiError(400, "messages needs a message from the user.")
        if "tool_calls" in self.chat[-1]:
            raise ApiError(400, f"messages[{len(messages) - 1}] must be followed by a tool_result for each tool_use.")

    @property
    def has_prefill(self) -> bool:
        return self.chat[-1]["role"] == "assistant"

    def _add_system_prompt(self, messages: list[_Message]) -> None:
        if text := paragraphs(*map(self._instructions, messages)):
            self.chat.append({"role": "system", "content": text})

    def _add_assistant_turn(self, turn: list[_Message]) -> None:
        texts, thoughts, calls = [], [], []
        for block, where in (each for message in turn for each in message.blocks):
            match block:
                case {"type": "text", "text": str(text)}:
                    texts.append(text)
                case {"type": "thinking", "thinking": str(thought)}:
                    thoughts.append(thought or thought_in(block.get("signature")))
                case {"type": "tool_use", "id": str(call_id), "name": str(name), "input": dict(given)}:
                    calls.append({"id": call_id, "type": "function", "function": {"name": name, "arguments": given}})
                case {"type": "redacted_thinking"}:
                    pass
                case _:
                    raise unreadable(block, where)
        optional = {"reasoning_content": paragraphs(*thoughts), "tool_calls": calls}
        present = {key: value for key, value in optional.items() if value}
        self.chat.append({"role": "assistant", "content": "".join(texts), **present})

    def _add_user_turn(self, turn: list[_Message]) -> None:
        """Adds a turn's results, and then its text. A system message here is text too."""
        results, texts, user_speaks = [], [], False
        for message in turn:
            if message.role == "system":
                texts.append(as_reminder(self._instructions(message)))
                continue
            for block, where in message.blocks:
                if isinstance(block, dict) and block.get("type") == "tool_result":
                    results.append(self._result(block, where))
                elif text := read_block(block, where):
                    texts.append(text)
                    user_speaks = True
        self.chat += results
        if results and not user_speaks:  # at a message from the user, templates drop the thoughts of the tool loop
            self.chat[-1]["content"] = paragraphs(self.chat[-1]["content"], *texts)
        else:
            self.chat.append({"role": "user", "content": paragraphs(*texts)})

    def _instructions(self, message: _Message) -> str:
        texts = []
        for block, where in message.blocks:
            match block:
                case {"type": "tool_addition" | "tool_removal"}:
                    self._tools.change(block, where)
                case _:
                    texts.append(read_instruction(block, where))
        return "" if message.is_cleared else paragraphs(*texts)

    def _result(self, block: dict[str, Any], where: str) -> dict[str, Any]:
        if not isinstance(block.get("tool_use_id"), str):
            raise unreadable(block, where)
        if block.get("status") not in (None, "completed", "failed"):
            raise ApiError(400, f"{where}.status must be completed or failed. SOAR keeps no call running.")
        content = [] if block.get("content") is None else block["content"]
        text = read_text(content, f"{where}.content")
        for inner, _ in blocks_of(content, where):
            if inner["type"] == "tool_reference":
                self._tools.load(inner["tool_name"])
        has_failed = block.get("is_error") or block.get("status") == "failed"
        text = f"Error: {text or 'the tool failed.'}" if has_failed else text
        return {"role": "tool", "tool_call_id": block["tool_use_id"], "content": text}


def _read_messages(messages: list[dict[str, Any]]) -> list[_Message]:
    last_of_user = max((index for index, each in enumerate(messages) if each.get("role") == "user"), default=0)
    read = []
    for index, message in enumerate(messages):
        role, content = message.get("role"), message.get("content")
        if role not in ROLES:
            raise ApiError(400, f"messages[{index}].role must be user, assistant or system.")
        only_configures = role == "system" and content is None and message.get("output_config")
        blocks = [] if only_configures else list(blocks_of(content, f"messages[{index}].content"))
        read.append(_Message(role, blocks, message.get("clear_at") == "next_user_message" and index < last_of_user))
    return read

"""Reads the items of a request's `input` into the messages of a chat."""

from dataclasses import dataclass, field
from typing import Any

from soar.runtime.reading.events import Call
from soar.runtime.server.errors import ApiError
from soar.runtime.server.responses.tools import ToolName
from soar.runtime.server.translation import as_reminder
from soar.runtime.text.chat_messages import ONLY_TEXT, PART_KEYS, SYSTEM_ROLES, Messages, text_of

ROLES = ("user", "assistant", "system", "developer")
THOUGHT_KEYS = {"reasoning_text": "text", "summary_text": "text", "text": "text"}  # by a part's type
UNFINISHED = ("in_progress", "incomplete")


@dataclass
class _Turn:
    """What the assistant wrote in one reply, which this API spreads over several items."""

    thoughts: list[str] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)

    def as_message(self) -> dict[str, Any]:
        return {
            "role": "assistant",
            "content": "".join(self.texts),
            "reasoning": "\n\n".join(filter(None, self.thoughts)) or None,
            "tool_calls": [call.as_openai() for call in self.calls],
        }


def read_items(items: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Returns a chat with one message for each of the assistant's turns, so that it renders as the model wrote it."""
    chat: list[dict[str, Any] | _Turn] = []
    for index, item in enumerate(items):
        where = f"input[{index}]"
        match kind := _type_of(item):
            case "message" if item.get("role") == "assistant":
                _turn_for_text(chat).texts.append(text_of(_read_message(item, where)["content"]))
            case "message":
                chat.append(_read_message(item, where))
            case "reasoning":
                if thought := _read_thought(item, where):
                    _turn_for_text(chat).thoughts.append(thought)
            case "function_call" | "custom_tool_call":
                _open_turn(chat).calls.append(_read_call(item, where))
            case "function_call_output" | "custom_tool_call_output":
                output = _read_content(item.get("output"), f"{where}.output")
                chat.append({"role": "tool", "tool_call_id": _string(item, "call_id", where), "content": output})
            case "additional_tools":  # the request adds these to its own
                pass
            case "item_reference":
                raise _refusal(f"{where} is an item_reference, and SOAR stores nothing. Send the item itself.")
            case _:
                raise _refusal(f"{where} has the type {kind}, which SOAR does not support.")
    return _without_later_instructions([each.as_message() if isinstance(each, _Turn) else each for each in chat])


def ends_midway(items: list[dict[str, Any]]) -> bool:
    """Whether the last item is an unfinished message of the assistant's. The reply continues one, as in vLLM."""
    if not items or items[-1].get("status") not in UNFINISHED:
        return False
    if _type_of(items[-1]) == "reasoning":
        raise _refusal(f"input[{len(items) - 1}] is unfinished reasoning, which SOAR cannot continue. Leave it out.")
    return items[-1].get("role") == "assistant"


def _without_later_instructions(chat: Messages) -> Messages:
    """Joins each system or developer message after the first ones to the user's or the tool's text beside it."""
    joined: Messages = []
    follows_instruction = False
    for message in chat:
        last = joined[-1] if joined else message
        is_later = message["role"] in SYSTEM_ROLES and last["role"] not in SYSTEM_ROLES
        text = text_of(message["content"])
        if is_later and last["role"] == "assistant":
            joined.append({"role": "user", "content": as_reminder(text)})
        elif is_later or (follows_instruction and message["role"] == last["role"] == "user"):
            last["content"] = f"{text_of(last['content'])}\n\n{as_reminder(text) if is_later else text}"
        else:
            joined.append(message)
        follows_instruction = is_later
    return joined


def _type_of(item: dict[str, Any]) -> Any:
    return item.get("type") or ("item_reference" if "id" in item and "role" not in item else "message")


def _open_turn(chat: list[dict[str, Any] | _Turn]) -> _Turn:
    return chat[-1] if chat and isinstance(chat[-1], _Turn) else _new_turn(chat)


def _turn_for_text(chat: list[dict[str, Any] | _Turn]) -> _Turn:
    """Returns the turn of a thought or a message. An answer ends a turn, unless calls are waiting for their outputs."""
    turn = _open_turn(chat)
    return _new_turn(chat) if turn.texts and not turn.calls else turn


def _new_turn(chat: list[dict[str, Any] | _Turn]) -> _Turn:
    chat.append(turn := _Turn())
    return turn


def _read_message(item: dict[str, Any], where: str) -> dict[str, Any]:
    if item.get("role") not in ROLES:
        raise ApiError(400, f"{where} needs a type, or one of the roles {', '.join(ROLES)}.", "input")
    if item.get("tool_calls"):
        raise ApiError(400, f"{where} has tool_calls. In this API, each call is an item of its own.", "input")
    return {"role": item["role"], "content": _read_content(item.get("content"), f"{where}.content")}


def _read_thought(item: dict[str, Any], where: str) -> str:
    """Returns the text of a reasoning item, or failing that its summary."""
    for key in "content", "summary":
        if thought := text_of(_read_content(item.get(key) or "", f"{where}.{key}", THOUGHT_KEYS)):
            return thought
    if item.get("encrypted_content"):
        raise _refusal(f"{where} has only encrypted_content, which is from another server. Leave the item out.")
    return ""


def _read_call(item: dict[str, Any], where: str) -> Call:
    is_custom = item["type"] == "custom_tool_call"
    arguments = _string(item, "input" if is_custom else "arguments", where)
    return Call(ToolName.read(item, where, "input").flat, arguments, is_custom, _string(item, "call_id", where))


def _read_content(given: Any, where: str, keys: dict[str, str] = PART_KEYS) -> str | list[dict[str, Any]]:
    """Returns a string, or a chat's text parts. `keys` says where each type of part has its text."""
    if isinstance(given, str):
        return given
    if not (isinstance(given, list) and all(isinstance(part, dict) for part in given)):
        raise ApiError(400, f"{where} must be a string, or a list of parts.", "input")
    parts = []
    for index, part in enumerate(given):
        kind = str(part.get("type", "text"))
        if kind not in keys:
            raise _refusal(f"{where}[{index}] has the type {kind}. {ONLY_TEXT}")
        parts.append({"type": "text", "text": _string(part, keys[kind], f"{where}[{index}]")})
    return parts or ""


def _string(given: dict[str, Any], key: str, where: str) -> str:
    if not isinstance(text := given.get(key), str):
        raise ApiError(400, f"{where}.{key} must be a string.", "input")
    return text


def _refusal(message: str) -> ApiError:
    return ApiError(400, message, "input", "unsupported_parameter")

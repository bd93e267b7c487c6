"""Reads a chat's messages, in the forms that clients send, into the one form that templates get."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from itertools import filterfalse, groupby
from typing import Any

from soar.runtime.errors import SoarError
from soar.runtime.reading.values import read_arguments

Messages = list[dict[str, Any]]  # messages that have been read; content is a string, or a list of text parts

SYSTEM_ROLES = ("system", "developer")
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
TEXTLESS_FIELDS = {"role", "name", "tool_call_id", "annotations"}
PART_KEYS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}  # by type
MEDIA_TYPE = re.compile(r"(input_)?(image|audio|video)(_url|_embeds|_pil)?")  # of a part
MEDIA_FIELDS = ("audio", "images")  # of a message, in OpenAI's and Ollama's APIs
ONLY_TEXT = "SOAR takes only text, even for a multimodal model."
ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")  # OpenAI's, Llama's, LangChain's and Anthropic's
CUSTOM_ARGUMENT = "input"  # a template sees a custom tool as a function with this one argument
# Where each type of part has its thought
THOUGHT_KEYS = {"thinking": "thinking", "reasoning": "text", "reasoning_text": "text", "redacted_thinking": ""}


def read_messages(messages: Any) -> Messages:
    """Returns checked copies of the messages."""
    if not isinstance(messages, list | tuple) or not messages:
        raise SoarError('messages must be a non-empty list, such as [{"role": "user", "content": "Hello"}].')
    return [_read_message(message, f"messages[{index}]") for index, message in enumerate(messages)]


def with_results_in_order(chat: Messages) -> Messages:
    """Sorts the results of parallel calls as the calls were made, since most templates show no ids."""
    ordered: Messages = []
    for is_result, grouped in groupby(chat, lambda message: message["role"] == "tool"):
        run = list(grouped)
        calls = ordered[-1].get("tool_calls") or [] if is_result and ordered else []
        places = {str(call.get("id")): place for place, call in enumerate(calls)}
        if len(places) == len(calls) and all(str(each.get("tool_call_id")) in places for each in run):
            run.sort(key=lambda result: places[str(result.get("tool_call_id"))])
        ordered += run
    return ordered


def check_tools(tools: Any) -> None:
    if tools is not None and not (isinstance(tools, list | tuple) and all(isinstance(each, dict) for each in tools)):
        raise SoarError("tools must be a list of JSON schemas, one object a tool.")


def _read_message(message: Any, where: str) -> dict[str, Any]:
    """Returns a checked copy, without null fields, and with the reasoning under the names that templates use."""
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise SoarError(f'{where} must be an object with a role, such as {{"role": "user", "content": "Hello"}}.')
    fields = {key: value for key, value in message.items() if value is not None}
    if fields["role"] == "function":  # OpenAI's older word
        fields["role"] = "tool"
    thoughts = _take_thoughts(fields)
    if reasoning := [fields[key] for key in REASONING_FIELDS if key in fields] + thoughts:
        fields["reasoning_content"] = next(filter(None, reasoning), "")
        fields["thinking"] = fields.get("thinking") or fields["reasoning_content"]
    if media := [key for key in MEDIA_FIELDS if fields.get(key, []) != []]:
        raise SoarError(f"{where} has {media[0]}. {ONLY_TEXT}")
    if not isinstance(given := fields.pop("tool_calls", []), list | tuple):
        raise SoarError(f"{where}.tool_calls must be a list.")
    calls = [_read_call(call, f"{where}.tool_calls[{index}]") for index, call in enumerate(given)]
    if "function_call" in fields:
        calls.append(_read_call({"function": fields.pop("function_call")}, f"{where}.function_call"))
    if calls:  # Llama's template takes the bare key for a call
        fields["tool_calls"] = calls
    refusal = fields.pop("refusal", None)
    is_blank = fields["role"] in ("assistant", "tool") and fields.keys() <= TEXTLESS_FIELDS
    if not ("content" in message or calls or reasoning or refusal or is_blank):  # its text may be under a wrong key
        raise SoarError(f"{where} needs content: a string, or a list of text parts.")
    content = _read_content(fields.get("content", ""), fields["role"], where)
    if isinstance(refusal, str) and refusal:
        content = f"{text_of(content)}\n{refusal}" if content else refusal
    return fields | {"content": content}


def _take_thoughts(fields: dict[str, Any]) -> list[str]:
    """Takes the reasoning out of an assistant's parts. Returns it as one text, or as none if there was no such part."""
    parts = fields.get("content")
    if fields["role"] != "assistant" or not isinstance(parts, list | tuple):
        return []
    thoughts, fields["content"] = list(filter(_is_thought, parts)), list(filterfalse(_is_thought, parts))
    texts = (_thought_text(part.get(THOUGHT_KEYS[part["type"]])) for part in thoughts)
    return ["\n\n".join(filter(None, texts))] if thoughts else []


def _is_thought(part: Any) -> bool:
    return isinstance(part, Mapping) and str(part.get("type")) in THOUGHT_KEYS


def _thought_text(given: Any) -> str:
    """Returns the text of a thinking part, which in Mistral's API holds parts of its own."""
    if isinstance(given, list | tuple):
        return "".join(_read_part(part, "A thinking part")["text"] for part in given)
    return _read_part({"text": given}, "A thinking part")["text"]


def _read_content(content: Any, role: str, where: str) -> str | list[dict[str, Any]]:
    if isinstance(content, str):
        return content
    parts = [content] if isinstance(content, Mapping) else content
    if role == "tool" and not (isinstance(parts, list | tuple) and parts and all(map(_is_part, parts))):
        with suppress(TypeError, ValueError):  # a tool's result, which its client has not serialised
            return json.dumps(content, ensure_ascii=False)
    if not isinstance(parts, list | tuple):
        raise SoarError(f"{where} needs content: a string, or a list of text parts.")
    read = [_read_part(part, where) for part in parts]
    return read if text_of(read).strip() else text_of(read)  # nothing would show a template misreading blank parts


def _is_part(item: Any) -> bool:
    kind = str(item.get("type")) if isinstance(item, Mapping) else ""
    return bool(MEDIA_TYPE.fullmatch(kind)) or (kind in PART_KEYS and PART_KEYS[kind] in item)


def _read_part(part: Any, where: str) -> dict[str, Any]:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    kind = ""
    if isinstance(part, Mapping):  # as in vLLM, a part with no type is known by its keys
        media = (key for key in map(str, part) if MEDIA_TYPE.fullmatch(key) and part.get(key))
        kind = str(part.get("type", next(media, "text")))
    if MEDIA_TYPE.fullmatch(kind):
        raise SoarError(f"{where} has a part of type {kind}, which is not text. {ONLY_TEXT}")
    key = PART_KEYS.get(kind)
    if key is None or key not in part or not isinstance(part[key], str | None):
        raise SoarError(f'{where} has a part that is not text. SOAR takes only {{"type": "text", "text": "..."}}.')
    return {"type": "text", "text": part[key] or ""}


def text_of(content: str | list[dict[str, Any]]) -> str:
    return content if isinstance(content, str) else "\n".join(part["text"] for part in content)


def _read_call(call: Any, where: str) -> dict[str, Any]:
    """Returns a checked tool call. The API gives its arguments as a string of JSON, and templates expect the object."""
    match call:
        case {"custom": {"name": name, **custom}}:
            arguments = {CUSTOM_ARGUMENT: custom.get("input") or ""}
            call = {"id": call.get("id"), "function": {"name": name, "arguments": arguments}}
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise SoarError(f'{where} must be like {{"function": {{"name": "...", "arguments": "{{}}"}}}}.')
    given = next((function[key] for key in ARGUMENT_KEYS if function.get(key) is not None), None)
    try:
        arguments = read_arguments(given)
    except (ValueError, RecursionError):  # a model wrote them badly, and one bad turn must not end the chat
        arguments = {"arguments": given}
    function = {**function, "arguments": arguments}
    return {**call, "type": call.get("type") or "function", "function": function} if "function" in call else function


def with_arguments(call: dict[str, Any], arguments: Any) -> dict[str, Any]:
    if "function" in call:
        return call | {"function": call["function"] | {"arguments": arguments}}
    return call | {"arguments": arguments}


def arguments_of(call: dict[str, Any]) -> Any:
    return call.get("function", call)["arguments"]

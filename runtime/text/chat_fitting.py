"""Fits a chat to a template, so that none of its text is lost.

Templates silently skip roles and forms that their authors did not expect. So a chat is first rendered with a tag after
each of its texts. If a tag is missing, or the template fails, the chat is recast in forms that say the same.
"""

import hashlib
import json
import re
import secrets
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from soar.runtime.errors import SoarError
from soar.runtime.text.chat_messages import SYSTEM_ROLES, Messages, arguments_of, text_of, with_arguments
from soar.runtime.text.control_tokens import unquote

Tools = list[dict[str, Any]] | None
Render = Callable[[Messages, Tools], str]
Recast = Callable[[Messages], Messages]

FAILED = float("inf"), 0
TAG = f"{secrets.randbelow(10**18):018}"  # digits, which no filter or escape changes
# The line break shows a template that prints a list of parts as Python or JSON would, where it should read them.
TAGS = re.compile(rf"{TAG}(?:0|\n1)(\d{{9}})")


class _TrialRender(NamedTuple):
    """What the template lost of one form of a chat."""

    chat: Messages
    losses: tuple[float, int]  # the texts that are lost, infinite if the template failed; and the replies left out
    fault: str = ""  # the template's error, or what it lost first
    opening: str = ""  # the end of the prompt, after the text of the last finished message


def fit(render: Render, chat: Messages, tools: Tools, continues: bool) -> tuple[Messages, str]:
    """Returns the first form of a chat that the template shows whole, and its opening, as `RenderedChat` has it."""
    attempt = partial(_try, render, tools, continues)
    trial = attempt(chat)
    unused: list[Recast] = [*RECASTS, *LAST_RESORTS]
    while any(trial.losses) and (better := _improve(trial, unused, attempt)):
        trial = better
    if trial.fault:
        raise SoarError(trial.fault)
    return trial.chat, trial.opening


def _improve(
    trial: _TrialRender, unused: list[Recast], attempt: Callable[[Messages], _TrialRender]
) -> _TrialRender | None:
    """Uses up the first recast that loses less, or that gets the template past its error to another."""
    for recast in unused:
        if (changed := recast(trial.chat)) != trial.chat:
            other = attempt(changed)
            has_moved_on = other.losses == trial.losses == FAILED and other.fault != trial.fault
            if other.losses < trial.losses or (has_moved_on and recast in RECASTS):
                unused.remove(recast)
                return other
    return None


def _try(render: Render, tools: Tools, continues: bool, chat: Messages) -> _TrialRender:
    """Renders a tagged copy of the chat, and counts the tags that are lost."""
    tagger = _Tagger()
    tagged_tools = [tagger.tool(tools[0]), *tools[1:]] if tools else tools
    finished = [tagger.message(message) for message in (chat[:-1] if continues else chat)]
    first_open = len(tagger.faults)
    try:
        text = render(finished + [tagger.message(message) for message in chat[len(finished) :]], tagged_tools)
    except SoarError as error:
        return _TrialRender(chat, FAILED, TAGS.sub("", str(error)))
    found = {int(match[1]): match for match in TAGS.finditer(text)}
    missing = [fault for number, fault in enumerate(tagger.faults) if number not in found]
    faults = [f"The model's chat template would drop {fault}" for fault in missing if fault]
    start = max((match.end() for number, match in found.items() if number < first_open), default=0)
    stop = max((match.start() for number, match in found.items() if number >= first_open), default=len(text))
    losses = len(faults), len(missing) - len(faults)
    return _TrialRender(chat, losses, next(iter(faults), ""), TAGS.sub("", text[start:stop]))


class _Tagger:
    """Makes tagged copies. A tag's number is its place in `faults`, which say what is lost without it."""

    def __init__(self) -> None:
        self.faults: list[str] = []

    def message(self, message: dict[str, Any]) -> dict[str, Any]:
        content, role = message["content"], message["role"]
        fault = f"a message with the role {unquote(role)[:40]!r} at its place. Change its role, or move its text."
        if role == "assistant" and "tool_calls" not in message:
            fault = ""  # every template knows these, so one that shortens them in every form means to
        if isinstance(content, str):
            tagged: dict[str, Any] = {"content": self._after(content, fault)}
        else:
            tagged = {"content": [part | {"text": self._after(part["text"], fault, is_part=True)} for part in content]}
        if "tool_calls" in message:
            tagged["tool_calls"] = [self._call(call) for call in message["tool_calls"]]
        return message | tagged

    def tool(self, tool: dict[str, Any]) -> dict[str, Any]:
        function = tool.get("function", tool)
        if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
            return tool
        name = self._after(function["name"], "the tools. Leave them out, or use a model that was trained for them.")
        return tool | {"function": function | {"name": name}} if "function" in tool else tool | {"name": name}

    def _call(self, call: dict[str, Any]) -> dict[str, Any]:
        tag = self._after("tag", "the tool_calls of a message. Use a model that was trained for tools.")
        return with_arguments(call, tag if isinstance(arguments_of(call), str) else {"tag": tag})

    def _after(self, text: str, fault: str, is_part: bool = False) -> str:
        if not text.strip():
            return text
        self.faults.append(fault)
        kind = "\n1" if is_part else "0"
        return f"{text}{TAG}{kind}{len(self.faults) - 1:09}"


def _join_parts(chat: Messages) -> Messages:
    return [message | {"content": text_of(message["content"])} for message in chat]


def _merge_system_messages(chat: Messages) -> Messages:
    runs: list[Messages] = []
    for message in chat:
        if runs and message["role"] in SYSTEM_ROLES and runs[-1][0]["role"] in SYSTEM_ROLES:
            runs[-1].append(message)
        else:
            runs.append([message])
    return [
        run[0] | {"content": "\n\n".join(text_of(each["content"]) for each in run)} if run[1:] else run[0]
        for run in runs
    ]


def _one_call_a_message(chat: Messages) -> Messages:
    turns: list[Messages] = []  # a message, and the results that follow it
    for message in chat:
        if turns and message["role"] == "tool":
            turns[-1].append(message)
        else:
            turns.append([message])
    return [each for first, *results in turns for each in _calls_with_their_results(first, results)]


def _calls_with_their_results(message: dict[str, Any], results: Messages) -> Messages:
    """Gives each call a message, followed by its result: the one with its id, or else the next that is nobody's."""
    if len(calls := message.get("tool_calls", [])) < 2:
        return [message, *results]
    numbers = {str(call["id"]): number for number, call in reversed(list(enumerate(calls))) if "id" in call}
    answers: dict[int, dict[str, Any]] = {}
    others: deque[dict[str, Any]] = deque()
    for result in results:
        if (number := numbers.pop(str(result.get("tool_call_id")), None)) is None:
            others.append(result)
        else:
            answers[number] = result
    recast: Messages = []
    for number, call in enumerate(calls):
        recast.append(({"role": message["role"], "content": ""} if number else message) | {"tool_calls": [call]})
        if number in answers or others:
            recast.append(answers[number] if number in answers else others.popleft())
    return [*recast, *others]


def _text_apart_from_calls(chat: Messages) -> Messages:
    recast: Messages = []
    for message in chat:
        if "tool_calls" in message and message["content"]:
            recast += {"role": message["role"], "content": message["content"]}, message | {"content": ""}
        else:
            recast.append(message)
    return recast


def _arguments_as_json(chat: Messages) -> Messages:
    def written(call: dict[str, Any]) -> dict[str, Any]:
        return with_arguments(call, json.dumps(arguments_of(call), ensure_ascii=False, default=str))

    return [
        each | {"tool_calls": [*map(written, each["tool_calls"])]} if "tool_calls" in each else each for each in chat
    ]


def _content_as_parts(chat: Messages) -> Messages:
    return [message | {"content": [{"type": "text", "text": text_of(message["content"])}]} for message in chat]


def _short_call_ids(chat: Messages) -> Messages:
    """Gives each id nine letters and digits, on which Mistral's templates insist."""

    def short(owner: dict[str, Any], key: str) -> dict[str, Any]:
        digest = hashlib.sha256(ascii(owner.get(key)).encode()).hexdigest()
        return owner | {key: digest[:9]} if key in owner and len(str(owner[key])) != 9 else owner

    return [
        each | {"tool_calls": [short(call, "id") for call in each["tool_calls"]]}
        if "tool_calls" in each
        else short(each, "tool_call_id")
        for each in chat
    ]


RECASTS = _join_parts, _merge_system_messages, _one_call_a_message, _text_apart_from_calls, _short_call_ids
LAST_RESORTS = _arguments_as_json, _content_as_parts  # most templates fail on these, so another error proves nothing

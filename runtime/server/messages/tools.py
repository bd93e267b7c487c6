"""Turns the tools of a request, and its choice among them, into a chat's."""

import json
from typing import Any

from soar.runtime.server.errors import ApiError
from soar.runtime.server.messages.blocks import paragraphs, unreadable


class ToolList:
    """The tools that the model sees. Messages may change them, and a chat template gets the final list."""

    def __init__(self, tools: list[dict[str, Any]]) -> None:
        self._functions: dict[str, dict[str, Any]] = {}
        self._hidden: set[str] = set()  # deferred, or removed
        for index, tool in enumerate(tools):
            name = self._define(tool, f"tools[{index}]")
            if len(self._functions) <= index:
                raise ApiError(400, f"tools[{index}] has the name of an earlier tool.")
            if tool.get("defer_loading"):
                self._hidden.add(name)

    def load(self, name: str) -> None:
        """Shows a deferred tool."""
        self._hidden.discard(name)

    def change(self, block: dict[str, Any], where: str) -> None:
        """Applies a block of the type tool_addition or tool_removal."""
        match block["type"], block.get("tool"):
            case "tool_addition", {"type": "tool_definition", "definition": dict(tool)}:
                self.load(self._define(tool, f"{where}.tool.definition"))
            case _, {"type": "tool_reference", "name": str(name)} if name not in self._functions:
                raise ApiError(400, f"{where}.tool names {name!r}, which is not in tools.")
            case "tool_addition", {"type": "tool_reference", "name": str(name)}:
                self.load(name)
            case "tool_removal", {"type": "tool_reference", "name": str(name)}:
                self._hidden.add(name)
            case _:
                raise unreadable(block, where)

    def chat_fields(self, choice: dict[str, Any]) -> dict[str, Any]:
        """Returns the fields of a chat that offer these tools, under a `tool_choice`."""
        shown = {name: function for name, function in self._functions.items() if name not in self._hidden}
        return {
            "tools": [{"type": "function", "function": function} for function in shown.values()],
            "tool_choice": _read_choice(choice, list(shown)),
            "parallel_tool_calls": not choice.get("disable_parallel_tool_use"),
        }

    def _define(self, tool: dict[str, Any], where: str) -> str:
        function = _as_function(tool, where)
        self._functions[function["name"]] = function
        return function["name"]


def _as_function(tool: dict[str, Any], where: str) -> dict[str, Any]:
    given = {key: value for key, value in tool.items() if value is not None}
    if given.get("type", "custom") != "custom":
        remedy = "SOAR has none of Anthropic's own tools, and takes only those with an input_schema."
        raise ApiError(400, f"{where} has the type {given['type']!r}. {remedy}")
    callers = given.get("allowed_callers", ["direct"])
    if not (isinstance(callers, list) and "direct" in callers):
        raise ApiError(400, f"{where}.allowed_callers must include direct, since SOAR runs no code.")
    if not (given.get("name") and isinstance(given["name"], str)):
        raise ApiError(400, f"{where} needs a name.")
    if not isinstance(given.get("input_schema"), dict):
        raise ApiError(400, f"{where}.input_schema must be a JSON schema, as an object.")
    if not isinstance(description := given.get("description", ""), str):
        raise ApiError(400, f"{where}.description must be a string.")
    if examples := given.get("input_examples"):
        description = paragraphs(description, f"Examples of its input: {json.dumps(examples, ensure_ascii=False)}")
    function = {"name": given["name"], "description": description, "parameters": given["input_schema"]}
    return function | ({"strict": True} if given.get("strict") else {})


def _read_choice(choice: dict[str, Any], names: list[str]) -> str | dict[str, Any]:
    match choice:
        case {"type": "auto" | "none" as mode}:
            return mode
        case {"type": "any"} if names:
            return "required"
        case {"type": "tool", "name": name} if name in names:
            return {"type": "function", "function": {"name": name}}
    raise ApiError(400, "tool_choice must have the type auto, none, any with some tools, or tool with the name of one.")

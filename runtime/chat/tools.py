"""The tools of one request, and which of them its reply may or must call."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from soar.runtime.errors import SoarError
from soar.runtime.text.chat_messages import CUSTOM_ARGUMENT, check_tools

BAD_CHOICE = (
    'tool_choice must be "auto", "none", "required" with some tools, a choice of type allowed_tools, or '
    '{"type": "function", "function": {"name": "..."}}, with the name of one of the tools.'
)


class Tool(NamedTuple):
    """One tool. A custom one takes free text, and the model sees it as a function of one string."""

    name: str
    schema: dict[str, Any]  # of its arguments
    is_strict: bool
    is_custom: bool


@dataclass(frozen=True)
class Toolbox:
    """What a request says of tools."""

    definitions: list[dict[str, Any]] | None = None  # as the chat template gets them
    offered: tuple[Tool, ...] = ()
    callable: tuple[Tool, ...] = ()  # those that `tool_choice` allows
    must_call: bool = False
    has_choice: bool = False  # whether `tool_choice` was given, as it always is over HTTP
    allows_parallel_calls: bool = True

    @classmethod
    def read(cls, tools: Any, tool_choice: Any, parallel_tool_calls: bool) -> Self:
        """Reads the fields of OpenAI's chat API."""
        check_tools(tools)
        definitions = None if tools is None else [_as_function(each) for each in tools]
        offered = tuple(map(_read_tool, definitions or (), tools or ()))
        match tool_choice:
            case "auto" | "required" | None:
                names, must_call = [tool.name for tool in offered], tool_choice == "required"
            case "none":
                names, must_call = [], False
            case {"allowed_tools": {"mode": "auto" | "required" as mode, "tools": list(allowed)}}:
                names, must_call = list(map(_name_of, allowed)), mode == "required"
            case _:
                names, must_call, parallel_tool_calls = [_name_of(tool_choice)], True, False
        chosen = set(names)
        if (must_call and not names) or not chosen <= {tool.name for tool in offered}:
            raise SoarError(BAD_CHOICE)
        callable_tools = tuple(tool for tool in offered if tool.name in chosen)
        return cls(definitions, offered, callable_tools, must_call, tool_choice is not None, bool(parallel_tool_calls))

    @property
    def needs_constraint(self) -> bool:
        """Whether a reply could break the request's terms, even if its answer is free."""
        is_narrowed = 0 < len(self.callable) < len(self.offered)
        return self.must_call or is_narrowed or any(tool.is_strict for tool in self.callable)


def _name_of(choice: Any) -> str:
    match choice:
        case {"function": {"name": str(name)}} | {"custom": {"name": str(name)}}:
            return name
    raise SoarError(BAD_CHOICE)


def _read_tool(definition: dict[str, Any], given: dict[str, Any]) -> Tool:
    """Reads what it can. Python's callers may give a tool in whatever shape their model's template takes."""
    function = definition["function"] if isinstance(definition.get("function"), dict) else definition
    schema = function.get("parameters")
    if not (schema and isinstance(schema, dict)):
        schema = {"properties": {}, "additionalProperties": False}
    is_custom = definition is not given
    is_strict = bool(function.get("strict")) or (is_custom and "pattern" in schema["properties"][CUSTOM_ARGUMENT])
    return Tool(str(function.get("name", "")), schema | {"type": "object"}, is_strict, is_custom)


def _as_function(tool: dict[str, Any]) -> dict[str, Any]:
    if tool.get("type") != "custom" or not isinstance(custom := tool.get("custom"), Mapping):
        return tool
    text = {"type": "string", "description": "The tool's input, as free text."}
    match custom.get("format"):
        case {"type": "grammar", "grammar": {"syntax": "regex", "definition": str(definition)}}:
            text["pattern"] = f"^(?:{definition})$"
        case {"type": "grammar", "grammar": {"syntax": "lark", "definition": str(definition)}}:
            text["description"] = f"The tool's input, as text that follows this Lark grammar:\n{definition}"
        case None | {"type": "text"}:
            pass
        case _:
            raise SoarError("The format of a custom tool must be text, or a grammar whose syntax is lark or regex.")
    schema = {"type": "object", "properties": {CUSTOM_ARGUMENT: text}, "required": [CUSTOM_ARGUMENT]}
    function = {"name": custom.get("name"), "description": custom.get("description") or ""}
    return {"type": "function", "function": function | {"parameters": schema | {"additionalProperties": False}}}

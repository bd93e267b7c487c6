"""The Responses API's tools and its choice among them, in the forms of a chat."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from soar.runtime.server.errors import ApiError

SEPARATOR = "__"  # between a namespace and a tool, as in vLLM
SHOWN_KEYS = {"name", "description", "parameters", "strict", "format"}  # of a tool
CHOICES = (
    'tool_choice must be "auto", "none", "required" with some tools, {"type": "function" or "custom", "name": "..."}, '
    'or {"type": "allowed_tools", "mode": "auto" or "required", "tools": [...]}, and name only tools that are given.'
)


class ToolName(NamedTuple):
    """A tool's name in this API. Chat templates have no namespaces, so the model knows it by `flat`."""

    name: str
    namespace: str | None = None

    @classmethod
    def read(cls, given: dict[str, Any], where: str, param: str) -> "ToolName":
        name, namespace = given.get("name"), given.get("namespace")
        if not (name and isinstance(name, str) and isinstance(namespace, str | None)):
            raise ApiError(400, f"{where} needs a name, and any namespace must be a string.", param)
        return cls(name, namespace)

    @property
    def flat(self) -> str:
        return f"{self.namespace}{SEPARATOR}{self.name}" if self.namespace else self.name


class ChatTools:
    """The tools of one request. Both dicts are keyed by the name that the model sees."""

    def __init__(self) -> None:
        self.definitions: dict[str, dict[str, Any]] = {}
        self.names: dict[str, ToolName] = {}

    def add(self, tools: Any, where: str, param: str) -> None:
        """Adds a list of tools. One that an earlier list has defined is defined anew."""
        added: set[str] = set()
        for name, definition in _flattened(tools, where, param):
            if name.flat in added or self.names.setdefault(name.flat, name) != name:
                raise ApiError(400, f"Two of the tools have the same name, {name.flat}.", param)
            added.add(name.flat)
            self.definitions[name.flat] = definition

    def choice(self, given: str | dict[str, Any]) -> str | dict[str, Any]:
        """Returns a `tool_choice` in the form of a chat."""
        match given:
            case "auto" | "none":
                return given
            case "required" if self.names:
                return given
            case {"type": "allowed_tools", "mode": "auto" | "required" as mode, "tools": list(allowed)}:
                if allowed or mode == "auto":
                    tools = list(map(self._chosen, allowed))
                    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools}}
        return self._chosen(given)

    def _chosen(self, given: Any) -> dict[str, Any]:
        match given:
            case {"type": "function" | "custom" as kind}:
                name = ToolName.read(given, "A tool in tool_choice", "tool_choice").flat
                if name in self.names:
                    return {"type": kind, kind: {"name": name}}
        raise ApiError(400, CHOICES, "tool_choice")


def _flattened(tools: Any, where: str, param: str) -> Iterator[tuple[ToolName, dict[str, Any]]]:
    """Yields each tool's name and definition, with those in namespaces among the rest."""
    for place, tool in _placed(tools, where, param):
        if tool.get("type") != "namespace":
            yield _read_tool(tool, place, param)
            continue
        namespace = ToolName.read(tool, place, param).name
        about = _description(tool, place, param)
        preface = about and f"About all the tools named {namespace}{SEPARATOR}*: {about}\n\n"
        for inner_place, member in _placed(tool.get("tools"), f"{place}.tools", param):
            yield _read_tool(member, inner_place, param, namespace, preface)
            preface = ""  # it may be long, so only the first has it


def _placed(tools: Any, where: str, param: str) -> Iterator[tuple[str, dict[str, Any]]]:
    if not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
        raise ApiError(400, f"{where} must be a list of objects.", param)
    return ((f"{where}[{index}]", tool) for index, tool in enumerate(tools))


def _read_tool(
    tool: dict[str, Any], where: str, param: str, namespace: str | None = None, preface: str = ""
) -> tuple[ToolName, dict[str, Any]]:
    """Keeps the order of the tool's keys, since the template prints them."""
    kind = tool.get("type", "function")
    if kind not in ("function", "custom"):
        message = f"{where} has the type {kind}. SOAR runs no tools, and takes only function and custom ones."
        remedy = ' Codex leaves it out with web_search = "disabled".' if kind == "web_search" else ""
        raise ApiError(400, message + remedy, param, "unsupported_parameter")
    if not isinstance(callers := tool.get("allowed_callers") or ["direct"], list) or "direct" not in callers:
        raise ApiError(400, f"{where}.allowed_callers must include direct, since SOAR runs no code.", param)
    if not isinstance(tool.get("parameters"), dict | None):
        raise ApiError(400, f"{where}.parameters must be a JSON schema, as an object.", param)
    name = ToolName(ToolName.read(tool, where, param).name, namespace)
    fields = {key: value for key, value in tool.items() if key in SHOWN_KEYS and value is not None}
    fields["name"] = name.flat
    if description := preface + _description(tool, where, param):
        fields["description"] = description
    if kind == "custom" and "format" in fields:
        fields["format"] = _input_format(fields["format"], where, param)
    return name, {"type": kind, kind: fields}


def _description(tool: dict[str, Any], where: str, param: str) -> str:
    if not isinstance(description := tool.get("description") or "", str):
        raise ApiError(400, f"{where}.description must be a string.", param)
    return description


def _input_format(given: Any, where: str, param: str) -> dict[str, Any]:
    match given:
        case {"type": "text"}:
            return {"type": "text"}
        case {"type": "grammar", "syntax": "lark" | "regex" as syntax, "definition": str(definition)}:
            return {"type": "grammar", "grammar": {"syntax": syntax, "definition": definition}}
    raise ApiError(400, f"{where}.format must be text, or a grammar with a definition in lark or regex.", param)

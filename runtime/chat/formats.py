"""The formats in which models think and call tools. They are data: `reading/` reads them, and `sampling/` writes them.

A format's `fields` are those of a `response_template`, as transformers defines it. Its `sign` is a pattern for what a
chat template of its family shows. The first format whose sign is found is the model's.
"""

from typing import Any, NamedTuple

from soar.runtime.sampling.reply_constraint import CallSyntax, TurnSyntax


class ThoughtFormat(NamedTuple):
    """How a family of models sets its reasoning apart from its answer."""

    names: tuple[str, ...]  # vLLM's, for --reasoning-parser
    sign: str  # in the chat template's source
    fields: dict[str, Any]
    syntax: TurnSyntax
    start_anchor: str | None = None


class CallFormat(NamedTuple):
    """How a family of models calls tools."""

    names: tuple[str, ...]  # vLLM's, for --tool-call-parser
    sign: str  # in a rendered chat that offers a tool and calls it
    field: dict[str, Any]
    syntax: CallSyntax


_THINK = {"open": "<think>", "close": "</think>"}
_JOINED = {"repeats": True, "join": "\n\n"}

THINK_FORMAT = ThoughtFormat(
    ("deepseek_r1", "deepseek_v3", "qwen3", "glm45", "glm47", "nemotron_v3", "granite_thinking_parser", "olmo3"),
    r"</?think>",
    {"reasoning": _THINK},
    TurnSyntax("<think>", "</think>"),
)
THOUGHT_FORMATS = (
    ThoughtFormat(
        ("openai_gptoss",),
        r"<\|channel\|>analysis",
        {
            "reasoning": {"open_pattern": r"<\|channel\|>analysis\s*<\|message\|>", "close": "<|end|>", **_JOINED},
            "content": {"open": "<|message|>", "close": ["<|end|>", "<|return|>"], **_JOINED},
        },
        TurnSyntax("<|channel|>analysis<|message|>", "<|end|>", "<|start|>assistant", "<|channel|>final<|message|>"),
        start_anchor="<|start|>assistant",
    ),
    ThoughtFormat(
        ("gemma4",),
        r"<\|channel>thought",
        {"reasoning": {"open_pattern": r"<\|channel>(?:thought\n)?", "close": "<channel|>"}},
        TurnSyntax("<|channel>thought\n", "<channel|>"),
    ),
    ThoughtFormat(
        ("mistral",),
        r"\[THINK\]",
        {"reasoning": {"open": "[THINK]", "close": "[/THINK]"}},
        TurnSyntax("[THINK]", "[/THINK]"),
    ),
    ThoughtFormat(
        ("granite",),
        r"Here is my thought process:",
        {
            "reasoning": {
                "open_pattern": r"Here(?: is|'s) my thought process:",
                "close_pattern": r"Here(?: is|'s) my response: ?",
            }
        },
        TurnSyntax("Here is my thought process:", "Here is my response:"),
    ),
    ThoughtFormat(
        ("granite",),
        r"<response></response>",
        {"reasoning": _THINK, "content": {"close_pattern": r"^\s*<response>|</response>\s*\Z"}},
        TurnSyntax("<think>", "</think>"),
    ),
    ThoughtFormat(
        ("cohere_command3", "cohere_command4"),
        r"<\|START_RESPONSE\|>",
        {
            "reasoning": {"open": "<|START_THINKING|>", "close": "<|END_THINKING|>"},
            "content": {"close": ["<|START_RESPONSE|>", "<|END_RESPONSE|>"]},
        },
        TurnSyntax("<|START_THINKING|>", "<|END_THINKING|>"),
    ),
    THINK_FORMAT,
)


def _calls(content: str, name: str, arguments: str = "{content}", **field: Any) -> dict[str, Any]:
    """Returns the field `tool_calls`, given where a call's name and its arguments come from."""
    transform = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return {"repeats": True, "content": content, "transform": transform, **field}


_JSON_CALL = '{"name": "NAME", "arguments": ARGUMENTS}'
_GLM = _calls(
    "xml-inline",
    "{name}",
    open_pattern=r"<tool_call>\s*(?P<name>[^\s<]+)\s*(?=<arg_key>|</tool_call>)",
    close="</tool_call>",
    content_args={
        "tag_pattern": r"<arg_key>(?P<key>[^<]+)</arg_key>\s*<arg_value>(?P<value>.*?)"
        r"</arg_value>(?=\s*(?:<arg_key>|</tool_call>|\Z))"
    },
)
_DEEPSEEK = {
    word: f"<\uff5c{word.replace(' ', chr(0x2581))}\uff5c>"
    for word in ("tool calls begin", "tool calls end", "tool call begin", "tool call end", "tool sep")
}

CALL_FORMATS = (
    CallFormat(
        ("qwen3_xml", "qwen3_coder", "granite_toolcall_parser"),
        r"<tool_call>\s*<function=",
        _calls(
            "xml-inline",
            "{name}",
            open_pattern=r"<tool_call>\s*<function=(?P<name>[^>\n]+)>",
            close_pattern=r"</function>(?:\s*</tool_call>)?|</tool_call>",
            content_args={
                "tag_pattern": r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)"
                r"\n?</parameter>(?=\s*(?:<parameter=|</function>|</tool_call>|\Z))"
            },
        ),
        CallSyntax(
            "<tool_call>\n<function=NAME>\nARGUMENTS</function>\n</tool_call>",
            "\n",
            argument="<parameter=KEY>\nVALUE\n</parameter>\n",
            has_raw_strings=True,
            triggers=("<tool_call>",),
        ),
    ),
    CallFormat(
        ("hermes", "qwen3_json", "granite4"),
        r'<tool_call>\s*\{\s*"(name|arguments)"',
        _calls("json", "{content.name}", "{content.arguments}", open="<tool_call>", close="</tool_call>"),
        CallSyntax(f"<tool_call>\n{_JSON_CALL}\n</tool_call>", "\n", triggers=("<tool_call>",)),
    ),
    CallFormat(
        ("glm47", "glm45"),
        r"<tool_call>\w+<arg_key>",
        _GLM,
        CallSyntax(
            "<tool_call>NAMEARGUMENTS</tool_call>",
            argument="<arg_key>KEY</arg_key><arg_value>VALUE</arg_value>",
            has_raw_strings=True,
            triggers=("<tool_call>",),
        ),
    ),
    CallFormat(
        ("glm45", "glm47"),
        r"<tool_call>\w+\s+<arg_key>",
        _GLM,
        CallSyntax(
            "<tool_call>NAME\nARGUMENTS</tool_call>",
            "\n",
            argument="<arg_key>KEY</arg_key>\n<arg_value>VALUE</arg_value>\n",
            has_raw_strings=True,
            triggers=("<tool_call>",),
        ),
    ),
    CallFormat(
        ("gemma4",),
        r"<\|tool_call>call:",
        _calls(
            "json",
            "{name}",
            open_pattern=r"<\|tool_call>call:(?P<name>[^\s{<]+)\s*(?=\{)",
            close="<tool_call|>",
            content_args={"unquoted_keys": True, "string_delims": [['<|"|>', '<|"|>']]},
        ),
        CallSyntax("<|tool_call>call:NAMEARGUMENTS<tool_call|>", string_delimiter='<|"|>', triggers=("<|tool_call>",)),
    ),
    CallFormat(
        ("openai",),
        r"to=functions\.",
        _calls(
            "json",
            "{name}",
            # The recipient comes before the channel or after it.
            open_pattern=r"to=(?:functions\.)?(?P<name>[^\s<]{1,256}+)(?:<\|constrain\|>)?.{0,64}?<\|message\|>",
            close=["<|call|>", "<|end|>"],
        ),
        CallSyntax("<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>ARGUMENTS<|call|>", None),
    ),
    CallFormat(
        ("mistral",),
        r"\[TOOL_CALLS\]\w",
        _calls(
            "json",
            "{name}",
            open_pattern=r"\[TOOL_CALLS\](?P<name>[^\s\[{]+)(?:\[CALL_ID\]\w*)?(?:\[ARGS\])?",
            close_pattern=r"(?=\[TOOL_CALLS\])",
        ),
        CallSyntax("[TOOL_CALLS]NAME[ARGS]ARGUMENTS", triggers=("[TOOL_CALLS]",)),
    ),
    CallFormat(
        ("mistral",),
        r"\[TOOL_CALLS\]\s*\[",
        _calls("json", "{name}", "{arguments}", open="[TOOL_CALLS]", transform_each=True),
        CallSyntax(_JSON_CALL, ", ", "[TOOL_CALLS][", "]", triggers=("[TOOL_CALLS]",)),
    ),
    CallFormat(
        ("granite",),
        r"<\|tool_call\|>",
        _calls("json", "{name}", "{arguments}", open=["<|tool_call|>", "<tool_call>"], transform_each=True),
        CallSyntax(_JSON_CALL, ", ", "<|tool_call|>[", "]", triggers=("<|tool_call|>", "<tool_call>")),
    ),
    CallFormat(
        ("lfm2",),
        r"<\|tool_call_start\|>\[",
        _calls(
            "python-call-list",
            "{name}",
            "{arguments}",
            open="<|tool_call_start|>",
            close="<|tool_call_end|>",
            transform_each=True,
        ),
        CallSyntax(
            "NAME(ARGUMENTS)",
            ", ",
            "<|tool_call_start|>[",
            "]<|tool_call_end|>",
            argument="KEY=VALUE",
            argument_separator=", ",
            triggers=("<|tool_call_start|>",),
        ),
    ),
    CallFormat(
        ("deepseek_v3",),
        f"function{_DEEPSEEK['tool sep']}",
        _calls(
            "json",
            "{name}",
            open_pattern=rf"(?:{_DEEPSEEK['tool calls begin']})?{_DEEPSEEK['tool call begin']}"
            rf"function{_DEEPSEEK['tool sep']}(?P<name>[^\n]+)\n```json",
            close_pattern=rf"```{_DEEPSEEK['tool call end']}(?:{_DEEPSEEK['tool calls end']})?",
        ),
        CallSyntax(
            f"{_DEEPSEEK['tool call begin']}function{_DEEPSEEK['tool sep']}NAME\n```json\nARGUMENTS\n```"
            f"{_DEEPSEEK['tool call end']}",
            "\n",
            _DEEPSEEK["tool calls begin"],
            _DEEPSEEK["tool calls end"],
            triggers=(_DEEPSEEK["tool calls begin"], _DEEPSEEK["tool call begin"]),
        ),
    ),
    CallFormat(
        ("llama3_json", "llama4_json"),
        r'\{"name": "\w+", "parameters": \{"(?!type|properties)',
        # After other text, a bare object is only an example. To SOAR's reader, `^` is the start of the answer.
        _calls(
            "json",
            "{content.name}",
            "{content.parameters}",
            open_pattern=r"<\|python_tag\|>|^(?=\s*\{)",
        ),
        CallSyntax('{"name": "NAME", "parameters": ARGUMENTS}', "\n", triggers=("<|python_tag|>",)),
    ),
)

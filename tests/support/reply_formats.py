"""A small chat template for each format of reply, and ways to read a text as a reply."""

import json
import random
from itertools import pairwise

import tokenizers

from soar import SamplingParams
from soar.runtime.chat.detection import ReplyFormat
from soar.runtime.chat.planning import plan_reply
from soar.runtime.chat.rendering import ChatRenderer
from soar.runtime.reading.events import Call, Content, Reasoning, gather
from soar.runtime.text.tokenizer import Tokenizer

END = "<end>"


def _template(calls, thought="'<think>\n' + m.thinking + '\n</think>\n\n'", answer="m.content", start="<ai>"):
    """`calls` is Jinja for one call `c` of a loop, and the others are expressions."""
    return (
        GEMMA_VALUE * ("gemma(" in calls)
        + "{{ tools | tojson if tools }}{% for m in messages %}"
        + "{% if m.role != 'assistant' %}<{{ m.role }}>{{ m.content }}"
        + f"{{% else %}}{start}{{{{ {thought} if m.thinking }}}}{{{{ {answer} if m.content }}}}"
        + f"{{% for c in (m.tool_calls or []) | map(attribute='function') %}}{calls}{{% endfor %}}{{% endif %}}{END}"
        + f"{{% endfor %}}{{{{ '{start}' if add_generation_prompt }}}}"
    )


def _listed(opening, call, closing):
    return f"{{{{ '{opening}' if loop.first else ', ' }}}}{call}{{{{ '{closing}' if loop.last }}}}"


def _each_argument(text):
    return f"{{% for k, v in c.arguments.items() %}}{{{{ {text} }}}}{{% endfor %}}"


BARE = "(v if v is string else v | tojson)"
GEMMA_VALUE = (
    '{% macro gemma(v) %}{% if v is string %}<|"|>{{ v }}<|"|>'
    "{% elif v is mapping %}{{ '{' }}{% for k in v %}{{ k }}:{{ gemma(v[k]) }}{{ ',' if not loop.last }}{% endfor %}}"
    "{% elif v is sequence %}[{% for each in v %}{{ gemma(each) }}{{ ',' if not loop.last }}{% endfor %}]"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)
NAMED = '{"name": "{{ c.name }}", "arguments": {{ c.arguments | tojson }}}'
HARMONY_NEXT = "<|start|>assistant"

# By the name of the format, and then of its variant
TEMPLATES = {
    "hermes": _template(f"{{{{ '\n' }}}}<tool_call>\n{NAMED}\n</tool_call>"),
    "llama3_json": _template(NAMED.replace('arguments"', 'parameters"') + "{{ '; ' if not loop.last }}"),
    "qwen3_xml": _template(
        "{{ '\n<tool_call>\n<function=' + c.name + '>\n' }}"
        + _each_argument(f"'<parameter=' + k + '>\n' + {BARE} + '\n</parameter>\n'")
        + "</function>\n</tool_call>"
    ),
    "glm45": _template(
        "{{ '\n<tool_call>' + c.name + '\n' }}"
        + _each_argument(f"'<arg_key>' + k + '</arg_key>\n<arg_value>' + {BARE} + '</arg_value>\n'")
        + "</tool_call>"
    ),
    "glm47": _template(
        "<tool_call>{{ c.name }}"
        + _each_argument(f"'<arg_key>' + k + '</arg_key><arg_value>' + {BARE} + '</arg_value>'")
        + "</tool_call>"
    ),
    "gemma4": _template(
        "<|tool_call>call:{{ c.name }}{{ gemma(c.arguments) }}<tool_call|>",
        "'<|channel>thought\n' + m.thinking + '\n<channel|>'",
    ),
    "openai": _template(
        f"{{{{ '{HARMONY_NEXT}' if m.content or not loop.first }}}}"
        "<|channel|>commentary to=functions.{{ c.name }} <|constrain|>json<|message|>"
        "{{ c.arguments | tojson }}<|call|>",
        f"'<|channel|>analysis<|message|>' + m.thinking + '<|end|>{HARMONY_NEXT}'",
        "'<|channel|>final<|message|>' + m.content + '<|end|>'",
        HARMONY_NEXT,
    ),
    "mistral": _template(
        "[TOOL_CALLS]{{ c.name }}[ARGS]{{ c.arguments | tojson }}", "'[THINK]' + m.thinking + '[/THINK]'"
    ),
    "mistral list": _template(_listed("[TOOL_CALLS] [", NAMED[:-1] + ', "id": "a1b2c3d4e"}', "]")),
    "granite": _template(
        _listed("<|tool_call|>[", NAMED, "]"),
        "'Here is my thought process:\n' + m.thinking + '\nHere is my response: '",
    ),
    "lfm2": _template(
        _listed(
            "<|tool_call_start|>[",
            "{{ c.name }}(" + _each_argument("k + '=' + v | tojson + ('' if loop.last else ', ')") + ")",
            "]<|tool_call_end|>",
        )
    ),
    "deepseek_v3": _template(
        "{{ '<｜tool▁calls▁begin｜>' if loop.first else '\n' }}<｜tool▁call▁begin｜>function<｜tool▁sep｜>"
        "{{ c.name + '\n```json\n' + c.arguments | tojson }}\n```<｜tool▁call▁end｜>"
        "{{ '<｜tool▁calls▁end｜>' if loop.last }}"
    ),
}

QUESTION = {"role": "user", "content": "Go on."}
PROPERTIES = {
    "text": {"type": "string"},
    "code": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "count": {"type": "integer"},
    "ratio": {"type": "number"},
    "force": {"type": "boolean"},
    "nested": {"$ref": "#/$defs/nested"},
    "items": {"type": "array"},
}
SCHEMA = {"type": "object", "properties": PROPERTIES, "$defs": {"nested": {"type": "object"}}}
TOOLS = [
    {"type": "function", "function": {"name": "edit", "description": "Edits.", "parameters": SCHEMA}},
    {"type": "function", "function": {"name": "get-time", "description": "Tells."}},
]


def with_templates(default, response_template=None, **named):
    settings = {"chat_templates": {"default": default, **named}, "response_template": response_template}
    return Tokenizer(tokenizers.Tokenizer(tokenizers.models.BPE()), settings)


class Model:
    """A chat template or a whole tokenizer, and what SOAR makes of it."""

    def __init__(self, template, response_template=None, reasoning_parser=None, tool_call_parser=None, **named):
        is_source = isinstance(template, str)
        self.tokenizer = with_templates(template, response_template, **named) if is_source else template
        self.format = ReplyFormat(self.tokenizer, reasoning_parser, tool_call_parser)
        self.render = ChatRenderer(self.tokenizer, self.format, None).render

    def plan(self, messages=(QUESTION,), params=None, **options):
        chat = self.render(messages, **{"tools": TOOLS, "tool_choice": "auto"} | options)
        return plan_reply(self.format, chat, params or SamplingParams())

    def reader(self, *arguments, **options):
        return self.plan(*arguments, **options)[1].make_reader

    def reply_text(self, turn):
        """Returns what the template writes for an assistant's message, after the prompt that leads to it."""
        prompt = self.render([QUESTION], tools=TOOLS).quoted
        chat = [QUESTION, turn | {"thinking": turn.get("reasoning")}]
        whole = self.tokenizer.choose_template(None, TOOLS).run(chat, TOOLS, {})
        assert whole.startswith(prompt)
        return whole.removeprefix(prompt).removesuffix(END)


def as_message(reasoning, content, calls):
    written = [{"type": "function", "function": {"name": name, "arguments": arguments}} for name, arguments in calls]
    return {"role": "assistant", "reasoning": reasoning, "content": content, "tool_calls": written}


def events_of(make_reader, pieces, ending=""):
    reader = make_reader()
    for piece in pieces:
        reader.feed(piece)
    reader.finish(ending)
    return reader.events


def turn_of(events):
    """Returns the reasoning, the content and the calls."""
    parts = gather(events)
    texts = ("".join(part.text for part in parts if isinstance(part, kind)) for kind in (Reasoning, Content))
    calls = (part for part in parts if isinstance(part, Call))
    return *texts, [(call.name, call.arguments if call.is_custom else json.loads(call.arguments)) for call in calls]


def cut_up(text, rng):
    cuts = sorted(rng.choices(range(len(text) + 1), k=rng.choice([1, 5, len(text) // 3])))
    return [text[start:end] for start, end in pairwise([0, *cuts, None])]


def read(make_reader, text, ending=""):
    """Returns the turn in a text, and checks that it is the same however the text is cut."""
    turn, rng = turn_of(events_of(make_reader, [text], ending)), random.Random(text)
    for pieces in text, cut_up(text, rng), cut_up(text, rng):
        assert turn_of(events_of(make_reader, pieces, ending)) == turn, pieces
    return turn

"""Chat templates with tools, replies for the parrot to say through them, and a way to compare calls."""

import json
from functools import cache

import soar
from tests.support.servers import byte_folder

SPECIAL = ["<end>", "<say>", "<pad>", "<tool_call>", "</tool_call>", "<|python_tag|>", "<think>", "</think>"]
# These are as particular as Qwen3's: about null content, the key tool_calls, and tools of none.
HERMES = """{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}
{% for m in messages %}{{ m.role + ': ' + m.content + m.get('tool_call_id', '') }}
{% for call in m.tool_calls %}
<tool_call>{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}</tool_call>
{% endfor %}{{ eos_token if m.role == 'assistant' }}{% endfor %}"""
# Its prompt opens a thought if `thinks` is set, closes one if `enable_thinking` is false, and else leaves the choice.
THINKER = """{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}
{% for m in messages %}{{ m.role + ': ' }}
{%- if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}
{% for call in m.tool_calls %}
<tool_call>{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}</tool_call>
{% endfor %}{{ eos_token if m.role == 'assistant' }}{% endfor %}
{% if add_generation_prompt %}assistant: {{ '<think></think>' if enable_thinking is false else '<think>' if thinks }}
{%- endif %}"""


@cache
def thinker_artifact(parent):
    """Returns an artifact with THINKER, for a parrot that is served with --allow-control-tokens."""
    folder = byte_folder(parent / "thinker", THINKER, SPECIAL)
    return soar.compile(folder, parent / "thinker-artifact", target="cpu", random_weights=True)


def dictation(*replies):
    """Returns a user's text that dictates the first reply, and the next after each of the assistant's messages."""
    return f"<say>{'<say>'.join(replies)}<say>"


def written(call, key="arguments"):
    return json.dumps({"name": call[0], key: call[1]}, ensure_ascii=False)


def tagged(call):
    return f"<tool_call>\n{written(call)}\n</tool_call>"


def history(arguments, content, name="edit"):
    call = {"id": "call_1", "type": "function", "function": {"name": name, "arguments": arguments}}
    return [
        {"role": "user", "content": "Hello"},
        {"role": "assistant", "content": content, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "call_1", "content": "Sunny"},
    ]


def summary(choice):
    calls = [(call.function.name, json.loads(call.function.arguments)) for call in choice.message.tool_calls or []]
    return choice.message.content, calls, choice.finish_reason

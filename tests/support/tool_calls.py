"""A chat template with tools, and a way to compare calls."""

import json

SPECIAL = ["<end>", "<say>", "<pad>", "<tool_call>", "</tool_call>", "<|python_tag|>", "<think>", "</think>"]
# These two are as particular as Qwen3's and Llama 3.1's: about null content, the key tool_calls, and tools of none.
HERMES = """{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}
{% for m in messages %}{{ m.role + ': ' + m.content + m.get('tool_call_id', '') }}
{% for call in m.tool_calls %}
<tool_call>{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}</tool_call>
{% endfor %}{{ eos_token if m.role == 'assistant' }}{% endfor %}{{ '<think>' if thinks }}"""


def summary(choice):
    calls = [(call.function.name, json.loads(call.function.arguments)) for call in choice.message.tool_calls or []]
    return choice.message.content, calls, choice.finish_reason

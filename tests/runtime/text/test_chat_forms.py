"""No text of a chat is lost for its role or its form, however particular the template."""

import json
from copy import deepcopy

import pytest
import tokenizers

from soar import SoarError
from soar.runtime.text import chat_template
from soar.runtime.text.tokenizer import Tokenizer

KNOWN_ROLES = (
    "{% for m in messages if m.role in ('system', 'user', 'assistant') %}[{{ m.role + ':' + m.content }}]{% endfor %}"
)
ANY_ROLE = "{% for m in messages %}[{{ m.role }}:{{ m.content }}]{% endfor %}"
FIRST_ONLY = """{% if messages[0].role in ('system', 'developer') %}
{% set head = messages[0].content %}[{{ messages[0].role }}:{{ head if head is string else head[0].text }}]
{%- endif %}{% for m in messages if m.role == 'user' %}[user:{{ m.content }}]{% endfor %}"""
ONLY_PARTS = "{% for m in messages %}{% for part in m.content %}[{{ part.text }}]{% endfor %}{% endfor %}"
CALLS = """{% for m in messages %}{% if m.tool_calls %}{% set f = m.tool_calls[0].function %}
[{{ f.name }}{{ f.arguments | tojson }}]{% else %}[{{ m.role }}:{{ m.content }}]{% endif %}{% endfor %}"""
ONE_CALL = "{% for m in messages if m.tool_calls | length > 1 %}{{ raise_exception('one call') }}{% endfor %}" + CALLS
STRING_ARGUMENTS = (
    "{% for m in messages %}{% for c in m.tool_calls %}{{ c.type + c.function.arguments }}{% endfor %}{% endfor %}"
)


def rendered(template, *messages, **options):
    tokenizer = Tokenizer(tokenizers.Tokenizer(tokenizers.models.BPE()), {"chat_templates": {"default": template}})
    before = deepcopy(messages)
    chat = tokenizer.render_chat(messages, **options)
    assert messages == before
    return chat


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


def call(name, arguments="{}"):
    return {"id": name, "function": {"name": name, "arguments": arguments}}


@pytest.mark.parametrize(
    ("template", "messages", "expected"),
    [
        (KNOWN_ROLES, [said("developer", "Write Dutch.")], "[system:Write Dutch.]"),
        (ANY_ROLE, [said("developer", "a"), said("narrator", "b")], "[system:a][narrator:b]"),
        (FIRST_ONLY, [said("developer", "a")], "[developer:a]"),
        (FIRST_ONLY, [said("system", parts("a", "b"))], "[system:a\nb]"),
        (FIRST_ONLY, [said("system", "a"), said("developer", "b"), said("user", "c")], "[system:a\n\nb][user:c]"),
        (FIRST_ONLY, [said("user", parts("a"))], "[user:a]"),
        (ONLY_PARTS, [said("user", parts("a", "b"))], "[a][b]"),
        (ONLY_PARTS, [said("user", "a"), said("assistant", "b")], "[a][b]"),
        (KNOWN_ROLES, [said("usr", ""), said("user", "a")], "[user:a]"),
        (CALLS, [said("assistant", "So:", tool_calls=[call("f")])], "[assistant:So:][f{}]"),
        (STRING_ARGUMENTS, [said("assistant", None, tool_calls=[call("f", {"é": 1})])], 'function{"é": 1}'),
    ],
)
def test_a_chat_is_recast_until_the_template_shows_it(template, messages, expected):
    assert rendered(template, *messages).quoted == expected


@pytest.mark.parametrize("template", [CALLS, ONE_CALL], ids=["drops the others", "refuses several"])
def test_parallel_calls_each_get_a_message_before_their_own_result(template):
    results = [said("tool", f"of {name}", tool_call_id=name) for name in "gf"]
    chat = said("assistant", "So:", tool_calls=[call("f"), call("g"), call("h")]), *results, said("user", "a")
    assert rendered(template, *chat).quoted == "[assistant:So:][f{}][tool:of f][g{}][tool:of g][h{}][user:a]"


@pytest.mark.parametrize(
    ("template", "messages", "options", "cause"),
    [
        (KNOWN_ROLES, [said("usr", "a")], {}, "role 'usr'"),
        (KNOWN_ROLES, [said("user", "a"), said("tool", "a")], {}, "role 'tool'"),
        (FIRST_ONLY, [said("user", "a"), said("system", parts("a"))], {}, "role 'system'"),
        (ANY_ROLE, [said("assistant", "", tool_calls=[call("f")])], {}, "drop the tool_calls"),
        (ANY_ROLE, [said("user", "f")], {"tools": [{"function": {"name": "f"}}]}, "drop the tools"),
        (ANY_ROLE, [{"role": "user", "text": "a"}], {}, "needs content"),
        (ANY_ROLE, [{"role": "assistant", "contents": "a"}], {}, "needs content"),
        (ANY_ROLE, [said("user", [{"type": "text", "content": "a"}])], {}, "not text"),
        (ANY_ROLE, [said("tool", [*parts("a"), {"type": "image_url", "image_url": {}}])], {}, "not text"),
        (ANY_ROLE, [said("assistant", None, audio={"id": "1"})], {}, "audio"),
        (CALLS, [said("assistant", "", tool_calls=[call("f", '{"a":' * 600 + "1" + "}" * 600)])], {}, "too deeply"),
    ],
)
def test_what_would_be_lost_is_refused(template, messages, options, cause):
    with pytest.raises(SoarError, match=cause):
        rendered(template, *messages, **options)


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        (said("user", None), "[user:]"),
        (said("system", []), "[system:]"),
        ({"role": "assistant"}, "[assistant:]"),
        (said("assistant", None, tool_calls=None, refusal=None, function_call=None), "[assistant:]"),
        (said("assistant", None, refusal="No."), "[assistant:No.]"),
        (said("assistant", [{"type": "refusal", "refusal": "No."}]), "[assistant:No.]"),
        (said("user", ["a", {"type": "input_text", "text": "b"}, {"text": "c"}]), "[user:a\nb\nc]"),
        (said("user", parts("a")[0]), "[user:a]"),
        (said("tool", {"type": "sunny", "é": None}), '[tool:{"type": "sunny", "é": null}]'),
        (said("tool", parts("")), "[tool:]"),
        (said("tool", {"type": "error", "error": 1}), '[tool:{"type": "error", "error": 1}]'),
        (said("assistant", "", tool_calls=[{"function": {"name": "f", "args": {"a": 1}}}]), '[f{"a": 1}]'),
        (said("tool", []), "[tool:[]]"),
        (said("tool", 7), "[tool:7]"),
        (said("function", "a", name="f"), "[tool:a]"),
        (said("assistant", None, function_call=call("f")["function"]), "[f{}]"),
        *(
            (said("assistant", None, tool_calls=[call("f", bad)]), f"[f{json.dumps({'arguments': bad})}]")
            for bad in ('{"city": "Zu', "[1]", "{'a': 1}", "[" * 2000)
        ),
    ],
)
def test_a_message_is_read_as_its_client_means_it(message, expected):
    assert rendered(CALLS, message).quoted == expected


def test_the_opening_holds_nothing_of_a_finished_message():
    template = ANY_ROLE + "{{ '<think>' if add_generation_prompt }}"
    chat = said("user", "<think>"), said("assistant", parts("So", "far"))
    assert rendered(template, chat[0], add_generation_prompt=True)[1:] == ("]<think>", "")
    assert rendered(template, *chat, continue_final_message=True)[1:] == ("][assistant:So\nfar", "So\nfar")


def test_splitting_calls_adds_no_turn_and_keeps_the_reasoning():
    template = CALLS.replace("[{{ f.name", "[{{ m.thinking }}{{ f.name")
    chat = said("assistant", None, reasoning_content="", reasoning="Hm.", tool_calls=[call("f"), call("g")])
    assert rendered(template, chat, said("tool", "a"), said("tool", "b")).quoted == "[Hm.f{}][tool:a][g{}][tool:b]"


def test_a_template_is_stopped_when_it_has_written_too_much():
    with pytest.raises(SoarError, match="over 16777216 characters"):
        rendered("{% for m in messages %}{{ messages[0].content }}{% endfor %}", *[said("user", "a" * 10**6)] * 20)


def test_a_template_is_stopped_when_its_time_is_up():
    endless = (
        "{% for a in messages %}{% for b in messages %}{% for c in messages if c.role == 1 %}" + "{% endfor %}" * 3
    )
    with pytest.raises(SoarError, match="takes over"), chat_template.time_for_templates(0.05):
        rendered(endless, *[said("user", "a")] * 2000)

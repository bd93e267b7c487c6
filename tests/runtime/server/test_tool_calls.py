"""Tool calls through the openai client, against a server whose replies the prompt dictates."""

import json
import runpy

import openai
import pydantic
import pytest
import tokenizers
from transformers import AutoTokenizer

import soar
from soar.runtime.server.errors import ApiError
from soar.runtime.server.protocol import TokenizeRequest
from soar.runtime.server.tool_parser import STYLES
from soar.runtime.server.tools import ToolSupport
from soar.runtime.text.chat_messages import read_messages
from soar.runtime.text.tokenizer import Tokenizer
from tests.support.folders import TEMPLATE
from tests.support.servers import NAME, ROOT, byte_folder, serving
from tests.support.tool_calls import HERMES, SPECIAL, summary

LLAMA = """{% if tools is not none %}Functions: {{ tools | tojson(indent=4) }}{% endif %}
{% for m in messages %}{% if 'tool_calls' in m %}{% set call = m.tool_calls[0].function %}
{"name": "{{ call.name }}", "parameters": {{ call.arguments | tojson }}}
{% else %}{{ m.role + ': ' + m.content }}{% endif %}{% endfor %}"""

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOLS = [
    {"type": "function", "function": {"name": "get_weather", "parameters": SCHEMA, "description": "<é>"}},
    {"function": {"name": "get_time"}, "type": "function"},
]
WEATHER, TIME = ("get_weather", {"city": "Zürich 😀"}), ("get_time", {})


def written(call, key="arguments"):
    return json.dumps({"name": call[0], key: call[1]}, ensure_ascii=False)


def tagged(call):
    return f"<tool_call>\n{written(call)}\n</tool_call>"


def saying(*replies):
    return [{"role": "user", "content": f"<say>{'<say>'.join(replies)}<say>"}]


def history(arguments, content):
    call = {"id": "call_1", "type": "function", "function": {"name": "get_weather", "arguments": arguments}}
    return [
        {"role": "user", "content": "Hello"},
        {"role": "assistant", "content": content, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "call_1", "content": "Sunny"},
    ]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return byte_folder(tmp_path_factory.mktemp("tools") / "model", HERMES, SPECIAL)


@pytest.fixture(scope="module")
def artifact(folder):
    return soar.compile(folder, folder.parent / "artifact", target="cpu", random_weights=True)


@pytest.fixture(scope="module")
def server(artifact):
    with serving(artifact, "--allow-control-tokens", parrot_step=0) as server:
        yield server
        server.wait_until_idle()
        assert "Traceback" not in server.log


@pytest.fixture(scope="module")
def client(server):
    with server.openai() as client:
        yield client


def ask(client, *replies, **fields):
    """Returns each choice's summary. Checks that the client adds up the same from a stream, and that ids differ."""
    asked = {"model": NAME, "messages": saying(*replies), "tools": TOOLS, "n": len(replies)} | fields
    plain = client.chat.completions.create(**asked)
    with client.chat.completions.stream(**asked) as stream:
        streamed = stream.until_done().current_completion_snapshot
    assert list(map(summary, streamed.choices)) == list(map(summary, plain.choices))
    calls = [call for choice in plain.choices + streamed.choices for call in choice.message.tool_calls or []]
    assert len({call.id for call in calls if call.type == "function"}) == len(calls)
    return list(map(summary, plain.choices))


@pytest.mark.parametrize(
    ("reply", "fields", "expected"),
    [
        (tagged(WEATHER), {}, (None, [WEATHER], "tool_calls")),
        (tagged(TIME), {"tool_choice": "auto", "logprobs": True}, (None, [TIME], "tool_calls")),
        (f"So:\n{tagged(WEATHER)}\n{tagged(TIME)}Done", {}, ("So:\n\nDone", [WEATHER, TIME], "tool_calls")),
        (tagged(WEATHER) + tagged(TIME), {"parallel_tool_calls": False}, (None, [WEATHER], "tool_calls")),
        (tagged(WEATHER) + tagged(TIME), {"stop": "</tool_call>"}, (None, [WEATHER], "tool_calls")),
        (tagged(TIME).replace("_call", "<pad>_call"), {}, (None, [TIME], "tool_calls")),
        (tagged(("get_time", {"a": "</tool_call>"})), {}, (None, [("get_time", {"a": "</tool_call>"})], "tool_calls")),
        (tagged(TIME) * 2, {"max_tokens": 48}, ('<tool_call>\n{"nam', [TIME], "length")),
        ("<tool_call>{oops}</tool_call>", {}, ("<tool_call>{oops}</tool_call>", [], "stop")),
        ("No <pad>need. ", {}, ("No need. ", [], "stop")),
        ("a<pad>", {"extra_body": {"skip_special_tokens": False}}, ("a<pad>", [], "stop")),
        ("", {}, ("", [], "stop")),
        (tagged(TIME), {"tool_choice": "none"}, (f"\n{written(TIME)}\n", [], "stop")),
        (tagged(TIME), {"tools": []}, (f"\n{written(TIME)}\n", [], "stop")),
    ],
)
def test_replies(client, reply, fields, expected):
    assert ask(client, reply, **fields) == [expected]


def test_a_call_in_a_thought_that_the_prompt_opened_is_none(client):
    rejected, thinks = f"I could {tagged(TIME)} but no.</think>No.", {"chat_template_kwargs": {"thinks": True}}
    assert ask(client, rejected, f"</think>{tagged(TIME)}", extra_body=thinks) == [
        (rejected, [], "stop"),
        ("</think>", [TIME], "tool_calls"),
    ]
    assert ask(client, f"<think>{rejected}") == [(f"<think>{rejected}", [], "stop")]


def test_each_choice_has_its_own_calls(client):
    assert ask(client, tagged(WEATHER) + tagged(TIME), "No.", tagged(TIME)) == [
        (None, [WEATHER, TIME], "tool_calls"),
        ("No.", [], "stop"),
        (None, [TIME], "tool_calls"),
    ]


def test_vllms_flags_choose_the_style(artifact):
    weather, time = written(WEATHER, "parameters"), written(TIME, "parameters")
    flags = "--enable-auto-tool-choice", "--tool-call-parser", "llama3_json", "--allow-control-tokens"
    with serving(artifact, *flags, parrot_step=0) as server, server.openai() as client:
        assert ask(client, weather, f"<|python_tag|>{weather}; {time}", '{"name": "Ada"}') == [
            (None, [WEATHER], "tool_calls"),
            (None, [WEATHER, TIME], "tool_calls"),
            ('{"name": "Ada"}', [], "stop"),
        ]


def test_the_clients_typed_tools_work_though_they_are_strict(client):
    class Weather(pydantic.BaseModel):
        city: str

    tools = [openai.pydantic_function_tool(Weather, name="get_weather")]
    message = (
        client.chat.completions.parse(model=NAME, messages=saying(tagged(WEATHER)), tools=tools).choices[0].message
    )
    assert tools[0]["function"]["strict"] and message.tool_calls[0].function.parsed_arguments == Weather(**WEATHER[1])


def test_the_example(server, capsys):
    main = runpy.run_path(str(ROOT / "examples" / "tool_calls.py"))["main"]
    main(saying(tagged(WEATHER), "Take no coat.")[0]["content"], server.url)
    call, answer = capsys.readouterr().out.splitlines()
    assert call.endswith("sunny in Zürich 😀.") and answer == "Take no coat."


@pytest.mark.parametrize(("choice", "shown"), [("auto", TOOLS), ("none", None)])
def test_the_prompt_equals_transformers(server, folder, choice, shown):
    expected = AutoTokenizer.from_pretrained(folder).apply_chat_template(history(WEATHER[1], ""), tools=shown)
    body = {"messages": history(json.dumps(WEATHER[1]), None), "tools": TOOLS, "tool_choice": choice}
    chat = server.http.post("/v1/chat/completions", json=body | {"max_tokens": 1, "return_token_ids": True}).json()
    assert (
        chat["prompt_token_ids"] == server.http.post("/tokenize", json=body).json()["tokens"] == expected["input_ids"]
    )


def with_templates(default, **named):
    return Tokenizer(tokenizers.Tokenizer(tokenizers.models.BPE()), {"chat_templates": {"default": default, **named}})


@pytest.mark.parametrize("template", [HERMES, LLAMA], ids=STYLES)
@pytest.mark.parametrize(("given", "meant"), [('{"b": 1, "a": "é"}', {"b": 1, "a": "é"}), ("", {}), ({"a": 1},) * 2])
def test_a_history_renders_as_templates_expect(folder, template, given, meant):
    last = {"role": "assistant", "content": "Sunny."}
    ours = with_templates(template).apply_chat_template(
        [*history(given, None), last | {"tool_calls": []}], tools=TOOLS, tokenize=False, eos_token="<end>"
    )
    assert ours == AutoTokenizer.from_pretrained(folder).apply_chat_template(
        [*history(meant, ""), last], tools=TOOLS, tokenize=False, chat_template=template
    )


@pytest.mark.parametrize(
    ("tokenizer", "style"),
    [
        (with_templates(HERMES), "hermes"),
        (with_templates(LLAMA), "llama3_json"),
        (with_templates(TEMPLATE, tool_use=HERMES), "hermes"),
        (with_templates('{{ tools }} Reply <tool_call>{"name": NAME, "arguments": OBJECT}</tool_call>'), "hermes"),
    ],
)
def test_the_style_comes_from_the_template(tokenizer, style):
    assert ToolSupport(tokenizer, None).style() == STYLES[style]


@pytest.mark.parametrize(
    "template",
    [
        HERMES.replace("<tool_call>", "<tool_call><function>"),
        HERMES.replace("<tool_call>", "[CALLS]"),
        '{% for t in tools %}{"name": "{{ t.function.name }}", "parameters": {{ t.function.parameters | tojson }}}'
        "{% endfor %}",
    ],
    ids=["xml", "other markers", "only a list of tools"],
)
def test_an_unknown_style_is_refused(template):
    with pytest.raises(ApiError, match="--tool-call-parser"):
        ToolSupport(with_templates(template), None).style()


@pytest.mark.parametrize("tokenizer", [None, with_templates(TEMPLATE), with_templates("{% if %}")])
def test_no_flag_makes_up_for_a_template_that_ignores_tools(tokenizer):
    support = ToolSupport(tokenizer, "hermes")
    assert support.for_template(TokenizeRequest(tools=TOOLS, tool_choice="none"), saying()) is None
    with pytest.raises(ApiError, match="no chat template that shows tools"):
        support.for_template(TokenizeRequest(tools=TOOLS), saying())


def test_earlier_calls_are_not_lost_to_a_second_template():
    support, messages = ToolSupport(with_templates(TEMPLATE, tool_use=HERMES), None), history("{}", None)
    assert support.for_template(TokenizeRequest(tools=TOOLS, tool_choice="none"), messages) == TOOLS
    with pytest.raises(ApiError, match="only beside tools"):
        support.for_template(TokenizeRequest(), messages)


@pytest.mark.parametrize(("content", "before"), [(None, ""), ("So:", "So:\n")])
def test_earlier_calls_become_content_for_a_template_that_ignores_them(content, before):
    template = '{{ tools }} <tool_call>{"name": ...}</tool_call> {% for m in messages %}[{{ m.content }}]{% endfor %}'
    tokenizer, messages = with_templates(template), history(json.dumps(WEATHER[1]), content)
    shown = ToolSupport(tokenizer, None).with_calls_shown(messages)
    assert tokenizer.apply_chat_template(shown, tokenize=False).endswith(f"[Hello][{before}{tagged(WEATHER)}][Sunny]")
    assert ToolSupport(with_templates(HERMES), None).with_calls_shown(messages) == read_messages(messages)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"tool_choice": 1}, "tool_choice"),
        ({"tools": TOOLS[0]}, "tools: .* list"),
        ({"tools": [1] * 20_000}, "tools: .* dictionary"),
        ({"tools": [*TOOLS, {"type": "web_search"}]}, r"tools\[2\] must"),
        ({"tools": [{"type": "function", "name": "f"}]}, r"tools\[0\] must"),
        ({"tools": [{"function": {"name": ""}}]}, "needs a name"),
        ({"tools": [{"function": {"name": "f", "parameters": "{}"}}]}, "parameters must"),
        ({"tools": [{"function": {"name": "f", "description": 1}}]}, "description must"),
        ({"tools": TOOLS * 2}, "same name"),
        ({"messages": [{"role": "assistant", "tool_calls": "f"}]}, "must be a list"),
        ({"messages": [{"role": "assistant", "tool_calls": [{"function": None}]}]}, "must be like"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistake_is_a_400_that_names_it(client, fields, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        client.chat.completions.create(model=NAME, messages=saying("a"), tools=TOOLS, extra_body=fields)

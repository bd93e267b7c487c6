"""Reasoning and tool calls through the openai client, against a server whose replies the prompt dictates."""

import json
import runpy

import openai
import pydantic
import pytest
from transformers import AutoTokenizer

from tests.support.servers import NAME, ROOT, serving
from tests.support.tool_calls import dictation, history, summary, tagged, thinker_artifact, written

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOLS = [
    {"type": "function", "function": {"name": "get_weather", "parameters": SCHEMA, "description": "<é>"}},
    {"function": {"name": "get_time"}, "type": "function"},
]
WEATHER, TIME = ("get_weather", {"city": "Zürich 😀"}), ("get_time", {})


def saying(*replies):
    return [{"role": "user", "content": dictation(*replies)}]


@pytest.fixture(scope="module")
def artifact(tmp_path_factory):
    return thinker_artifact(tmp_path_factory.getbasetemp())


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
    thoughts = [[getattr(each.message, "reasoning", None) for each in one.choices] for one in (plain, streamed)]
    assert thoughts[0] == thoughts[1]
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
        (tagged(("unknown", {"a": 1})), {}, (None, [("unknown", {"a": 1})], "tool_calls")),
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


THINKS = {"chat_template_kwargs": {"thinks": True}}


def test_a_call_in_a_thought_is_none(client):
    rejected = f"I could {tagged(TIME)} but no.</think>No."
    assert ask(client, rejected, f"</think>{tagged(TIME)}", extra_body=THINKS) == [
        ("No.", [], "stop"),
        (None, [TIME], "tool_calls"),
    ]
    assert ask(client, f"<think>{rejected}") == [("No.", [], "stop")]


@pytest.mark.parametrize(
    ("reply", "fields", "reasoning", "content", "tokens"),
    [
        ("Two and two.</think>Four.", THINKS, "Two and two.", "Four.", 12),
        ("<think>\nA. B\n</think>\n\nC. D\nE", {"stop": ["\n", "<"]}, "A. B", "C. D", 6),
        ("<think>A. B</think>C. D", {"stop": ".", "include_reasoning": False}, None, "C", 4),
        ("<think>A long thought", {"max_tokens": 7}, "A long", "", 6),
        ("Four.", THINKS | {"reasoning_effort": "none"}, None, "Four.", 0),
    ],
)
def test_reasoning(client, reply, fields, reasoning, content, tokens):
    asked = {"model": NAME, "messages": saying(reply), "extra_body": fields}
    whole = client.chat.completions.create(**asked)
    assert (whole.choices[0].message.reasoning, whole.choices[0].message.content) == (reasoning, content)
    *chunks, last = client.chat.completions.create(**asked, stream=True, stream_options={"include_usage": True})
    deltas = [chunk.choices[0].delta for chunk in chunks]
    assert "".join(getattr(each, "reasoning", "") for each in deltas) == (reasoning or "")
    assert "".join(each.content for each in deltas) == content
    assert [each.usage.completion_tokens_details.reasoning_tokens for each in (whole, last)] == [tokens] * 2


def test_a_call_that_is_cut_short_is_content_or_is_streamed_as_far_as_it_came(client):
    asked = {"model": NAME, "messages": saying(tagged(WEATHER)), "tools": TOOLS, "max_tokens": 50}
    (whole,) = client.chat.completions.create(**asked).choices
    assert summary(whole) == (tagged(WEATHER)[:60], [], "length")
    choices = [chunk.choices[0] for chunk in client.chat.completions.create(**asked, stream=True)]
    pieces = [call.function.arguments for choice in choices for call in choice.delta.tool_calls or []]
    assert ("".join(pieces), choices[-1].finish_reason) == ('{"city": "Z', "length")


def test_a_custom_tool_and_its_past_call(server, client):
    tools, text = [{"type": "custom", "custom": {"name": "patch", "format": {"type": "text"}}}], 'a\n"b"'
    asked = {"model": NAME, "messages": saying(tagged(("patch", {"input": text})), "Done."), "tools": tools}
    message = client.chat.completions.create(**asked).choices[0].message
    assert (message.tool_calls[0].custom.name, message.tool_calls[0].custom.input) == ("patch", text)
    chunks = client.chat.completions.create(**asked, stream=True)
    entries = [call.model_dump() for chunk in chunks for call in chunk.choices[0].delta.tool_calls or []]
    assert "".join(entry["custom"]["input"] for entry in entries) == text
    with pytest.raises(openai.APIError, match="malformed"):
        broken = saying('<tool_call>{"name": "patch", "arguments": {"input": "a"b"}}')
        list(client.chat.completions.create(**asked | {"messages": broken}, stream=True))
    asked["messages"] += [message, {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "ok"}]
    second = client.chat.completions.create(**asked, extra_body={"return_prompt_text": True})
    assert second.choices[0].message.content == "Done." and written(("patch", {"input": text})) in second.prompt_text
    assert second.usage.prompt_tokens_details.cached_tokens >= 256


def test_each_choice_has_its_own_calls(client):
    assert ask(client, tagged(WEATHER) + tagged(TIME), "No.", tagged(TIME)) == [
        (None, [WEATHER, TIME], "tool_calls"),
        ("No.", [], "stop"),
        (None, [TIME], "tool_calls"),
    ]


def test_vllms_flags_choose_the_format_and_the_templates_variables(artifact):
    weather, time = written(WEATHER, "parameters"), written(TIME, "parameters")
    flags = "--enable-auto-tool-choice", "--tool-call-parser", "llama3_json", "--allow-control-tokens"
    flags += "--reasoning-parser=qwen3", '--default-chat-template-kwargs={"enable_thinking": false}'
    with serving(artifact, *flags, parrot_step=0) as server, server.openai() as client:
        for fields, ending in ({}, "<think></think>"), ({"reasoning_effort": "low"}, "assistant: "):
            body = {"messages": saying("a"), "return_prompt_text": True} | fields
            assert server.http.post("/v1/chat/completions", json=body).json()["prompt_text"].endswith(ending)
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
def test_the_prompt_equals_transformers(server, artifact, choice, shown):
    tokenizer = AutoTokenizer.from_pretrained(artifact.parent / "thinker")
    expected = tokenizer.apply_chat_template(
        history(WEATHER[1], "", WEATHER[0]), tools=shown, add_generation_prompt=True
    )
    body = {"messages": history(json.dumps(WEATHER[1]), None, WEATHER[0]), "tools": TOOLS, "tool_choice": choice}
    chat = server.http.post("/v1/chat/completions", json=body | {"max_tokens": 1, "return_token_ids": True}).json()
    assert (
        chat["prompt_token_ids"] == server.http.post("/tokenize", json=body).json()["tokens"] == expected["input_ids"]
    )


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
        ({"tools": [{"type": "custom", "custom": {"name": "f", "format": {"type": "x"}}}]}, "format of a custom"),
        ({"tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [{}]}}}, "tool_choice"),
        ({"include_reasoning": False, "logprobs": True}, "would show the thought"),
        ({"thinking_token_budget": -2}, "thinking_token_budget"),
        ({"tools": TOOLS * 2}, "same name"),
        ({"messages": [{"role": "assistant", "tool_calls": "f"}]}, "must be a list"),
        ({"messages": [{"role": "assistant", "tool_calls": [{"function": None}]}]}, "must be like"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistake_is_a_400_that_names_it(client, fields, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        client.chat.completions.create(model=NAME, messages=saying("a"), tools=TOOLS, extra_body=fields)

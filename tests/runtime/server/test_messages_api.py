"""Anthropic's Messages API, through its SDK, against a server whose parrot says what each test dictates."""

import json

import anthropic
import pytest

from soar.runtime.server.errors import MESSAGES_PATH
from soar.runtime.server.messages.request import MessagesRequest
from soar.runtime.text.chat_messages import read_messages
from soar.runtime.text.chat_template import ChatTemplate
from tests.support.servers import NAME, serving, until
from tests.support.tool_calls import dictation, tagged, thinker_artifact

KEY, CONTEXT, MAX_BODY = "secret", 16384, 100_000
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "weather", "description": "Looks outside.", "input_schema": CITY}
FORMAT = {"format": {"type": "json_schema", "schema": CITY}}
CLOCK = {"name": "clock", "input_schema": {"type": "object"}}
PARIS, OSLO = ("weather", {"city": "Paris"}), ("weather", {"city": 'Øslo "N"'})
MALFORMED = '<tool_call>\n{"name": "weather", "arguments": {"city": "Paris" oops}}\n</tool_call>'
VALID = {"messages": [{"role": "user", "content": dictation("Yes.")}], "max_tokens": 500}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
# As Qwen3.5's does, it allows a system message only first, and drops the thoughts before the user's last message.
PARTICULAR = """{% set last = namespace(user=0) %}
{% for m in messages %}{% if m.role == 'user' %}{% set last.user = loop.index %}{% endif %}{% endfor %}
{% for m in messages %}{{ raise_exception('System first.') if m.role == 'system' and not loop.first }}
{{ m.role }}: {{ m.reasoning_content if loop.index > last.user }}{{ m.content }}{{ m.tool_calls or '' }}
{% endfor %}"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    flags = "--allow-control-tokens", f"--api-key={KEY}", f"--max-body-bytes={MAX_BODY}"
    with serving(thinker_artifact(tmp_path_factory.getbasetemp()), *flags, parrot_step=0) as server:
        server.http.headers["x-api-key"] = KEY
        yield server
        server.wait_until_idle()
        assert "Traceback" not in server.log


@pytest.fixture(scope="module")
def client(server):
    with anthropic.Anthropic(
        base_url=server.url, api_key=KEY, max_retries=0, timeout=60, _strict_response_validation=True
    ) as client:
        yield client


@pytest.fixture(params=["whole", "streamed"])
def ask(request, client):
    """Returns a function that gets a message in one of the two ways. Some text stands for a reply to dictate."""

    def ask(messages, **fields):
        messages = saying(messages) if isinstance(messages, str) else messages
        fields = {"model": NAME, "max_tokens": 500, "messages": messages} | fields
        if request.param == "whole":
            return client.messages.create(**fields)
        with client.messages.stream(**fields) as stream:
            return stream.get_final_message()

    return ask


def user(*blocks):
    return {"role": "user", "content": [text(each) if isinstance(each, str) else each for each in blocks]}


def assistant(*blocks):
    return user(*blocks) | {"role": "assistant"}


def system(*blocks, **fields):
    return user(*blocks) | {"role": "system", **fields}


def text(words):
    return {"type": "text", "text": words}


def thought(words):
    return {"type": "thinking", "thinking": words, "signature": "another server's"}


def use(call_id):
    return {"type": "tool_use", "id": call_id, "name": "weather", "input": {"city": "Paris"}}


def result(call_id, content, **fields):
    return {"type": "tool_result", "tool_use_id": call_id, "content": content, **fields}


def saying(*replies):
    return [user(dictation(*replies))]


def summary(message):
    """Returns a message's blocks, each as a pair, and then its stop reason."""
    blocks = [(b.name, b.input) if b.type == "tool_use" else (b.type, getattr(b, b.type)) for b in message.content]
    return [*blocks, message.stop_reason]


def prompt_tokens(message):
    return message.usage.input_tokens + message.usage.cache_read_input_tokens


def chat_of(*messages, **fields):
    return MessagesRequest.from_fields(VALID | {"messages": list(messages or [user("Hi")]), **fields}).as_chat()


def turns(*messages, **fields):
    return [(each["role"], each["content"]) for each in chat_of(*messages, **fields).messages]


def raw_events(server, reply, **fields):
    body = VALID | {"messages": saying(reply), "tools": [WEATHER], "stream": True} | fields
    events = []
    for event in server.http.post(MESSAGES_PATH, json=body).text.split("\n\n")[:-1]:
        if not event.startswith(":"):
            name, data = event.split("\n")
            events.append(json.loads(data.removeprefix("data: ")))
            assert name == f"event: {events[-1]['type']}"
    return events


def outline(events):
    return [each["type"] for each in events if each["type"] not in ("content_block_delta", "ping")]


# Replies


def test_a_reply_has_thoughts_text_and_calls(ask):
    message = ask(f"<think>Hm.</think>Looking…{tagged(PARIS)}\n{tagged(OSLO)}", tools=[WEATHER])
    assert summary(message) == [("thinking", "Hm."), ("text", "Looking…"), PARIS, OSLO, "tool_use"]
    assert message.content[0].signature and message.content[2].id != message.content[3].id
    assert message.usage.output_tokens_details.thinking_tokens == 3


def test_an_empty_reply_has_no_blocks(ask):
    assert summary(ask("")) == ["end_turn"]


def test_a_reply_says_why_it_stopped(ask):
    ended, stopped = ask("one two"), ask("one two", stop_sequences=["x", " tw"])
    assert (summary(ended), ended.stop_sequence) == ([("text", "one two"), "end_turn"], None)
    assert (summary(stopped), stopped.stop_sequence) == ([("text", "one"), "stop_sequence"], " tw")
    cut = ask("one two", max_tokens=2)
    assert (summary(cut), cut.usage.output_tokens) == ([("text", "on"), "max_tokens"], 2)
    assert ask("x" * (CONTEXT - 40)).stop_reason == "model_context_window_exceeded"


def test_a_last_message_of_the_assistant_is_continued(ask):
    plain, begun, empty = (ask([*saying("b", "c"), *more]) for more in ([], [assistant("a")], [assistant("")]))
    assert summary(begun) == summary(empty) == [("text", "b"), "end_turn"]
    assert prompt_tokens(begun) - 1 == prompt_tokens(plain) == prompt_tokens(empty)


def test_a_stream_sends_each_block_in_turn_and_arguments_as_they_are_written(server):
    call = "weather", {"city": "x" * 300}
    events = raw_events(server, f"<think>a</think>b{tagged(call)}")
    blocks = ["content_block_start", "content_block_stop"] * 3
    assert outline(events) == ["message_start", *blocks, "message_delta", "message_stop"]
    pieces = [each["delta"]["partial_json"] for each in events if each.get("index") == 2 and "delta" in each]
    assert len(pieces) > 2 and json.loads("".join(pieces)) == call[1]


# Tools


@pytest.mark.parametrize("stream", [False, True])
def test_the_tool_runner_completes_a_loop(client, stream):
    asked = []

    @anthropic.beta_tool
    def weather(city: str) -> str:
        """Looks outside."""
        asked.append(city)
        return "Rain."

    messages = saying(f"<think>Hm.</think>{tagged(PARIS)}", "It rains.")
    runner = client.beta.messages.tool_runner(
        model=NAME, max_tokens=500, messages=messages, tools=[weather], stream=stream, max_iterations=3
    )
    assert summary(runner.until_done()) == [("text", "It rains."), "end_turn"] and asked == ["Paris"]


def test_tool_choice_limits_the_calls(ask):
    both, one = tagged(PARIS) + tagged(OSLO), {"type": "auto", "disable_parallel_tool_use": True}
    assert summary(ask(both, tools=[WEATHER], tool_choice=one)) == [PARIS, "tool_use"]
    assert [each.type for each in ask(both, tools=[WEATHER], tool_choice={"type": "none"}).content] == ["text"]


def test_a_broken_call_is_text_in_a_whole_reply(client):
    message = client.messages.create(model=NAME, max_tokens=500, messages=saying(MALFORMED), tools=[WEATHER])
    assert summary(message) == [("text", MALFORMED), "end_turn"]


@pytest.mark.parametrize("cut", [{"max_tokens": 50}, {"stop_sequences": ["ris"]}])
def test_a_call_that_is_cut_short_is_not_one_to_run(ask, cut):
    assert ask(tagged(PARIS), tools=[WEATHER], **cut).stop_reason in ("max_tokens", "stop_sequence")


def test_a_malformed_call_fails_its_stream_before_any_other_block(server, client):
    reply = f"{MALFORMED}Next:{tagged(OSLO)}"
    assert outline(raw_events(server, reply)) == ["message_start", "content_block_start", "error"]
    with pytest.raises(anthropic.APIStatusError, match="malformed tool call"):
        list(client.messages.create(model=NAME, max_tokens=500, messages=saying(reply), tools=[WEATHER], stream=True))


def test_messages_change_the_tools_that_are_shown():
    def shown(*messages):
        chat = chat_of(user("Hi"), *messages, tools=[WEATHER, CLOCK | {"defer_loading": True}])
        return [tool["function"]["name"] for tool in chat.tools]

    found = result("a", [{"type": "tool_reference", "tool_name": "clock"}])
    removal = {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "weather"}}
    addition = {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": CLOCK | {"name": "new"}}}
    assert shown() == ["weather"]
    assert shown(assistant(use("a")), user(found)) == ["weather", "clock"]
    assert shown(system(removal, addition)) == ["new"]


def test_a_tool_keeps_its_examples_and_its_strictness():
    (tool,) = chat_of(tools=[WEATHER | {"input_examples": [{"city": "Rome"}], "strict": True}]).tools
    assert "Rome" in tool["function"]["description"] and tool["function"]["strict"]


# Constraints. The parrot ignores masks, so a reply that breaks a grammar fails, which shows that there is one.


@pytest.mark.parametrize(
    "fields",
    [
        {"tools": [WEATHER | {"strict": True}, CLOCK]},
        {"tools": [WEATHER, CLOCK], "tool_choice": {"type": "any"}},
        {"tools": [WEATHER, CLOCK], "tool_choice": {"type": "tool", "name": "weather"}},
    ],
    ids=["strict", "any", "tool"],
)
def test_a_strict_or_forced_call_is_held_to_its_schema(ask, fields):
    message = ask(f"<think>Hm.</think>{tagged(PARIS)}", **fields)
    assert summary(message) == [("thinking", "Hm."), PARIS, "tool_use"]
    with pytest.raises(anthropic.APIStatusError, match="constraint"):
        ask(tagged(("weather", {"city": 7})), **fields)


def test_a_format_holds_the_answer_and_not_the_thought(ask):
    message = ask('<think>Hm.</think>{"city": "Paris"}', output_config=FORMAT)
    assert summary(message) == [("thinking", "Hm."), ("text", '{"city": "Paris"}'), "end_turn"]


def test_a_failure_in_a_stream_is_its_last_event(server):
    events = raw_events(server, '{"city": 7}', output_config=FORMAT, tools=[])
    assert outline(events)[-1] == "error" and "message_delta" not in outline(events)


# Thinking


@pytest.mark.parametrize(
    ("fields", "variables", "effort", "budget"),
    [
        ({}, {}, None, None),
        ({"output_config": {"effort": "low"}}, {"reasoning_effort": "low"}, None, None),
        ({"thinking": {"type": "adaptive"}}, {"enable_thinking": True, "thinking": True}, None, None),
        ({"thinking": {"type": "enabled", "budget_tokens": 9}}, {"enable_thinking": True, "thinking": True}, None, 9),
        ({"thinking": {"type": "disabled"}, "output_config": {"effort": "max"}}, {}, "none", None),
        ({"messages": [user("Hi"), system(output_config={"effort": "max"})]}, {"reasoning_effort": "max"}, None, None),
    ],
)
def test_thinking_and_effort_reach_the_chat(fields, variables, effort, budget):
    chat = chat_of(**fields)
    assert (chat.chat_template_kwargs, chat.reasoning_effort, chat.thinking_token_budget) == (variables, effort, budget)


def test_the_prompt_may_open_or_close_the_thought(ask):
    opened = ask("Hm.</think>Yes.", extra_body={"chat_template_kwargs": {"thinks": True}})
    assert summary(opened) == [("thinking", "Hm."), ("text", "Yes."), "end_turn"]
    assert prompt_tokens(ask("Yes.", thinking={"type": "disabled"})) == prompt_tokens(ask("Yes.")) + 2


def test_an_omitted_thought_comes_back_in_its_signature(ask):
    message = ask("<think>Très bien.</think>Yes.", thinking={"type": "adaptive", "display": "omitted"})
    assert summary(message) == [("thinking", ""), ("text", "Yes."), "end_turn"]
    returned = assistant(*(block.to_dict() for block in message.content))
    assert chat_of(user("Hi"), returned, user("So?")).messages[1]["reasoning_content"] == "Très bien."


# Prompts


def test_results_come_first():
    calls = assistant(thought("Hm."), {"type": "redacted_thinking", "data": "?"}, "Wait.", use("a"), use("b"))
    answers = user("Thanks.", result("b", [text("No"), text("city")], is_error=True), result("a", "Rain."))
    assert turns(user("Hi"), user("there"), calls, answers, system=[text("Be"), text("brief.")]) == [
        ("system", "Be\n\nbrief."),
        ("user", "Hi\n\nthere"),
        ("assistant", "Wait."),
        ("tool", "Error: No\n\ncity"),
        ("tool", "Rain."),
        ("user", "Thanks."),
    ]


def test_documents_and_search_results_are_text():
    document = {"type": "document", "title": "A", "source": {"type": "text", "media_type": "text/plain", "data": "B"}}
    found = {"type": "search_result", "title": "C", "source": "D", "content": [text("E")]}
    expected = "<document>\ntitle: A\nB\n</document>\n\n<search_result>\ntitle: C\nsource: D\nE\n</search_result>"
    assert turns(user(document, found)) == [("user", expected)]


def test_a_later_system_message_is_kept_and_leaves_earlier_turns_alone():
    def prompt(*messages):
        chat = read_messages(chat_of(*messages, system="Be brief.").messages)
        return ChatTemplate(PARTICULAR).render(chat, None, {}, False).quoted

    first = user("Hi"), system("ONE")
    loop = *first, assistant(thought("Hm."), use("a")), user(result("a", "Rain."))
    assert "ONE" in prompt(*first) and prompt(*loop).startswith(prompt(*first))
    assert "TWO" in prompt(*loop, system("TWO")) and prompt(*loop, system("TWO")).startswith(prompt(*loop))


def test_a_system_message_may_last_for_one_turn():
    first = user("Hi"), system("ONCE", clear_at="next_user_message")
    assert "ONCE" in str(turns(*first)) and "ONCE" not in str(turns(*first, assistant("Yes?"), user("Bye")))


def test_a_second_turn_hits_the_prefix_cache_whatever_its_billing_line(ask, request):
    def turn(number, messages, salt=request.node.name):
        blocks = [text(f"x-anthropic-billing-header: cch={number};"), text("Be brief. " * 40)]
        blocks[1]["cache_control"] = {"type": "ephemeral"}
        return ask(messages, system=blocks, metadata={"user_id": str(number)}, extra_body={"cache_salt": salt})

    messages = saying("One.", "Two.")
    first = turn(1, messages)
    messages += [{"role": "assistant", "content": first.content}, user("More.")]
    second = turn(2, messages)
    assert first.usage.cache_read_input_tokens == 0 and summary(second) == [("text", "Two."), "end_turn"]
    assert second.usage.cache_read_input_tokens > prompt_tokens(first) - 64
    assert turn(3, messages, f"not {request.node.name}").usage.cache_read_input_tokens == 0


@pytest.mark.parametrize(
    "fields",
    [
        {"system": "Be brief.", "tools": [WEATHER], "thinking": {"type": "disabled"}},
        {"tools": [WEATHER], "tool_choice": {"type": "none"}},
        {"messages": [*saying("b"), assistant("a")]},
        {"context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}},
    ],
)
def test_count_tokens_counts_the_prompt(client, fields):
    fields = {"model": NAME, "messages": saying("Yes.")} | fields
    counted = client.beta.messages.count_tokens(**fields)
    assert counted.input_tokens == prompt_tokens(client.beta.messages.create(max_tokens=1, **fields))


# Refusals and limits


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"messages": []}, "messages"),
        ({"messages": [system("Hi")]}, "messages"),
        ({"messages": [{"role": "tool", "content": "Hi"}]}, "messages[0].role"),
        ({"messages": [{"role": "user"}]}, "messages[0].content"),
        ({"messages": [user("Hi", IMAGE)]}, "messages[0].content[1] is an image"),
        ({"messages": [user(result("a", [IMAGE]))]}, "messages[0].content[0].content[0] is an image"),
        ({"messages": [user(IMAGE | {"type": "document"})]}, "messages[0].content[0] is a PDF"),
        ({"messages": [user({"type": "document", "citations": {"enabled": True}})]}, "content[0].citations"),
        ({"messages": [user(result("a", "", status="running"))]}, "messages[0].content[0].status"),
        ({"messages": [user(use("a"))]}, "messages[0].content[0]"),
        ({"messages": [user({"type": "text"})]}, "messages[0].content[0]"),
        ({"messages": [user("Hi"), assistant({"type": "server_tool_use"})]}, "messages[1].content[0]"),
        ({"messages": [user("Hi"), assistant(use("a"))]}, "messages[1]"),
        ({"system": [IMAGE]}, "system[0]"),
        ({"tools": [WEATHER, {"type": "web_search_20250305", "name": "web_search"}]}, "tools[1] has the type 'web_"),
        ({"tools": [WEATHER, WEATHER]}, "tools[1]"),
        ({"tools": [{"name": "weather"}]}, "tools[0].input_schema"),
        ({"tools": [WEATHER | {"allowed_callers": ["code_execution_20250825"]}]}, "tools[0].allowed_callers"),
        ({"tools": [WEATHER], "tool_choice": {"type": "tool", "name": "clock"}}, "tool_choice"),
        ({"tool_choice": {"type": "any"}}, "tool_choice"),
        ({"thinking": {"type": "enabled"}}, "budget_tokens"),
        ({"thinking": {"type": "adaptive", "display": "loud"}}, "thinking.display"),
        ({"output_config": {"effort": "none"}}, "output_config.effort"),
        ({"output_config": {"format": {"type": "xml"}}}, "output_config.format"),
        ({"output_config": {"task_budget": {"type": "tokens", "total": 9}}}, "output_config.task_budget"),
        ({"context_management": {"edits": [{"type": "compact_20260112"}]}}, "context_management.edits[0]"),
        ({"mcp_servers": [{"type": "url"}]}, "mcp_servers"),
        ({"container": "box"}, "container"),
        ({"compaction": {"type": "summarize"}}, "compaction"),
        ({"resumption": {"type": "enabled"}}, "resumption"),
        ({"thread": {"type": "create"}}, "thread"),
        ({"stop_sequences": ["x"] * 33}, "stop_sequences"),
        ({"stop_sequences": ["x" * 257]}, "stop_sequences"),
        ({"max_tokens": None}, "max_tokens"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"temperature": -1}, "temperature"),
    ],
)
def test_a_refusal_names_its_field(server, fields, named):
    response = server.http.post(MESSAGES_PATH, json=VALID | fields)
    assert (response.status_code, response.json()["type"]) == (400, "error")
    assert response.json()["error"]["type"] == "invalid_request_error" and named in response.json()["error"]["message"]


def test_the_examples_of_the_schema_make_a_request(server):
    fields = server.http.get("/openapi.json").json()["components"]["schemas"]["MessagesRequest"]["properties"]
    body = {name: field["examples"][0] for name, field in fields.items() if "examples" in field}
    assert server.http.post(MESSAGES_PATH, json=body).status_code == 200


def test_a_long_prompt_gets_the_words_on_which_clients_compact(ask, client):
    messages = [user("x" * CONTEXT)]
    tokens = client.messages.count_tokens(model=NAME, messages=messages).input_tokens
    with pytest.raises(anthropic.BadRequestError, match=f"prompt is too long: {tokens} tokens > {CONTEXT - 1} maximum"):
        ask(messages)


@pytest.mark.parametrize("path", [MESSAGES_PATH, f"{MESSAGES_PATH}/count_tokens"])
@pytest.mark.parametrize(
    ("key", "fields", "status", "kind"),
    [
        ("wrong", {}, 401, "authentication_error"),
        (KEY, {"model": "claude"}, 404, "not_found_error"),
        (KEY, {"system": "x" * MAX_BODY}, 413, "request_too_large"),
    ],
    ids=["key", "model", "size"],
)
def test_the_guards_answer_in_anthropics_shape(server, path, key, fields, status, kind):
    response = server.http.post(path, json=VALID | fields, headers={"x-api-key": key})
    assert (response.status_code, response.json()["type"], response.json()["error"]["type"]) == (status, "error", kind)


def test_leaving_a_stream_cancels_its_request(server, client):
    def aborted():
        return sum(value for name, value in server.metrics().items() if name.endswith("_total:abort"))

    before = aborted()
    with client.messages.create(model=NAME, max_tokens=CONTEXT, messages=[user("On and on.")], stream=True) as stream:
        next(stream)
    until(lambda: aborted() == before + 1)

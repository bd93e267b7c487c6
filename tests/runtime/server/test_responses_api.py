"""/v1/responses, through OpenAI's SDK and its Agents SDK, on a backend that says what it is told to."""

import asyncio

import agents
import openai
import pydantic
import pytest
from openai.types.responses import ResponseStreamEvent

from soar.runtime.server.responses.request import ResponsesRequest
from tests.support.servers import NAME, serving, until
from tests.support.tool_calls import dictation, tagged, thinker_artifact

agents.set_tracing_disabled(True)  # or it would send each run to OpenAI

KEY = "sesame"
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"type": "function", "name": "weather", "description": "Tells the weather.", "parameters": CITY}
CLOCK = {"type": "function", "name": "clock"}
SHELL = {"type": "custom", "name": "shell"}
FILES = {"type": "namespace", "name": "files", "description": "On disk.", "tools": [CLOCK, SHELL]}
IN_OSLO = tagged(("weather", {"city": "Oslo"}))
OSLO_CALL = ("function_call", "weather", '{"city": "Oslo"}')
FORECAST = '<think>Cold.</think>{"degrees": -3}'


class Forecast(pydantic.BaseModel):
    degrees: int


@pytest.fixture(scope="module")
def shared_server(tmp_path_factory):
    artifact = thinker_artifact(tmp_path_factory.getbasetemp())
    with serving(artifact, "--allow-control-tokens", f"--api-key={KEY}", parrot_step=0) as server:
        server.http.headers["authorization"] = f"Bearer {KEY}"
        yield server


@pytest.fixture
def server(shared_server):
    logged = len(shared_server.log)
    yield shared_server
    assert "Traceback" not in shared_server.log[logged:]


def client_options(server):
    return {"base_url": f"{server.url}/v1", "api_key": KEY, "max_retries": 0, "_strict_response_validation": True}


@pytest.fixture(scope="module")
def client(shared_server):
    with openai.OpenAI(**client_options(shared_server)) as client:
        yield client


@pytest.fixture(params=["whole", "streamed"])
def respond(request, server, client):
    def respond(given, **fields):
        if request.param == "whole":
            return client.responses.create(model=NAME, input=given, extra_body=fields)
        return added_up(stream(server, given, **fields))

    return respond


def stream(server, given, **fields):
    """Returns a stream's events, each checked against the SDK's types."""
    response = server.http.post("/v1/responses", json={"input": given, "stream": True, **fields})
    assert response.status_code == 200, response.text
    events = []
    for block in response.text.split("\n\n")[:-1]:
        if not block.startswith(":"):
            name, data = block.split("\n")
            events.append(EVENT.validate_json(data.removeprefix("data: "), strict=True))
            assert name == f"event: {events[-1].type}"
    assert [event.sequence_number for event in events] == list(range(len(events)))
    return events


def added_up(events):
    """Returns the last event's response, which must be what the other events add up to."""
    created, in_progress, *middle, last = events
    response = last.response
    assert (created.type, in_progress.type) == ("response.created", "response.in_progress")
    assert last.type == f"response.{response.status}" and created.response.id == response.id
    assert [event.output_index for event in middle] == sorted(event.output_index for event in middle)
    assert {event.output_index for event in middle} == set(range(len(response.output)))
    for index, item in enumerate(response.output):
        added, *rest = (event for event in middle if event.output_index == index)
        assert (added.type, added.item.id, added.item.status) == ("response.output_item.added", item.id, "in_progress")
        assert "".join(event.delta for event in rest if event.type.endswith(".delta")) == text_of(item)
        if item.status == "completed":
            assert rest[-1].item == item and all(event.item_id == item.id for event in rest[:-1])
            assert text_of(item) in next(event for event in rest if event.type.endswith(".done")).to_dict().values()
    return response


def text_of(item):
    if item.type in ("message", "reasoning"):
        return "".join(part.text for part in item.content)
    return item.arguments if item.type == "function_call" else item.input


def summary(response):
    return [(item.type, *([item.name] if "call" in item.type else []), text_of(item)) for item in response.output]


def as_chat(given="Hi", **fields):
    return ResponsesRequest.from_fields({"input": given, **fields}).as_chat()


def user(content):
    return {"role": "user", "content": content}


def test_a_thought_and_an_answer_are_two_items(respond):
    reply = '<think>Hm.</think>Grüß "dich"\u2028!'
    response = respond(dictation(reply), instructions="Be kind.", metadata={"a": "b"}, store=True, temperature=0.5)
    assert summary(response) == [("reasoning", "Hm."), ("message", 'Grüß "dich"\u2028!')]
    assert (response.status, response.incomplete_details, response.store) == ("completed", None, False)
    assert (response.instructions, response.metadata, response.temperature) == ("Be kind.", {"a": "b"}, 0.5)
    usage = response.usage
    assert (usage.output_tokens, usage.output_tokens_details.reasoning_tokens) == (23, 3)
    assert usage.total_tokens == usage.input_tokens + 23


@pytest.mark.parametrize(
    "reply, fields, expected",
    [
        ("<think>Hm.</think>Yes.", {"include_reasoning": False}, [("message", "Yes.")]),
        ("Hm.</think>Yes.", {"chat_template_kwargs": {"thinks": True}}, [("reasoning", "Hm."), ("message", "Yes.")]),
        ("Yes. No.", {"stop": " No"}, [("message", "Yes.")]),
        ("<think>Hm.</think>", {}, [("reasoning", "Hm."), ("message", "")]),
        (IN_OSLO * 2, {"tools": [WEATHER]}, [OSLO_CALL] * 2),
        (IN_OSLO * 2, {"tools": [WEATHER], "parallel_tool_calls": False}, [OSLO_CALL]),
        (f"First.{IN_OSLO}Then.", {"tools": [WEATHER]}, [("message", "First."), OSLO_CALL, ("message", "Then.")]),
        (tagged(("shell", {"input": 'ls "a"\n'})), {"tools": [SHELL]}, [("custom_tool_call", "shell", 'ls "a"\n')]),
    ],
)
def test_a_reply_becomes_items(respond, reply, fields, expected):
    response = respond(dictation(reply), **fields)
    assert summary(response) == expected
    assert {response.status, *(item.status for item in response.output)} == {"completed"}


def test_a_tool_keeps_its_namespace(respond):
    reply = tagged(("files__clock", {})) + tagged(("files__shell", {"input": "ls"})) + tagged(("clock", {}))
    response = respond(dictation(reply), tools=[FILES, CLOCK])
    names = [(item.namespace, item.name) for item in response.output]
    assert names == [("files", "clock"), ("files", "shell"), (None, "clock")]
    (turn,) = as_chat([item.to_dict() for item in response.output]).messages
    assert [call[call["type"]]["name"] for call in turn["tool_calls"]] == ["files__clock", "files__shell", "clock"]


@pytest.mark.parametrize("limit, statuses", [(3, ["incomplete"]), (7, ["completed", "incomplete"])])
def test_max_output_tokens_leaves_it_incomplete(respond, limit, statuses):
    response = respond(dictation("<think>Hm.</think>Yes, yes."), max_output_tokens=limit)
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert [item.status for item in response.output] == statuses and response.usage.output_tokens == limit


def test_an_unfinished_message_is_continued():
    begun = {"role": "assistant", "content": "Once"}
    assert as_chat([user("Hi"), begun | {"status": "incomplete"}]).continue_final_message
    assert not as_chat([user("Hi"), begun | {"status": "completed"}]).continue_final_message


def test_the_sdk_accumulates_a_stream(client):
    given = dictation(f"<think>Hm.</think>Wait.{IN_OSLO}")
    with client.responses.stream(model=NAME, input=given, tools=[WEATHER]) as events:
        snapshots = {event.type: event.snapshot for event in events if hasattr(event, "snapshot")}
        assert summary(events.get_final_response()) == [("reasoning", "Hm."), ("message", "Wait."), OSLO_CALL]
    assert list(snapshots.values()) == ["Wait.", OSLO_CALL[2]]


def test_a_broken_call_is_text_unless_it_has_been_streamed(server, client):
    broken = '<tool_call>{"name": "weather", "arguments": {"city": "Os'
    whole = client.responses.create(model=NAME, input=dictation(broken), tools=[WEATHER])
    assert summary(whole) == [("message", broken)]
    events = stream(server, dictation(broken), tools=[WEATHER])
    (call,) = added_up(events).output
    assert (call.status, call.arguments) == ("incomplete", '{"city": "Os')
    assert "response.function_call_arguments.done" not in {event.type for event in events}


def test_a_broken_custom_call_is_never_done(server):
    events = stream(server, dictation('<tool_call>{"name": "shell", "arguments": {"input": "echo h'), tools=[SHELL])
    response = added_up(events)
    assert (response.status, response.output[0].status) == ("incomplete", "incomplete")
    assert not any(event.type.endswith(".done") for event in events)


def test_a_turn_is_one_message_whose_prompt_is_cached(respond):
    thought = "Let me see. " * 20 + "Yes."
    items = [user(dictation(f"<think>{thought}</think>Wait.\n{IN_OSLO}", "Cold."))]
    fields = {"tools": [WEATHER], "cache_salt": str(id(respond))}
    first = respond(items, **fields)
    result = {"type": "function_call_output", "call_id": first.output[-1].call_id, "output": "-3"}
    second = respond([*items, *(item.to_dict() for item in first.output), result], **fields)
    assert second.output_text == "Cold."
    assert second.usage.input_tokens_details.cached_tokens > first.usage.input_tokens + len(thought) - 64


def test_items_become_messages():
    def parts(kind, *texts):
        return [{"type": kind, "text": text} for text in texts]

    items = [
        {"type": "message", "role": "developer", "content": parts("input_text", "a", "b")},
        {"role": "assistant", "content": [{"type": "refusal", "refusal": "No."}]},
        {"type": "reasoning", "summary": parts("summary_text", "Short."), "content": parts("reasoning_text", "Long.")},
        {"type": "message", "role": "assistant", "content": parts("output_text", "First.")},
        {"type": "function_call", "call_id": "1", "name": "clock", "arguments": "{}"},
        {"role": "assistant", "content": " Then."},
        {"type": "custom_tool_call", "call_id": "2", "name": "shell", "input": "ls"},
        {"type": "function_call_output", "call_id": "1", "output": parts("input_text", "Noon")},
        {"type": "custom_tool_call_output", "call_id": "2", "output": []},
        {"type": "reasoning", "summary": []},
    ]
    calls = [
        {"id": "1", "type": "function", "function": {"name": "clock", "arguments": "{}"}},
        {"id": "2", "type": "custom", "custom": {"name": "shell", "input": "ls"}},
    ]
    assert as_chat(items, instructions="Be kind.").messages == [
        {"role": "system", "content": "Be kind."},
        {"role": "developer", "content": parts("text", "a", "b")},
        {"role": "assistant", "content": "No.", "reasoning": None, "tool_calls": []},
        {"role": "assistant", "content": "First. Then.", "reasoning": "Long.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "1", "content": parts("text", "Noon")},
        {"role": "tool", "tool_call_id": "2", "content": ""},
    ]


def test_tools_take_the_forms_of_a_chat():
    digits = {"syntax": "regex", "definition": r"\d+"}
    added = {"type": "additional_tools", "role": "developer", "tools": [CLOCK | {"strict": True}]}
    tools = [CLOCK, FILES | {"tools": [SHELL | {"format": {"type": "grammar", **digits}}]}]
    chat = as_chat([added, user("Hi")], tools=tools, tool_choice=SHELL | {"namespace": "files"})
    clock, shell = chat.tools
    assert clock == {"type": "function", "function": {"name": "clock", "strict": True}}
    assert shell["custom"]["format"] == {"type": "grammar", "grammar": digits}
    assert "On disk." in shell["custom"]["description"]
    assert chat.tool_choice == {"type": "custom", "custom": {"name": "files__shell"}}


def test_sampling_fields_reach_the_chat():
    shared = {"top_k": 3, "top_p": 0.5, "seed": 7, "thinking_token_budget": 9, "presence_penalty": 1.0}
    chat = as_chat(**shared, max_output_tokens=5, reasoning={"effort": "none"}, structured_outputs={"regex": "a"})
    params = chat.sampling_params({"temperature": 0.25})
    assert {name: getattr(params, name) for name in shared} == shared and chat.reasoning_effort == "none"
    assert (params.max_tokens, params.temperature, params.structured_outputs.regex) == (5, 0.25, "a")


def test_what_codex_sends_is_served(respond):
    fields = {
        "reasoning": {"summary": "auto"},
        "include": ["reasoning.encrypted_content"],
        "store": False,
        "prompt_cache_key": "a",
        "client_metadata": {"turn_id": "b"},
        "tools": [WEATHER | {"strict": False}, FILES],
    }
    assert respond(dictation("Yes."), **fields).output_text == "Yes."


@pytest.mark.parametrize(
    "fields, param, words",
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "stores nothing"),
        ({"conversation": {"id": "conv_1"}}, "conversation", "stores nothing"),
        ({"prompt": {"id": "pmpt_1"}}, "prompt", "stores nothing"),
        ({"background": True}, "background", "background"),
        ({"truncation": "auto"}, "truncation", "truncation"),
        ({"context_management": [{"type": "compaction"}]}, "context_management", "context_management"),
        ({"top_logprobs": 2}, "top_logprobs", "top_logprobs"),
        ({"include": ["message.output_text.logprobs"]}, "include", "logprobs"),
        ({"n": 2}, "n", "support n"),
        ({"text": {"verbosity": "low"}}, "text.verbosity", "text.verbosity"),
        ({"reasoning": {"mode": "pro"}}, "reasoning.mode", "reasoning.mode"),
        ({"prompt_cache_options": {"prewarm": True}}, "prompt_cache_options.prewarm", "prewarm"),
        ({"max_output_tokens": 0}, "max_output_tokens", "max_output_tokens"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format", "text.format"),
        ({"text": {"format": {"type": "json_object"}}, "structured_outputs": {"regex": "a"}}, "text.format", "both"),
        ({"tools": [CLOCK, {"type": "web_search"}]}, "tools", "tools[1] has the type web_search"),
        ({"tools": [FILES | {"tools": [{"type": "mcp"}]}]}, "tools", "tools[0].tools[0] has the type mcp"),
        ({"tools": [{"type": "function", "function": CLOCK}]}, "tools", "tools[0] needs a name"),
        ({"tools": [FILES, CLOCK | {"name": "files__clock"}]}, "tools", "same name"),
        ({"tools": [SHELL | {"format": {"type": "grammar"}}]}, "tools", "tools[0].format"),
        ({"tools": [CLOCK], "tool_choice": SHELL}, "tool_choice", "tool_choice"),
        ({"tool_choice": "required"}, "tool_choice", "tool_choice"),
        ({"tool_choice": {"type": "file_search"}}, "tool_choice", "tool_choice"),
        ({"input": []}, "input", "input"),
        ({"input": [user("Hi"), {"id": "msg_1"}]}, "input", "input[1] is an item_reference"),
        ({"input": [{"type": "web_search_call"}]}, "input", "input[0] has the type web_search_call"),
        ({"input": [user([{"type": "input_image"}])]}, "input", "input[0].content[0] has the type input_image"),
        ({"input": [{"type": "function_call_output", "output": [{"type": "input_file"}]}]}, "input", "input_file"),
        ({"input": [{"type": "function_call", "name": "a", "arguments": "{}"}]}, "input", "input[0].call_id"),
        ({"input": [{"type": "reasoning", "encrypted_content": "x"}]}, "input", "encrypted_content"),
        ({"input": [{"role": "tool", "content": "x"}]}, "input", "input[0]"),
    ],
)
def test_a_refusal_names_its_field(server, fields, param, words):
    response = server.http.post("/v1/responses", json={"input": "Hi", "max_output_tokens": 1} | fields)
    error = response.json()["error"]
    assert (response.status_code, error["param"]) == (400, param) and words in error["message"]


def test_the_key_the_model_and_the_context_are_checked(client):
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="wrong").responses.create(model=NAME, input="Hi")
    with pytest.raises(openai.NotFoundError):
        client.responses.create(model="other", input="Hi")
    with pytest.raises(openai.BadRequestError, match="maximum context length"):
        client.responses.create(model=NAME, input="a" * 20000)


def test_a_disconnect_ends_the_work(server):
    def aborted():
        return server.metrics()["requests_finished_total:abort"]

    before = aborted()
    with server.http.stream("POST", "/v1/responses", json={"input": "Hi", "stream": True, "ignore_eos": True}) as reply:
        assert next(reply.iter_lines()) == "event: response.created"
    until(lambda: aborted() == before + 1)
    server.wait_until_idle()


def test_a_failure_in_a_stream_is_raised(server, client):
    fields = {"input": dictation("yesterday"), "extra_body": {"structured_outputs": {"choice": ["yes"]}}}
    with pytest.raises(openai.APIError, match="constraint"):
        list(client.responses.create(model=NAME, stream=True, **fields))
    created, *_, failed, error = stream(server, fields["input"], **fields["extra_body"])
    assert (created.type, failed.type, error.type) == ("response.created", "response.failed", "error")
    assert failed.response.error.message == error.message


@pytest.mark.parametrize(
    "choice, forbidden",
    [
        ("required", "No."),
        ({"type": "function", "name": "weather"}, tagged(("clock", {}))),
        ({"type": "allowed_tools", "mode": "auto", "tools": [WEATHER]}, tagged(("clock", {}))),
    ],
)
def test_tool_choice_constrains_the_reply(server, respond, choice, forbidden):
    fields = {"tools": [WEATHER, CLOCK], "tool_choice": choice}
    assert summary(respond(dictation(IN_OSLO), **fields)) == [OSLO_CALL]
    assert stream(server, dictation(forbidden), **fields)[-1].type == "error"  # the parrot ignores its mask


def test_the_sdk_parses_a_format(client):
    response = client.responses.parse(model=NAME, input=dictation(FORECAST), text_format=Forecast)
    assert response.output_parsed == Forecast(degrees=-3)


def run_agent(server, is_streamed, replies, is_strict=True, **options):
    """Returns the final output of an agent with one tool, and the cities that the tool was asked about."""
    cities = []

    @agents.function_tool(strict_mode=is_strict)
    def weather(city: str) -> str:
        cities.append(city)
        return "-3"

    async def run():
        async with openai.AsyncOpenAI(**client_options(server)) as client:
            agent = agents.Agent("Forecaster", instructions="Be brief.", model=NAME, tools=[weather], **options)
            config = agents.RunConfig(model_provider=agents.OpenAIProvider(openai_client=client))
            if not is_streamed:
                return await agents.Runner.run(agent, dictation(*replies), run_config=config)
            result = agents.Runner.run_streamed(agent, dictation(*replies), run_config=config)
            async for _ in result.stream_events():
                pass
            return result

    return asyncio.run(run()).final_output, cities


@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.parametrize(
    "answer, output_type, expected", [("Cold.", None, "Cold."), (FORECAST, Forecast, Forecast(degrees=-3))]
)
def test_an_agent_completes_a_tool_loop(server, is_streamed, answer, output_type, expected):
    replies = f"<think>Ask.</think>{IN_OSLO}", answer
    assert run_agent(server, is_streamed, replies, output_type=output_type) == (expected, ["Oslo"])


def test_an_agent_recovers_from_a_broken_call_without_running_it(server):
    replies = '<tool_call>{"name": "weather", "arguments": {"city": "Os"', IN_OSLO, "Cold."
    assert run_agent(server, True, replies, is_strict=False) == ("Cold.", ["Oslo"])


def test_a_later_instruction_joins_the_users_text():
    roles = "system", "developer", "user", "developer", "assistant", "system", "user"
    chat = ResponsesRequest(input=[{"role": role, "content": "a"} for role in roles]).as_chat().messages
    reminder = "<system-reminder>\na\n</system-reminder>"
    assert [message["role"] for message in chat] == ["system", "developer", "user", "assistant", "user"]
    assert [chat[2]["content"], chat[4]["content"]] == [f"a\n\n{reminder}", f"{reminder}\n\na"]

"""A trained model calls a tool and uses its result, through each API of a real server."""

import json
import shutil

import anthropic
import pytest

import soar
from tests.support.servers import NAME, serving

pytestmark = pytest.mark.slow

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
QUESTION = {"role": "user", "content": "What is the weather in Paris right now?"}
CITY = {"city": {"type": "string", "description": "The name of the city."}}
SCHEMA = {"type": "object", "properties": CITY, "required": ["city"], "additionalProperties": False}
ABOUT = {"name": "get_weather", "description": "Gets the current weather in a city."}
RESULT = '{"temperature": "17 C", "sky": "cloudy"}'


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("granite")
    try:
        artifact = soar.compile(MODEL, folder, target="cpu", dtype="float32")
        with serving(artifact, "--backend=cpu", "--kv-cache-tokens=2048", OMP_NUM_THREADS="2") as server:
            yield server
    finally:
        shutil.rmtree(folder)  # pytest would keep its gigabytes


def test_chat_completions(server):
    tools = [{"type": "function", "function": ABOUT | {"parameters": SCHEMA}}]
    asked = {"model": NAME, "tools": tools, "temperature": 0, "max_tokens": 60, "timeout": 300}
    with server.openai() as client:
        message = client.chat.completions.create(messages=[QUESTION], **asked).choices[0].message
        (call,) = message.tool_calls
        assert (call.function.name, json.loads(call.function.arguments)) == ("get_weather", {"city": "Paris"})
        result = {"role": "tool", "tool_call_id": call.id, "content": RESULT}
        second = client.chat.completions.create(messages=[QUESTION, message, result], **asked)
    assert "17" in second.choices[0].message.content and second.usage.prompt_tokens_details.cached_tokens


def test_responses_with_a_strict_tool(server):
    tools = [{"type": "function", "parameters": SCHEMA, "strict": True} | ABOUT]
    asked = {"model": NAME, "tools": tools, "temperature": 0, "max_output_tokens": 60, "timeout": 300}
    with server.openai() as client:
        (call,) = client.responses.create(input=[QUESTION], **asked).output
        assert (call.name, json.loads(call.arguments)) == ("get_weather", {"city": "Paris"})
        result = {"type": "function_call_output", "call_id": call.call_id, "output": RESULT}
        assert "17" in client.responses.create(input=[QUESTION, call, result], **asked).output_text


def test_messages_as_a_stream(server):
    asked = {"model": NAME, "tools": [ABOUT | {"input_schema": SCHEMA}], "max_tokens": 60}
    asked["extra_body"] = {"temperature": 0}
    with anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0, timeout=300) as client:
        with client.messages.stream(messages=[QUESTION], **asked) as stream:
            (call,) = stream.get_final_message().content
        assert (call.name, call.input) == ("get_weather", {"city": "Paris"})
        result = {"type": "tool_result", "tool_use_id": call.id, "content": RESULT}
        turns = [QUESTION, {"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
        assert "17" in client.messages.create(messages=turns, **asked).content[0].text

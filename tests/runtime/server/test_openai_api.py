"""The API as its clients use it, against a server process on the CPU, with transformers as the oracle."""

import json
import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

import soar
from soar.runtime.server.protocol import ChatRequest, CompletionRequest
from tests.support.families import greedy, logits, random_prompts
from tests.support.folders import WORDS, copy_with_tokenizer, edit_json
from tests.support.servers import NAME, ROOT, events, serving
from tests.support.soak import soak

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # what openai says of /v1/completions

HELLO = [{"role": "user", "content": "w7 w9"}]
HELLO_IDS = [WORDS.index(word) for word in ("user", "w7", "w9", "assistant")]
EXACT = {"model": NAME, "extra_body": {"ignore_eos": True}}
EOS = 2


@pytest.fixture(scope="module")
def artifact(tiny, tmp_path_factory):
    """Its generation config asks for greedy replies, through top_k, of 9 tokens."""
    root = tmp_path_factory.mktemp("api")
    folder = copy_with_tokenizer(tiny("llama").folder, root / "model")
    edit_json(folder / "generation_config.json", do_sample=True, top_k=1, max_new_tokens=9)
    return soar.compile(folder, root / "artifact", target="cpu")


@pytest.fixture(scope="module")
def shared_server(artifact):
    limits = "--kv-cache-tokens=1024", "--max-num-seqs=16", "--max-num-batched-tokens=96"
    with serving(artifact, "--backend=cpu", "--served-model-name=org/alias", *limits) as server:
        yield server


@pytest.fixture
def server(shared_server):
    yield shared_server
    shared_server.wait_until_idle()
    assert shared_server.complete([7], max_tokens=1).status_code == 200 and "Traceback" not in shared_server.log


@pytest.fixture
def client(server):
    with server.openai() as client:
        yield client


@pytest.fixture(scope="module")
def reply(tiny):
    return lambda ids, count: [WORDS[token] for token in greedy(tiny("llama").model, ids, count) if token != EOS]


def test_models_and_docs(client, server):
    card, alias = client.models.list()
    assert alias.id == "org/alias" and client.models.retrieve(alias.id) == alias
    assert client.completions.create(model=alias.id, prompt=[7], max_tokens=1).model == NAME
    assert (card.id, card.max_model_len) == (NAME, 1024) and client.models.retrieve(NAME) == card
    assert server.http.get("/health").status_code == 200 and "swagger" in server.http.get("/docs").text
    assert "top_k" in server.http.get("/openapi.json").json()["components"]["schemas"]["ChatRequest"]["properties"]


def test_chat_takes_its_defaults_from_the_generation_config(client, reply):
    answer = client.chat.completions.create(messages=HELLO, **EXACT)
    (choice,) = answer.choices
    assert (answer.object, choice.message.role, choice.finish_reason) == ("chat.completion", "assistant", "length")
    assert choice.message.content.split() == reply(HELLO_IDS, 9)
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens, answer.usage.total_tokens) == (4, 9, 13)


@pytest.mark.parametrize("prompt", ["w7 w9", [7, 9], ["w7 w9", "w8"], [[7, 9], [8]]], ids=str)
def test_each_form_of_prompt(client, reply, prompt):
    answer = client.completions.create(prompt=prompt, n=2, max_tokens=5, **EXACT)
    expected = [reply([7, 9], 5)] * 2 + ([] if prompt in ("w7 w9", [7, 9]) else [reply([8], 5)] * 2)
    assert [(choice.index, choice.text.split()) for choice in answer.choices] == list(enumerate(expected))
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (1 + len(expected) // 2, 5 * len(expected))


def test_every_sampling_setting_reaches_the_engine(server, artifact):
    llm = soar.LLM(artifact, backend="cpu", kv_cache_tokens=1024)
    plain = {"n": 3, "seed": 2**63 - 1, "top_k": 0, "max_tokens": 12}
    changes = [{"temperature": 0.3}, {"top_p": 0.3}, {"top_k": 3}, {"min_p": 0.5}, {"repetition_penalty": 0.2}]
    changes += [{"presence_penalty": -2}, {"frequency_penalty": -2}, {"logit_bias": {"7": 9}}, {"stop": ["w"]}]
    changes += [{"stop_token_ids": list(range(50))}, {"logit_bias": {"2": 99}, "min_tokens": 3}]
    seen = set()
    for settings in [plain, *(plain | change for change in changes)]:
        (expected,) = llm.generate([7, 9], soar.SamplingParams(**settings), use_tqdm=False)
        choices = server.complete([7, 9], return_token_ids=True, **settings).json()["choices"]
        got = [(each["token_ids"], each["text"], each["finish_reason"], each["stop_reason"]) for each in choices]
        assert got == [(each.token_ids, each.text, each.finish_reason, each.stop_reason) for each in expected.outputs]
        seen.add(str(got))
    assert len(seen) == 1 + len(changes)


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_lm_eval_scores_prompts(client, tiny, max_tokens):
    model = tiny("llama").model
    prompts = [*random_prompts([1, 130]), [7, *greedy(model, [7], 5)]]
    asked = {"echo": True, "logprobs": 1, "temperature": 0, "seed": 1234, "logit_bias": {EOS: 100}}
    answer = client.completions.create(model=NAME, prompt=prompts, max_tokens=max_tokens, **asked)
    assert answer.usage.completion_tokens == 3 * max_tokens
    for prompt, choice in zip(prompts, answer.choices, strict=True):
        tokens, scores = prompt + [EOS] * max_tokens, choice.logprobs
        expected = logits(model, tokens).log_softmax(-1)[range(len(tokens) - 1), tokens[1:]]
        assert [name.strip() for name in scores.tokens] == [WORDS[token] for token in tokens]
        assert scores.token_logprobs[0] is scores.top_logprobs[0] is None
        assert scores.token_logprobs[1:] == pytest.approx(expected.tolist(), abs=1e-4)
        assert [
            top[name] for name, top in zip(scores.tokens[1:], scores.top_logprobs[1:], strict=True)
        ] == scores.token_logprobs[1:]
        assert choice.text.split() == [WORDS[token] for token in prompt if token != EOS]
    assert [max(top.values()) for top in scores.top_logprobs[1:6]] == scores.token_logprobs[1:6]


@pytest.mark.parametrize(("prompt", "offsets"), [("w7 </s> w9", [0, 2, 7, 10]), ([7, EOS, 9], [0, 2, 2, 5])], ids=str)
def test_offsets_point_into_the_echo(client, prompt, offsets):
    (choice,) = client.completions.create(prompt=prompt, echo=True, logprobs=0, max_tokens=1, **EXACT).choices
    assert choice.logprobs.text_offset == offsets


def test_a_stream_joins_up_to_the_plain_reply(client):
    asked = {"prompt": ["w7 w9", "w8"], "n": 2, "seed": 3, "echo": True, "logprobs": 2, "stop": "5 w", "max_tokens": 30}
    asked |= {"model": NAME, "extra_body": {"top_k": 0}}
    pieces = [choice for chunk in client.completions.create(stream=True, **asked) for choice in chunk.choices]
    for whole in client.completions.create(**asked).choices:
        own = [piece for piece in pieces if piece.index == whole.index]
        assert "".join(piece.text for piece in own) == whole.text
        assert [piece.finish_reason for piece in own] == [None] * (len(own) - 1) + [whole.finish_reason]
        for key in ("tokens", "text_offset"):
            assert [each for piece in own for each in getattr(piece.logprobs, key)] == getattr(whole.logprobs, key)


def test_vllm_bench_serve(client, reply):
    messages = [{"role": "user", "content": [{"type": "text", "text": "w7 w9"}], "name": None}]
    nulls = {"ignore_eos": True, "top_p": None, "logprobs": None, "tools": None, "stop": None}
    asked = {"max_completion_tokens": 6, "stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = client.chat.completions.create(model=NAME, messages=messages, extra_body=nulls, **asked)
    deltas = [chunk.choices[0].delta for chunk in chunks]
    assert deltas[0].content and [delta.role for delta in deltas] == ["assistant"] + [None] * (len(deltas) - 1)
    assert "".join(delta.content for delta in deltas).split() == reply(HELLO_IDS, 6)
    assert (last.choices, last.usage.completion_tokens, last.object) == ([], 6, "chat.completion.chunk")
    assert {(chunk.id, chunk.usage) for chunk in chunks} == {(last.id, None)}


def test_guidellm_counts_tokens_as_they_come(server):
    options = {"include_usage": True, "continuous_usage_stats": True}
    with server.streaming([7], max_tokens=20, ignore_eos=True, logit_bias={EOS: 100}, stream_options=options) as stream:
        assert stream.headers["content-type"].startswith("text/event-stream")
        *counts, total = [event["usage"]["completion_tokens"] for event in events(stream.iter_lines())]
    assert counts == sorted(set(counts)) and counts[-1] == total == 20


def test_logprobs_are_taken_before_filtering(client, tiny):
    answer = client.chat.completions.create(messages=HELLO, logprobs=True, top_logprobs=20, max_tokens=1, **EXACT)
    (entry,) = answer.choices[0].logprobs.content
    values, tokens = logits(tiny("llama").model, HELLO_IDS)[-1].log_softmax(-1).topk(20)
    assert [top.logprob for top in entry.top_logprobs] == pytest.approx(values.tolist(), abs=1e-4)
    assert [top.token.strip() for top in entry.top_logprobs] == [WORDS[token] for token in tokens]
    assert entry.logprob == entry.top_logprobs[0].logprob and bytes(entry.bytes).decode() == entry.token


def test_prompt_logprobs(server, tiny):
    first, second = server.complete([7, 9], prompt_logprobs=0).json()["choices"][0]["prompt_logprobs"]
    expected = logits(tiny("llama").model, [7])[0].log_softmax(-1)[9].item()
    assert first is None and second["9"]["logprob"] == pytest.approx(expected, abs=1e-4)


def test_prompt_token_ids_are_where_vllm_puts_them(client):
    asked = {"model": NAME, "n": 2, "max_tokens": 3, "extra_body": {"return_token_ids": True, "ignore_eos": True}}
    assert [each.prompt_token_ids for each in client.completions.create(prompt="w7 w9", **asked).choices] == [
        [7, 9]
    ] * 2
    assert client.chat.completions.create(messages=HELLO, **asked).prompt_token_ids == HELLO_IDS
    first, *later = client.chat.completions.create(messages=HELLO, stream=True, **asked)
    assert first.prompt_token_ids == HELLO_IDS and not any(hasattr(each, "prompt_token_ids") for each in later)


def test_a_reply_stops_at_the_end_of_the_context(client):
    answer = client.completions.create(prompt=[7] * 1023, max_tokens=10**6, **EXACT)
    assert (answer.usage.total_tokens, answer.choices[0].finish_reason) == (1024, "length")
    with pytest.raises(openai.BadRequestError) as refusal:
        client.completions.create(prompt=[7] * 1024, **EXACT)
    assert refusal.value.code == "context_length_exceeded"


def test_usage_and_metrics_count_cached_tokens(client, server):
    before, (prompt,) = server.metrics(), random_prompts([150], seed=77)
    usages = [client.completions.create(prompt=prompt, max_tokens=4, **EXACT).usage for _ in range(2)]
    assert [usage.prompt_tokens_details.cached_tokens for usage in usages] == [0, 128]
    expected = {
        "prompt_tokens_total": 300,
        "prefix_cache_hits_total": 128,
        "generation_tokens_total": 8,
        "requests_finished_total:length": 2,
        "time_to_first_token_seconds_count": 2,
        "inter_token_latency_seconds_count": 6,
        "e2e_request_latency_seconds_bucket:+Inf": 2,
    }
    after = server.metrics()
    assert {name: after[name] - before[name] for name in expected} == expected


def test_the_next_turn_of_a_chat_finds_the_last_reply_in_the_cache(client):
    only_words = dict.fromkeys(map(str, range(WORDS.index("w6"))), -100)  # so that the text gives the same ids back
    messages = [{"role": "user", "content": "w11 w12 w13"}]
    first = client.chat.completions.create(messages=messages, max_tokens=130, logit_bias=only_words, **EXACT)
    messages += [first.choices[0].message, *HELLO]
    second = client.chat.completions.create(messages=messages, max_tokens=1, **EXACT)
    assert (first.usage.prompt_tokens, first.usage.prompt_tokens_details.cached_tokens) == (5, 0)
    assert second.usage.prompt_tokens_details.cached_tokens == 128


def test_clients_that_overfill_the_pool_get_their_own_replies(client, server, reply):
    prompts, before = random_prompts([60] * 12), server.metrics()["num_preemptions_total"]
    with ThreadPoolExecutor(12) as pool:
        answers = list(pool.map(lambda each: client.completions.create(prompt=each, max_tokens=80, **EXACT), prompts))
    assert [answer.choices[0].text.split() for answer in answers] == [reply(prompt, 80) for prompt in prompts]
    assert server.metrics()["num_preemptions_total"] > before


def test_tokenize_and_detokenize(server):
    def post(route, **body):
        return server.http.post(route, json=body).json()

    assert post("/tokenize", prompt="w7 w9") == {
        "count": 2,
        "max_model_len": 1024,
        "tokens": [7, 9],
        "token_strs": None,
    }
    assert post("/tokenize", messages=HELLO)["tokens"] == HELLO_IDS
    assert post("/tokenize", messages=HELLO, add_generation_prompt=False)["tokens"] == HELLO_IDS[:-1]
    assert post("/detokenize", tokens=[7, EOS]) == {"prompt": "w7 </s>"}
    assert "vocabulary" in post("/detokenize", tokens=[101])["error"]["message"]
    assert "adds the special" in post("/tokenize", messages=HELLO, add_special_tokens=True)["error"]["message"]
    assert "either" in post("/tokenize")["error"]["message"]


def test_unknown_keys_and_harmless_values_are_ignored(server):
    extras = {"user": "me", "x": {"y": 1}, "tools": [], "response_format": {"type": "text"}, "best_of": 1, "stop": ""}
    assert server.complete([7], **extras).json()["choices"] == server.complete([7]).json()["choices"]


@pytest.mark.parametrize(
    ("habit", "meaning"),
    [
        ({"max_tokens": 5.0, "n": 2.0, "top_k": 1.0}, {"max_tokens": 5, "n": 2}),
        ({"max_tokens": "5", "temperature": "0", "echo": "true"}, {"max_tokens": 5, "echo": True}),
        ({"max_completion_tokens": 3}, {"max_tokens": 3}),
        ({"max_tokens": -1}, {"max_tokens": 24}),
        ({"top_p": 0, "top_k": -1, "temperature": 2}, {}),
        ({"logprobs": False, "stop": [None, ""]}, {}),
        ({"stop": [8], "logit_bias": {"8": 99}}, {"stop_token_ids": [8], "logit_bias": {"8": 99}}),
        ({"priority": 0, "thinking_token_budget": -1, "include_reasoning": True, "vllm_xargs": {}}, {}),
    ],
    ids=str,
)
def test_a_clients_habit_is_read_as_it_is_meant(server, habit, meaning):
    replies = (server.complete([7] * 1000, ignore_eos=True, **fields).json() for fields in (habit, meaning))
    assert next(replies)["choices"] == next(replies)["choices"]


def test_a_stop_string_may_spell_a_special_token(server):
    asked = {"ignore_eos": True, "logit_bias": {EOS: 100}, "stop": ["</s></s>"]}
    answer = server.complete([7], **asked).json()
    assert [answer["choices"][0][key] for key in ("text", "finish_reason", "stop_reason")] == ["", "stop", "</s></s>"]
    assert answer["usage"]["completion_tokens"] == 2


def test_the_models_own_bans_stay_and_its_stop_strings_give_way_to_a_constraint():
    def params(**fields):
        return ChatRequest(messages=HELLO, **fields).sampling_params(
            {"stop": ["\n"], "logit_bias": {"5": -100, "6": -100}}
        )

    assert (params().stop, params(logit_bias={"6": 1}).logit_bias) == (["\n"], {5: -100, 6: 1})
    forced = params(tools=[{"function": {"name": "f"}}], tool_choice="required")
    assert params(response_format={"type": "json_object"}).stop == forced.stop == []


def test_vllms_request_id_and_prompt_text(client):
    extra = {"request_id": 'a"b', "return_prompt_text": True}
    answer = client.chat.completions.create(model=NAME, messages=HELLO, extra_body=extra)
    assert (answer.id, answer.prompt_text) == ('chatcmpl-a"b', "user w7 w9 assistant")


def test_every_field_of_openais_is_honoured_or_refused_or_changes_no_reply():
    harmless = {"user", "metadata", "store", "service_tier", "safety_identifier"}
    harmless |= {"prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"}
    for ours, theirs in (ChatRequest, openai.types.chat), (CompletionRequest, openai.types):
        fields = theirs.completion_create_params.CompletionCreateParamsStreaming.__annotations__
        assert fields.keys() <= ours.model_fields.keys() | ours.unsupported.keys() | harmless


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"stream_options": {"include_usage": []}}, "stream_options.include_usage: "),
        ({"logprob_token_ids": [7]}, "does not support logprob_token_ids"),
        ({"priority": -1}, "does not support priority"),
        ({"repetition_detection": {"max_pattern_size": 3}}, "does not support repetition_detection"),
        ({"verbosity": "low"}, "does not support verbosity"),
        ({"verbosity": "low", "priority": 1, "best_of": 1.0}, "- SOAR does not support priority.*support verbosity"),
        ({"max_tokens": 1.5}, "max_tokens"),
        ({"cache_salt": ""}, "cache_salt"),
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "no chat template that shows tools"),
        ({"messages": [{"role": "assistant", "tool_calls": [{"function": {"name": "f"}}]}]}, "shows tools"),
        ({"guided_regex": "a"}, "does not support guided_regex"),
        ({"guided_regex": "a+"}, "does not support guided_regex"),
        ({"prediction": {"type": "content", "content": "a"}}, "does not support prediction"),
        ({"chat_template": "{{ 1 }}"}, "does not support chat_template"),
        ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "does not support chat_template"),
        ({"chat_template_kwargs": {"messages": []}}, "cannot set messages"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "not text"),
        ({"messages": []}, "non-empty"),
        ({"messages": "w7"}, "messages"),
        ({"messages": [{"role": "user", "content": "w7 " * 1024}]}, "maximum context length is 1024"),
        ({"logprobs": True, "top_logprobs": 10**6}, "top_logprobs"),
        ({"top_logprobs": 1}, "needs logprobs"),
        ({"max_completion_tokens": 0}, "max_completion_tokens"),
        ({"temperature": -1}, "temperature"),
        ({"temperature": "hot"}, "temperature"),
        ({"seed": 2**64}, "seed"),
        ({"logit_bias": {"101": 1}}, "vocabulary"),
        ({"n": 257}, "may have 256"),
        ({"stop": ["a"] * 33}, "at most 32"),
        ({"stop": "a" * 257}, "at most 256"),
        ({"stream": True, "n": 0}, "n must"),
        ({"stream": True, "prompt_logprobs": 1}, "prompt_logprobs"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistake_is_a_400_that_names_it(client, fields, cause):
    with pytest.raises(openai.BadRequestError, match=cause) as refusal:
        client.chat.completions.create(model=NAME, messages=HELLO, extra_body=fields)
    assert refusal.value.response.json()["error"].keys() == {"message", "type", "param", "code"}


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"", "not valid JSON"),
        (b"\xff{", "not valid JSON"),
        (b"[]", "JSON object"),
        (b"{}", "prompt"),
        (b'{"prompt": []}', "empty"),
        (b'{"prompt": [[7], []]}', "empty"),
        (b'{"prompt": [7, "w7"]}', "prompt"),
        (b'{"prompt": "w7", "tools": [{}]}', "does not support tools"),
        (b'{"prompt": [-1]}', "vocabulary"),
        (b'{"prompt": "\\ud800"}', "nicode"),
        (b'{"prompt": "w7", "top_p": NaN}', "top_p"),
        (b'{"prompt": "w7", "temperature": 1e999}', "temperature"),
        (b'{"prompt": "w7", "max_tokens": 0}', "max_tokens"),
        (b'{"prompt": "w7", "logit_bias": {"%s": 1}}' % (b"9" * 5000), "logit_bias"),
        (b'{"prompt": [%s[7]], "n": 2}' % (b"[7]," * 128), "258 choices"),
        (b'{"prompt": "w7", "x": %s}' % (b"[" * 32 + b"]" * 32), "nests"),
        (b"[" * 100_000, "nests"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_body_is_a_400(server, body, cause):
    response = server.http.post("/v1/completions", content=body, headers={"content-type": "application/json"})
    assert response.status_code == 400 and cause in response.json()["error"]["message"]


def test_other_mistakes_have_their_own_status(server):
    responses = [server.complete([7], model="other"), server.http.get("/nowhere"), server.http.get("/tokenize")]
    responses.append(server.http.post("/v1/completions", content='{"prompt": "w7"}'))
    assert [each.status_code for each in responses if each.json()["error"]["message"]] == [404, 404, 405, 415]


def test_the_examples_in_the_docs(server):
    page = (ROOT / "docs/guides/serving.md").read_text().replace("http://127.0.0.1:8000", server.url)
    examples = re.findall(r"```(python|sh)\n((?:curl|from openai).*?)```", page.replace("smol", NAME), re.DOTALL)
    assert {language for language, _ in examples} == {"python", "sh"}
    for language, code in examples:
        if language == "python" or shutil.which("curl"):
            command = [sys.executable if language == "python" else "sh", "-c", code]
            printed = subprocess.run(command, capture_output=True, text=True, check=True, timeout=60).stdout
            assert re.search(r"\bw\d+", printed) and "error" not in printed


def test_the_async_example_in_the_docs(artifact, capsys):
    (code,) = re.findall(
        r"```python\n(import asyncio.*?)```", (ROOT / "docs/reference/python.md").read_text(), re.DOTALL
    )
    exec(code.replace('"artifact"', f"{str(artifact)!r}, backend='cpu'"), {})
    assert re.search(r"\bw\d+", capsys.readouterr().out)


@pytest.mark.parametrize("examples", [25, pytest.param(600, marks=pytest.mark.slow)])
def test_schemathesis_finds_no_server_error(server, tmp_path, examples):
    command = [sys.executable, "-c", "from schemathesis.cli import schemathesis; schemathesis()"]
    command += ["run", f"{server.url}/openapi.json", "--checks=not_a_server_error", "--seed=1"]
    command += [
        f"--max-examples={examples}",
        f"--phases={'examples,fuzzing' if examples < 100 else 'examples,coverage,fuzzing'}",
    ]
    done = subprocess.run(
        [*command, "--suppress-health-check=all"], capture_output=True, text=True, cwd=tmp_path, timeout=900
    )
    assert done.returncode == 0 and re.search(r"Tested: 12\b", done.stdout), done.stdout + done.stderr


@pytest.mark.parametrize("requests", [300, pytest.param(5000, marks=pytest.mark.slow)])
def test_soak(server, requests):
    outcomes = soak(server, requests)
    assert sum(outcomes.values()) == requests


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("guidellm"), reason="guidellm is not on the PATH")
def test_guidellm_completes_a_run(server, artifact, tmp_path):
    options = {
        "backend": f"openai_http,target={server.url}",
        "profile": "concurrent,streams=4",
        "constraint": "max_requests,count=40",
        "tokenizer": f"hf_auto,model={artifact.parent / 'model'}",
        "data": "synthetic_text,prompt_tokens=32,output_tokens=16",
        "output": "json,path=out.json",
    }
    command = ["guidellm", "run", "--disable-progress", *(f"--{name}=kind={value}" for name, value in options.items())]
    subprocess.run(command, cwd=tmp_path, env=os.environ | {"HF_HUB_OFFLINE": "1"}, check=True, timeout=300)
    requests = json.loads((tmp_path / "out.json").read_text())["benchmarks"][0]["requests"]
    assert [each["output_tokens"] for each in requests["successful"]] == [16] * 40 and not requests["errored"]

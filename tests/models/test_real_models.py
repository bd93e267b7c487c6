"""Real weights on the CPU in float32: every way of scheduling gives transformers' greedy tokens."""

import shutil
from contextlib import closing
from typing import NamedTuple

import pytest
import tokenizers
import torch
from huggingface_hub import hf_hub_download
from transformers import AutoModelForCausalLM, AutoModelForMultimodalLM, AutoTokenizer, PreTrainedTokenizerBase

import soar
from soar import LLM, SamplingParams
from soar.runtime.cache.spec import PAGE_TOKENS
from tests.support.families import greedy

GPT2 = "openai-community/gpt2"
MOE = "ibm-granite/granite-3.1-1b-a400m-instruct"
MULTIMODAL = "HuggingFaceTB/SmolVLM-256M-Instruct"
MODELS = [
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    pytest.param("EleutherAI/pythia-14m", marks=pytest.mark.slow),
    pytest.param(GPT2, marks=pytest.mark.slow),
]
STORY = (
    "The lighthouse stood on a rock two miles from the harbour, and for forty years the same family had kept its lamp. "
    "Every evening the keeper climbed the stairs, trimmed the wick, wound the clockwork and wrote the weather in a "
    "green book. In winter the supply boat often failed to come, so the family kept goats, dried fish and grew onions "
    "in a barrel. One night in March, when the wind had been rising since noon, his daughter saw a light to the north"
)
COUNT = 10
PARAMS = SamplingParams(temperature=0, max_tokens=COUNT, ignore_eos=True)


class Real(NamedTuple):
    name: str
    llm: LLM
    tokenizer: PreTrainedTokenizerBase
    prompts: list[list[int]]
    replies: list[list[int]]  # transformers'


@pytest.fixture(scope="module", params=MODELS)
def real(request):
    tokenizer = AutoTokenizer.from_pretrained(request.param)
    model = AutoModelForCausalLM.from_pretrained(request.param, dtype=torch.float32)
    story = tokenizer.encode(STORY)
    # The second outgrows a page as it decodes, and the last two share one.
    prompts = [tokenizer.encode("1, 2, 3, 4,"), story[-60:], story[:70], story[:85]]
    replies = [greedy(model, prompt, COUNT) for prompt in prompts]
    return Real(request.param, LLM(request.param, backend="cpu"), tokenizer, prompts, replies)


def ids(results):
    return [result.outputs[0].token_ids for result in results]


def test_alone(real):
    for prompt, reply in zip(real.prompts[::3], real.replies[::3], strict=True):
        real.llm.engine.reset()
        assert ids(real.llm.generate([prompt], PARAMS)) == [reply]


def test_in_a_batch_and_again_from_the_cache(real):
    real.llm.engine.reset()
    for cached in ([0, 0, 0, PAGE_TOKENS], [0, 0, PAGE_TOKENS, PAGE_TOKENS]):
        results = real.llm.generate(real.prompts, PARAMS)
        assert ids(results) == real.replies
        assert [result.num_cached_tokens for result in results] == cached


def test_with_chunked_prefill_and_preemption(real):
    llm = LLM(real.llm.artifact.path, backend="cpu", max_num_batched_tokens=48, kv_cache_tokens=4 * PAGE_TOKENS)
    results = llm.generate(real.prompts, PARAMS)
    assert ids(results) == real.replies
    assert llm.engine.scheduler.preemptions > 0 and results[-1].num_cached_tokens == PAGE_TOKENS


def test_stop_strings_and_streamed_text_agree_with_the_plain_reply(real):
    prompt, reply = real.prompts[-1], real.replies[-1]
    text = real.tokenizer.decode(reply, skip_special_tokens=True, clean_up_tokenization_spaces=False)
    edge = len(real.tokenizer.decode(reply[:5], skip_special_tokens=True, clean_up_tokenization_spaces=False))
    across_tokens, near_miss = text[edge - 2 : edge + 2], text[-3:] + "\0"
    for stop, expected, reason in [
        (across_tokens, text.partition(across_tokens)[0], "stop"),
        (near_miss, text, "length"),
    ]:
        params = SamplingParams(temperature=0, max_tokens=COUNT, ignore_eos=True, stop=stop)
        streamed = [result.outputs[0] for result in real.llm.stream(prompt, params)]
        assert (streamed[-1].text, streamed[-1].finish_reason) == (expected, reason)
        assert all(expected.startswith(part.text) for part in streamed)
        assert streamed[-1] == real.llm.generate([prompt], params)[0].outputs[0]


@pytest.mark.parametrize("real", MODELS[:1], indirect=True)
def test_a_chat_ends_by_itself(real):
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    (result,) = real.llm.chat(chat, SamplingParams(temperature=0))
    assert result.prompt == real.tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    assert (result.outputs[0].text, result.outputs[0].finish_reason) == ("The capital of France is Paris.", "stop")


def test_text_is_split_as_its_tokenizer_json_says(real):
    shipped, text = tokenizers.Tokenizer.from_file(hf_hub_download(real.name, "tokenizer.json")), "Steps:\n\n1. Mix"
    assert real.llm.get_tokenizer().encode(text) == shipped.encode(text).ids
    assert real.llm.get_tokenizer().eos_token_id == real.tokenizer.eos_token_id


@pytest.mark.slow
@pytest.mark.parametrize(("real", "ranks"), [(MODELS[0], 3), (GPT2, 2), (GPT2, 4)], indirect=["real"])
def test_split_across_ranks(real, ranks):
    options = {"max_num_batched_tokens": 48, "kv_cache_tokens": 4 * PAGE_TOKENS, "tensor_parallel_size": ranks}
    with closing(LLM(real.name, backend="cpu", **options)) as llm:
        assert ids(llm.generate(real.prompts, PARAMS)) == real.replies
        assert llm.artifact.model.ranks == ranks and llm.engine.scheduler.preemptions


@pytest.mark.slow
def test_a_trained_mixture_of_experts(tmp_path):
    chat, tokenizer = (
        [{"role": "user", "content": "What is the capital of France?"}],
        AutoTokenizer.from_pretrained(MOE),
    )
    question = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    prompts = [tokenizer.encode(text) for text in (question, STORY, "1, 2, 3, 4,")]
    model = AutoModelForCausalLM.from_pretrained(MOE, dtype=torch.float32)
    replies = [greedy(model, prompt, 32) for prompt in prompts]
    del model
    try:
        llm = LLM(soar.compile(MOE, tmp_path, target="cpu", dtype="float32"), backend="cpu", kv_cache_tokens=1024)
    finally:
        shutil.rmtree(tmp_path)  # pytest would keep its gigabytes
    assert ids(llm.generate(prompts, SamplingParams(temperature=0, max_tokens=32, ignore_eos=True))) == replies
    (result,) = llm.chat(chat, SamplingParams(temperature=0, max_tokens=10))
    assert result.outputs[0].text.startswith("The capital of France is Paris.")


@pytest.mark.slow
def test_a_trained_multimodal_model_on_text():
    llm = LLM(MULTIMODAL, backend="cpu", dtype="float32", kv_cache_tokens=512)
    (result,) = llm.chat([{"role": "user", "content": "What is the capital of France?"}], PARAMS)
    assert result.prompt == "<|im_start|>User: What is the capital of France?<end_of_utterance>\nAssistant:"
    model = AutoModelForMultimodalLM.from_pretrained(MULTIMODAL, dtype=torch.float32)
    assert ids([result]) == [greedy(model, result.prompt_token_ids, COUNT)]

"""`LLM.chat` on a model that thinks. The model is noise, so only masks and biases give it form."""

import json

import jsonschema
import pytest

from soar import LLM, SamplingParams, SoarError, StructuredOutputsParams
from tests.support.constraints import END_THINK, ONLY_ASCII, SCHEMAS, THINK, byte_model, check_thinking_budgets
from tests.support.tool_calls import SPECIAL, THINKER

HELLO = [{"role": "user", "content": "Hello"}]
THINKS = {"chat_template_kwargs": {"thinks": True}}
TOOLS = [{"type": "function", "function": {"name": "greet", "parameters": SCHEMAS[0]}}]
YES = StructuredOutputsParams(choice=["yes"])


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    return byte_model(tmp_path_factory.mktemp("thinker"), THINKER, SPECIAL, target="cpu")


@pytest.fixture(scope="module")
def llm(compiled):
    return LLM(compiled[1], backend="cpu", kv_cache_tokens=4096)


def sampling(**fields):
    return SamplingParams(**{"seed": 0, "max_tokens": 200, "logit_bias": ONLY_ASCII} | fields)


def test_budgets_give_transformers_tokens(llm, compiled):
    check_thinking_budgets(llm, compiled[0])


def test_drafts_change_no_token_under_a_budget(compiled, always):
    llm = LLM(compiled[1], backend="cpu", kv_cache_tokens=4096, speculative_config={"model": str(compiled[1])})
    check_thinking_budgets(llm, compiled[0])
    assert llm.get_draft_counts().accepted_tokens


def test_a_forced_call_follows_the_thought(llm):
    params = sampling(n=3, thinking_token_budget=5, logit_bias=None, max_tokens=400)
    (result,) = llm.chat(HELLO, params, tools=TOOLS, tool_choice=TOOLS[0], **THINKS)
    for output in result.outputs:
        ((call,), content) = output.tool_calls, output.content
        jsonschema.validate(json.loads(call["function"]["arguments"]), SCHEMAS[0])
        assert content == "" and output.token_ids.count(END_THINK) == 1 and output.reasoning_tokens <= 5 + 3


def test_a_thought_that_the_model_opens_is_counted_from_there(llm):
    params = sampling(thinking_token_budget=3, structured_outputs=YES, logit_bias=ONLY_ASCII | {THINK: 100})
    (output,) = llm.chat(HELLO, params)[0].outputs
    assert output.token_ids[:5] == [THINK] * 4 + [END_THINK] and output.text == "yes"


def test_no_effort_means_no_thought_even_if_the_template_opens_one(tmp_path):
    template = "{{ messages[0].content }}<think>"
    llm = LLM(byte_model(tmp_path, template, SPECIAL, target="cpu")[1], backend="cpu", kv_cache_tokens=1024)
    (output,) = llm.chat(HELLO, sampling(max_tokens=5), reasoning_effort="none")[0].outputs
    assert (output.token_ids[0], output.reasoning, output.reasoning_tokens) == (END_THINK, None, 0)


def test_a_thought_cut_short_is_no_answer(llm):
    (output,) = llm.chat(HELLO, sampling(max_tokens=4, structured_outputs=YES), **THINKS)[0].outputs
    assert (output.text, output.content, output.reasoning_tokens, output.finish_reason) == ("", "", 4, "length")


def test_a_free_replys_text_is_all_that_the_model_wrote(llm):
    params = sampling(thinking_token_budget=2, max_tokens=5, logit_bias={ord("a"): 100}, skip_special_tokens=False)
    (output,) = llm.chat(HELLO, params, **THINKS)[0].outputs
    assert (output.text, output.reasoning, output.content) == ("aa</think>aa", "aa", "aa")


def test_a_budget_on_a_plain_prompt_and_in_a_conversation(llm):
    params = sampling(thinking_token_budget=2, structured_outputs=YES)
    conversation = llm.conversation(**THINKS).append(HELLO)
    for output in llm.generate("<think>a</think>b <think>", params)[0].outputs[0], conversation.generate(params):
        assert (output.token_ids[2], output.text) == (END_THINK, "yes")
    again = conversation.generate(sampling(structured_outputs=YES, logit_bias={THINK: 100}))
    assert again.token_ids[:3] == list(b"yes") and conversation.text.endswith("yesyes")


def test_a_conversation_keeps_the_thought_before_a_stopped_answer(llm):
    conversation = llm.conversation(**THINKS).append(HELLO)
    output = conversation.generate(sampling(thinking_token_budget=2, structured_outputs=YES, stop="s"))
    assert output.text == "ye" and conversation.token_ids[-5:] == output.token_ids[:5]


@pytest.mark.parametrize("max_tokens", [1, 9])
def test_a_stop_string_ends_white_space_that_might_have_led_to_a_thought(llm, max_tokens):
    (output,) = llm.chat(HELLO, sampling(stop="\n", logit_bias={10: 100}, max_tokens=max_tokens))[0].outputs
    assert output.text == output.content == "" and len(output.token_ids) < 9


def test_a_budget_that_cannot_be_kept_is_refused(llm):
    with pytest.raises(SoarError, match="min_tokens bans"):
        llm.chat(HELLO, sampling(thinking_token_budget=1, min_tokens=4, stop_token_ids=[END_THINK]), **THINKS)
    with pytest.raises(SoarError, match="detokenize"):
        SamplingParams(thinking_token_budget=1, detokenize=False)

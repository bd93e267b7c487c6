"""A tiny model that speaks bytes, and constrained decoding by transformers with no llguidance."""

import torch

import soar
from soar import SamplingParams, StructuredOutputsParams
from tests.support.drafters import WithHead
from tests.support.families import greedy, logits, random_model, random_prompts, tiny_config
from tests.support.servers import byte_folder
from tests.support.tool_calls import SPECIAL


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


WORD = {"type": "string", "maxLength": 12}
SCHEMAS = [
    record(name=WORD, age={"type": "integer", "minimum": 0, "maximum": 120}),
    record(mood={"enum": ["glad", "sad", "müde"]}, tags={"type": "array", "items": WORD, "maxItems": 2}),
    record(code={"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"}, note={"anyOf": [WORD, {"type": "null"}]}),
    {"$defs": {"flag": record(on={"type": "boolean"})}} | record(a={"$ref": "#/$defs/flag"}),
]

END = 256
WORDS = [a + b + c for a in ("ab", "ba", "é") for b in ("abab", "b😀", "") for c in ("ababab", "aab", "")]
GREEDY_WORD = SamplingParams(temperature=0, structured_outputs=StructuredOutputsParams(choice=WORDS), max_tokens=30)


def byte_model(root, template="", special=("<end>",), **options):
    """Its head is wider than its tokenizer."""
    model = random_model(tiny_config("llama", vocab_size=300, eos_token_id=END, max_position_embeddings=4096))
    model.save_pretrained(byte_folder(root / "model", template, special))
    return model, soar.compile(root / "model", root / "artifact", **options)


def byte_model_with_head(root, **options):
    oracle = WithHead.random(tiny_config("llama", vocab_size=300, eos_token_id=END, max_position_embeddings=4096))
    folder = oracle.save(byte_folder(root / "model", "", ("<end>",)), "last layer")
    return oracle.model, soar.compile(folder, root / "artifact", **options)


def greedy_word(model, prompt):
    endings, reply = [[*word.encode(), END] for word in WORDS], []
    while reply[-1:] != [END]:
        allowed = sorted({each[len(reply)] for each in endings if each[: len(reply)] == reply})
        reply.append(allowed[torch.as_tensor(logits(model, prompt + reply)[-1])[allowed].argmax()])
    return reply


def check_a_mixed_batch(llm, model, lengths):
    """Every other request is constrained, and two score their prompts, so that masks and logits differ in rows."""
    prompts = [[*prompt, *b"abababab"] for prompt in random_prompts(lengths)]
    free = SamplingParams(temperature=0, max_tokens=9, ignore_eos=True)
    params = [
        SamplingParams(**vars(free if index % 2 else GREEDY_WORD) | {"prompt_logprobs": 0 if index < 2 else None})
        for index in range(len(prompts))
    ]
    expected = [greedy(model, each, 9) if index % 2 else greedy_word(model, each) for index, each in enumerate(prompts)]
    assert [result.outputs[0].token_ids for result in llm.generate(prompts, params)] == expected


THINK, END_THINK = (256 + SPECIAL.index(each) for each in ("<think>", "</think>"))
# Every token but ASCII is banned, so that a thought goes on, and never ends inside a character.
ONLY_ASCII = dict.fromkeys(range(128, 300), -100)


def greedy_ascii(model, prompt, count):
    reply = []
    for _ in range(count):
        reply.append(int(torch.as_tensor(logits(model, prompt + reply)[-1])[:128].argmax()))
    return reply


def check_thinking_budgets(llm, model):
    """For a model with THINKER. A thought ends at its budget, and a free or a constrained answer follows."""
    chats = [[{"role": "user", "content": "abababab" * count}] for count in (1, 2, 3, 4)]
    budgets, options = [0, 1, 9, 14], {"chat_template_kwargs": {"thinks": True}}
    params = [
        SamplingParams(
            temperature=0,
            max_tokens=budget + (30 if index % 2 else 9),
            thinking_token_budget=budget,
            logit_bias=ONLY_ASCII,
            structured_outputs=StructuredOutputsParams(regex="ab{6}") if index % 2 else None,
        )
        for index, budget in enumerate(budgets)
    ]
    for result, each in zip(llm.chat(chats, params, **options), params, strict=True):
        output, thought = result.outputs[0], greedy_ascii(model, result.prompt_token_ids, each.thinking_token_budget)
        assert output.token_ids[: len(thought) + 1] == [*thought, END_THINK]
        assert (output.reasoning or "", output.reasoning_tokens) == (bytes(thought).decode().strip(), len(thought))
        if each.structured_outputs:
            assert (output.text, output.content, output.finish_reason) == ("abbbbbb", "abbbbbb", "stop")
        else:
            before = [*result.prompt_token_ids, *thought, END_THINK]
            assert output.token_ids[len(thought) + 1 :] == greedy_ascii(model, before, 8)

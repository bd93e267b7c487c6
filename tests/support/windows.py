"""A model whose layers share the KV pool unevenly, and checks that any backend must pass with it."""

import numpy as np

from soar.runtime.cache.spec import PAGE_TOKENS, cache_buffer
from tests.support.engines import exactly, is_idle, tokens
from tests.support.families import SIZED, greedy, random_model, random_prompts, tiny_config


def windowed_model(folder, window, head_size=16):
    """Three layers have a window, and the last has pages of twice their size. So there are three block tables."""
    kinds = {"layer_types": ["sliding_attention"] * 3 + ["full_attention"], "num_hidden_layers": 4}
    sizes = {"head_dim": head_size, "global_head_dim": 2 * head_size, "hidden_size_per_layer_input": 0}
    model = random_model(tiny_config("gemma4_text", **SIZED | kinds | sizes, sliding_window=window))
    model.save_pretrained(folder)
    return model


def spoil_blank_blocks(llm):
    """Fills what no page has with NaN, so that a kernel which follows a stale entry fails."""
    runner, blocks = llm.engine.backend, llm.engine.scheduler.cache.pool._blank
    for layer, spec in enumerate(runner.model.caches):
        address, stride = runner.buffers[cache_buffer(layer)].address, runner.layout.tables[spec.table or 0].stride
        nan = np.full(spec.page_bytes, 0xFF, np.uint8)
        for block in blocks:
            runner.device.upload(address + block * stride * spec.page_bytes, nan)
    runner.synchronise()


def among_nan(llm, prompts, count):
    """Returns the sequences of greedy replies, with logprobs. Prefix caching must be off, or few blocks are blank."""
    engine = llm.engine
    sequences = [engine.make_sequences(prompt, exactly(count, logprobs=0))[0] for prompt in prompts]
    for sequence in sequences:
        engine.add(sequence)
    while engine.has_work:
        spoil_blank_blocks(llm)
        engine.step()
    assert all(sequence.finish_reason == "length" for sequence in sequences)
    return sequences


def check_long_replies(llm, model, count):
    """Needs a pool that is shorter than the longest prompt, and too small for all at once."""
    long, *others = prompts = random_prompts([6 * PAGE_TOKENS - 3, 2 * PAGE_TOKENS - 2, PAGE_TOKENS - 1])
    assert llm.engine.scheduler.cache.pool_tokens < len(long)
    expected = [greedy(model, prompt, count) for prompt in prompts]
    assert tokens(llm.generate([*others, long], exactly(count))) == [*expected[1:], expected[0]]
    (again,) = llm.generate([long + expected[0][:-2]], exactly(2))
    assert again.outputs[0].token_ids == expected[0][-2:]
    assert again.num_cached_tokens == (len(again.prompt_token_ids) - 1) // PAGE_TOKENS * PAGE_TOKENS
    assert is_idle(llm)

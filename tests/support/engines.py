"""Ways to drive an `LLM`, and to look inside its engine."""

import numpy as np

from soar import SamplingParams

NGRAM = {"method": "ngram", "prompt_lookup_min": 1}


def exactly(count, **changes):
    return SamplingParams(**{"temperature": 0, "max_tokens": count, "ignore_eos": True} | changes)


def tokens(results):
    return [output.token_ids for result in results for output in result.outputs]


def is_idle(llm):
    scheduler = llm.engine.scheduler
    return not scheduler.waiting and not scheduler.running and scheduler.cache.usage == 0


def record_slots(llm, monkeypatch):
    """The KV slots that each step of the CPU backend writes."""
    backend, forward, steps = llm.engine.backend, llm.engine.backend.forward, []

    def recording(step):
        forward(step)
        steps.append(backend.state["slots"][: step.tokens].tolist())

    monkeypatch.setattr(backend, "forward", recording)
    return steps


def kv_buffers(backend):
    return [buffer for name, buffer in backend.buffers.items() if name.startswith("kv:")]


def fill_pool_with_nan(backend):
    if hasattr(backend, "cache"):
        for keys, values in backend.cache.layers:
            keys.fill_(np.nan)
            values.fill_(np.nan)
    else:
        for buffer in kv_buffers(backend):
            backend.device.upload(buffer.address, np.full(buffer.nbytes // 4, np.nan, np.float32))

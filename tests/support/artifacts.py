"""Ways to run and to damage an artifact."""

from soar import LLM, SamplingParams
from soar.runtime.artifact.reader import MANIFEST

PROMPT = [6, 17, 42, 9]


def generated(path, backend="cpu", count=4):
    llm = LLM(path, backend=backend, kv_cache_tokens=128)
    params = SamplingParams(temperature=0, max_tokens=count, ignore_eos=True)
    return list(llm.generate(PROMPT, params)[0].outputs[0].token_ids)


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[content.index(b"1024") if path.name == MANIFEST else len(content) // 2] ^= 2
    path.write_bytes(content)

"""The process that the `start` workload times. It reads the arguments of `LLM` as JSON, and prints its first token."""

import json
import sys

from soar.runtime.errors import SoarError
from soar.runtime.llm import LLM
from soar.runtime.sampling.params import SamplingParams

if __name__ == "__main__":
    try:
        llm = LLM(**json.loads(sys.stdin.readline()))
    except SoarError:  # the benchmark meets the same error, and explains it
        sys.exit(2)
    prompt = [0] * min(128, llm.engine.max_length - 1)
    (output,) = llm.generate([prompt], SamplingParams(max_tokens=1, detokenize=False), use_tqdm=False)
    print(output.outputs[0].token_ids, flush=True)

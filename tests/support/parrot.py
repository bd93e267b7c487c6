"""`soar`, on a backend that repeats each prompt. Like a GPU, it runs steps in the background, for a fixed time each.

A prompt may instead dictate replies, each between two SAY tokens. Each choice, and each END in the prompt, moves on
to the next of them.

python -m tests.support.parrot STEP_SECONDS serve ARTIFACT
"""

import ctypes
import sys
import time
from itertools import pairwise

import numpy as np

from soar import cli
from soar.runtime import llm
from soar.runtime.artifact.state import FAILED, RESULT_WORDS, Result

# The first token of a prompt can ask for trouble.
CRASH, SPOIL, BLOCK = 253, 254, 255
END, SAY = 256, 257
BLOCK_SECONDS = 3
DRIVER_CALLS = 8


class Parrot:
    span_tokens, head_rows = 128, 256

    def __init__(self, artifact, options, step_seconds):
        self.layout, self.pages = options.layout(artifact.model), options.pool_pages(1, 8192, 1 << 20)
        self.masks = np.zeros((self.head_rows, -(-artifact.model.vocab_size // 32)), np.int32)  # it obeys none
        self._step_seconds, self._busy_until = step_seconds, 0.0
        self._takes_dictation = artifact.model.vocab_size > SAY
        self._driver_call = ctypes.CDLL(None).usleep  # it releases the GIL

    def forward(self, work):
        for _ in range(DRIVER_CALLS):
            self._driver_call(1)

    def sample(self, work):
        results = np.zeros((len(work.draws), RESULT_WORDS), np.int32)
        results[:, Result.TOKEN] = [self._draw(*draw) for draw in work.draws]
        done = self._busy_until = max(self._busy_until, time.perf_counter()) + self._step_seconds
        return lambda: time.sleep(max(done - time.perf_counter(), 0)) or results

    def _draw(self, sequence, position):
        first = sequence.tokens[0]
        if first == CRASH:
            raise RuntimeError("The device has fallen off the bus.")
        if first == BLOCK and position == sequence.prompt_length:
            time.sleep(BLOCK_SECONDS)
        if self._takes_dictation and (reply := dictated(sequence)):
            return reply[(position - sequence.prompt_length) % len(reply)]
        return FAILED if first == SPOIL else sequence.tokens[position % sequence.prompt_length]

    def synchronise(self):
        pass

    def close(self):
        pass


def dictated(sequence):
    prompt = sequence.tokens[: sequence.prompt_length]
    marks = [index for index, token in enumerate(prompt) if token == SAY]
    replies = [[*prompt[start + 1 : end], END] for start, end in pairwise(marks)]
    return replies and replies[(sequence.choice + prompt.count(END)) % len(replies)]


def opener(step_seconds):
    return lambda name, artifact, options, phases: Parrot(artifact, options, step_seconds)


if __name__ == "__main__":
    llm.open_backend = opener(float(sys.argv.pop(1)))
    cli.main()
